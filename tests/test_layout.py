"""Rules about the source as a whole, which are read from its syntax trees."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from truetoken.models.families import ENCODERS, FAMILIES

PACKAGE = Path(__file__).parents[1] / "src" / "truetoken"

# Names with one meaning, which each of several modules fills for itself.
ROLES = {
    "logger": "a module's own logger",
    "router": "a module's routes, which the server lists",
    "error_body": "a protocol's shape for an error",
    "FORMATS": "a file's formats of tool calls or reasoning, which chat.formats collects",
}
# In each of these packages a function has the name of its model family. It reads the family's
# config.json, or translates its GGUF file, for the text model or for the tower.
FAMILY_PACKAGES = {
    *("truetoken.models.families", "truetoken.checkpoints.gguf.architectures"),
    *("truetoken.models.towers", "truetoken.checkpoints.gguf.mmproj"),
}


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree, by its dotted name."""
    trees = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    assert "truetoken.types" in trees
    return trees


def imported_modules(tree, known):
    """Those of `known` that are imported anywhere: in a function or under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in known)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if (source := submodule if submodule in known else node.module) in known:
                    yield source


def defined_names(statements):
    """The classes, functions, type aliases and constants at a module's top level."""
    for node in statements:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name
            case ast.AsyncFunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name
            case ast.Assign(value=ast.Call(func=ast.Name(id="TypeVar" | "ParamSpec"))):
                pass
            case ast.Assign(targets=targets):
                parts = (part for target in targets for part in ast.walk(target))
                names = (part for part in parts if isinstance(part, ast.Name))
                yield from (name.id for name in names if isinstance(name.ctx, ast.Store))
            case ast.If(body=body, orelse=orelse):
                yield from defined_names([*body, *orelse])


def is_family(name, homes):
    packages = FAMILY_PACKAGES & {home.rpartition(".")[0] for home in homes}
    return name in FAMILIES | ENCODERS and len(packages) == len(homes)


def test_no_two_modules_import_each_other(modules):
    imports = {name: set(imported_modules(tree, modules)) for name, tree in modules.items()}
    assert "truetoken.types" in imports["truetoken.batch"]
    assert [(a, b) for a in imports for b in imports[a] if a < b and a in imports[b]] == []


def test_a_public_name_has_one_meaning(modules):
    homes = defaultdict(set)
    for module, tree in modules.items():
        for name in defined_names(tree.body):
            if not name.startswith("_"):
                homes[name].add(module)
    repeated = {name: sorted(found) for name, found in homes.items() if len(found) > 1}
    assert ROLES.keys() <= repeated.keys()
    clashes = {
        name: found
        for name, found in repeated.items()
        if name not in ROLES and not is_family(name, found)
    }
    assert not clashes, "\n".join(map(str, clashes.items()))
