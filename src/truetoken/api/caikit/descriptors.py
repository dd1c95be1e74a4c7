"""The messages of protos/, built at run time so that any version of protobuf will do."""

from importlib.resources import files

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

NLP_SERVICE = "caikit.runtime.Nlp.NlpService"
HEALTH_SERVICE = "grpc.health.v1.Health"
REFLECTION_SERVICES = (
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)


def load_pool() -> DescriptorPool:
    """Every service that we offer, in a pool of its own: caikit's may be in the default one."""
    compiled = files("truetoken.api.caikit").joinpath("protos/descriptors.binpb").read_bytes()
    health = FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
    v1alpha = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    # The two versions of reflection differ only in name, and grpcio ships the older.
    renamed = text_format.MessageToString(v1alpha).replace("v1alpha", "v1")
    v1 = text_format.Parse(renamed, FileDescriptorProto())
    pool = DescriptorPool()
    for file in (*FileDescriptorSet.FromString(compiled).file, health, v1alpha, v1):
        pool.AddSerializedFile(file.SerializeToString())
    return pool
