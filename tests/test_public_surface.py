"""What programs may rely on: the names that the user docs show, or showed in a release.

A released line of public_surface.txt goes or changes only with an upgrade step in the changelog.
After documenting a new name, add the lines that this test reports as new.
"""

import dataclasses
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from support.guides import ROOT
from support.serving import COMMAND

import truetoken
from truetoken.cli.commands import COMMANDS
from truetoken.library.options import GenerationOptions, ScoringOptions

pytestmark = pytest.mark.slow

PINNED = Path(__file__).with_name("public_surface.txt")


def library():
    for name in truetoken.__all__:
        kind = getattr(truetoken, name)
        yield f"class {name}({kind.__base__.__name__})"
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        for member, value in vars(kind).items():
            if member.startswith("_") and (name, member) != ("LLM", "__init__"):
                continue
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                _, *parameters = inspect.signature(value).parameters.values()
                for position, parameter in enumerate(parameters):
                    place = f"{position}: " * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
                    yield f"{name}.{member}({place}{parameter.replace(annotation=parameter.empty)})"
    for options in (GenerationOptions, ScoringOptions):
        yield from (f"{options.__name__} {name}" for name in options.__annotations__)


def commands():
    for command in COMMANDS:
        text = subprocess.check_output([*COMMAND, command, "--help"], text=True)
        for flags in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", text, re.MULTILINE):
            yield from (f"truetoken {command} {flag}" for flag in flags.split(", "))


def routes(description):
    def fields(schema):
        if "$ref" in schema:
            schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for choice in (*schema.get("anyOf", ()), *schema.get("allOf", ())):
            yield from fields(choice)
        for name, inner in schema.get("properties", {}).items():
            yield name
            yield from (f"{name}.{part}" for part in fields(inner))

    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{method.upper()} {path} {name}" for name in fields(body["schema"]))


def grpc():
    (path,) = Path(truetoken.__file__).parent.glob("api/caikit/protos/*pb")
    for file in FileDescriptorSet.FromString(path.read_bytes()).file:
        for service in file.service:
            yield from (f"rpc {file.package}.{service.name}/{m.name}" for m in service.method)
        for message in file.message_type:
            yield from (f"{file.package}.{message.name} {f.number} {f.name}" for f in message.field)


def surface(server):
    return {*library(), *commands(), *routes(server.http.get("/openapi.json").json()), *grpc()}


def words_in_code(pages):
    """The names that these pages write in backticks or in examples."""
    spans = (span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`]+`", page))
    return {word for span in spans for word in re.findall(r"[\w-]+", span)}


def name_in(line):
    """The name by which the docs would show a line: its parameter, field, flag or last part."""
    bare = re.sub(r"=.*|\)$", "", line.partition("(")[0] if line.startswith("class ") else line)
    return re.findall(r"[\w-]+", bare)[-1]


def test_the_documented_names_are_pinned_and_the_pinned_ones_exist(server):
    current, pinned = surface(server), set(PINNED.read_text().splitlines())
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    shown = words_in_code(page.read_text() for page in pages if page.stem != "internals")
    assert not sorted(pinned - current), "these were promised"
    assert not sorted(x for x in current - pinned if name_in(x) in shown), "these are new"
