"""How a GGUF file's model makes one vector of a text, as sentence-transformers' modules."""

import logging

from truetoken.checkpoints.gguf.translation import Config, Translation
from truetoken.checkpoints.sentence_transformers import Module, Pipeline
from truetoken.errors import UnsupportedModelError

logger = logging.getLogger(__name__)

_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type, where 0 is none
_RANK = 4  # the model has a classifier's head
_DENSE = ("dense_2", "dense_3", "dense.0", "dense.1")  # llama.cpp's names, and Ollama's


def translate_pipeline(file: Translation, config: Config) -> Pipeline:
    """Reads the pooling key and the Dense modules. `config` is the translated model's."""
    keys, folder = file.keys, file.header.path.parent
    # The very first files of BERT have a flag, for mean pooling.
    kind = keys.count("pooling_type", int(keys.flag("pooling_layer", False)))
    # The file's own length, so that no tokenizer_config.json that lies beside it is read.
    settings = {"max_seq_length": config.get("max_position_embeddings")}
    if kind not in (0, _RANK, *_MODES):
        keys.unsupported("pooling_type")
    if kind == _RANK and "id2label" not in config:
        raise UnsupportedModelError(
            f"{keys.path} is a reranker or classifier ({keys.prefix}pooling_type = {kind}), and "
            "has no head that truetoken reads; use the model's safetensors"
        )
    if kind not in _MODES:
        return Pipeline(transformer=settings)
    modules = [Module("Pooling", folder, {"pooling_mode": _MODES[kind]})]
    for name in filter(lambda name: file.has(f"{name}.weight"), _DENSE):
        keys.ignore(f"{name}_feat_in", f"{name}_feat_out", "embedding_length_out")
        dense = {
            "out_features": file.shape(f"{name}.weight")[0],
            "bias": file.has(f"{name}.bias"),
            "activation_function": "Identity",
        }
        file.rename({name: name}, biased=[name])
        modules.append(Module("Dense", folder, dense, name))
    if config.get("use_bidirectional_attention") and len(modules) == 1:
        logger.warning(
            "%s has no Dense modules, so its vectors are not EmbeddingGemma's own; llama.cpp's "
            "converter keeps them only with --sentence-transformers-dense-modules",
            keys.path,
        )
    # Only Ollama's converter records this. Its server and llama.cpp's normalise by default.
    if keys.flag("normalize_embeddings", True):
        modules.append(Module("Normalize", folder, {}))
    return Pipeline(tuple(modules), transformer=settings)
