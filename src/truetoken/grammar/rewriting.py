"""Rewrites a JSON schema into the keywords that llguidance enforces.

What constrains nothing is dropped, and what has an equivalent is replaced. The rest is left out
and reported. Apart from that, the result never allows a value that the original does not.

Some keywords have an equivalent only in part:

- `dependencies`, `dependentRequired` and `dependentSchemas`: up to three in one keyword.
- `propertyNames`: as an enum, a pattern or a length, in an object that lists no properties.
- `minProperties` and `maxProperties`: where no listed property is optional.
- `unevaluatedProperties` and `unevaluatedItems`: in a schema that combines no others.
"""

import difflib
import math
from itertools import permutations
from typing import Any, NamedTuple

from truetoken.grammar import patterns
from truetoken.grammar.alternatives import (
    JSON_TYPES,
    Alternatives,
    SchemaNode,
    identity,
    is_nullable,
    listed,
    named,
    required,
    types_of,
    values_of,
)
from truetoken.grammar.references import References

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_KEYWORDS_OF = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*_BOUNDS, "multipleOf"),
    "array": (
        *("items", "prefixItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "not", "if")
_FOR_ANY_TYPE = ("type", "enum", "const", *_COMBINING, "$dynamicRef", "$recursiveRef")
_BY_LOWER_CASE = {k.lower(): k for keys in (_FOR_ANY_TYPE, *_KEYWORDS_OF.values()) for k in keys}
_MAX_OTHER_KEYS = 64  # unknown keys that are checked for misspelled keywords
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# The standard's other formats. Any name beyond these is only a label, and constrains nothing.
_URI_REFERENCE = {"pattern": r"^([a-z]+://)?[A-Za-z0-9._~!$&'()*+,;=/?-]*(#[A-Za-z0-9._~/-]*)?$"}
_FORMAT_AS = {
    **{name: {"format": name} for name in (*_FORMATS, "uri")},
    "iri": {"format": "uri"},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": {"pattern": r"^([A-Za-z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?[A-Za-z0-9_]+\})*$"},
    "json-pointer": {"pattern": "^(/([^~/]|~[01])*)*$"},
    "relative-json-pointer": {"pattern": "^(0|[1-9][0-9]*)(#|(/([^~/]|~[01])*)*)$"},
}
_MAX_INTEGER = 2**63 - 1024  # llguidance takes bounds as doubles, and then as 64-bit integers
_MAX_NUMBER = 10**18
_MAX_UNIQUE_VALUES = 4  # every order of every subset is listed
_MAX_GROWTH = 2**20  # characters that rewriting may add, since it repeats parts of a schema
_MAX_PLACE_CHARS = 100  # of a place that a warning names
_MAX_CONDITIONS = 3  # of one object; each doubles its grammar


class Rewritten(NamedTuple):
    schema: SchemaNode  # every `$ref` is `#/$defs/NAME`
    left_out: dict[str, str]  # each keyword that is not enforced, with the first place that has it
    misspelled: tuple[tuple[str, str, str], ...] = ()  # a key, its place, and the keyword meant


def rewrite(root: SchemaNode, *, simplifies: bool = False) -> Rewritten:
    """Rewrites a schema. `simplifies` also drops regexes and intersections, which may not compile.

    A malformed keyword stays as it is, for llguidance to refuse.
    """
    return _Rewriter(root, simplifies).run()


class _Rewriter:
    def __init__(self, root: SchemaNode, simplifies: bool) -> None:
        self._root, self._simplifies = root, simplifies
        self._references = References(root)
        self._alternatives = Alternatives(self._references)
        self._names: dict[int, str] = {}  # in `$defs`, by the identity of what a `$ref` names
        self._targets: list[tuple[Any, str]] = []
        self._left_out: dict[str, str] = {}
        self._other_keys: dict[str, str] = {}  # each with its first place
        self._seen: set[int] = set()
        self._growth = 0

    def run(self) -> Rewritten:
        schema = self._schema(self._root, "#")
        # Rewriting one target may add more to the list.
        definitions = {str(n): self._schema(*target) for n, target in enumerate(self._targets)}
        misspelled = tuple(
            (key, at, _BY_LOWER_CASE[close])
            for key, at in self._other_keys.items()
            for close in difflib.get_close_matches(key.lower(), _BY_LOWER_CASE, 1, cutoff=0.86)
            if _BY_LOWER_CASE[close] != key
            and not key.startswith(("_", "x-"))  # set aside on purpose
        )
        whole = schema | ({"$defs": definitions} if definitions else {})
        return Rewritten(whole, self._left_out, misspelled)

    def _schema(self, given: Any, at: str) -> Any:
        if not isinstance(given, dict):
            return given
        at = at[:_MAX_PLACE_CHARS]  # or a long name would be copied for each schema inside it
        if id(given) in self._seen:
            self._grow(given)
        self._seen.add(id(given))
        keywords = {*_FOR_ANY_TYPE, *(k for t in types_of(given) for k in _KEYWORDS_OF.get(t, ()))}
        node = {k: v for k, v in given.items() if k in keywords and (v is not None or k == "const")}
        for key in given:
            if key not in keywords and len(self._other_keys) < _MAX_OTHER_KEYS:
                self._other_keys.setdefault(str(key)[:_MAX_PLACE_CHARS], at)
        if self._simplifies:
            self._simplify(node, at)
        self._restate_array(node, given, at)
        self._restate_object(node, at)
        result: SchemaNode = {}
        for key, value in node.items():
            addition = self._keyword(key, value, given, at)
            if addition is None:
                self._left_out.setdefault(key, at)
            elif addition.keys() & result.keys():
                result["allOf"] = [*result.get("allOf", ()), addition]
            else:
                result |= addition
        return {"anyOf": [result, {"type": "null"}]} if is_nullable(given) and result else result

    def _grow(self, repeated: object) -> None:
        self._growth += len(repr(repeated))
        if self._growth > _MAX_GROWTH:
            raise ValueError("it is too large once its references and names are written out")

    def _keyword(self, key: str, value: Any, node: SchemaNode, at: str) -> SchemaNode | None:
        """What takes the place of one keyword. None if it cannot be enforced."""
        inside = f"{at}/{key}"
        match key, value:
            case "type", _:
                names = value if isinstance(value, list) else [value]
                if all(name in (*JSON_TYPES, "integer") for name in names):
                    return {key: value}
                return {} if "any" in names else None
            case "$ref", _:
                return self._reference(node)
            case "properties", dict():
                return {key: {k: self._schema(v, f"{inside}/{k}") for k, v in value.items()}}
            case "patternProperties", dict():
                return {key: {k: self._schema(v, inside) for k, v in value.items()}}
            case "items" | "additionalProperties", _:
                return {key: self._schema(value, inside)}
            case "prefixItems" | "allOf" | "anyOf", list():
                return {key: [self._schema(v, f"{inside}/{n}") for n, v in enumerate(value)]}
            case "oneOf", list():
                return self._one_of(node, at)
            case "not", _:
                options = self._alternatives.complement(value, node)
                return None if options is None else {"anyOf": options or [False]}
            case "if", _:
                return self._conditional(node, at)
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                return self._dependencies(value, node, inside)
            case "pattern", str():
                regex, is_exact = patterns.translate(value)
                if not is_exact:
                    self._left_out.setdefault(key, at)
                return {} if regex is None else {key: regex}
            case "format", _:
                return None if value == "regex" else dict(_FORMAT_AS.get(str(value), {}))
            case _, int() | float() if key in _BOUNDS:
                return _bound(key, node)
            case _, int() | float() if key in _COUNTS and value == int(value):
                return {key: min(int(value), 2**31 - 1)}
            case "contains" | "$dynamicRef" | "$recursiveRef", _:
                return {} if node.get("minContains") == 0 and "maxContains" not in node else None
        return {key: value}

    def _reference(self, node: SchemaNode) -> SchemaNode | None:
        if (target := self._references.target(node)) is None:
            return None
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._targets))
            self._targets.append((target, node["$ref"]))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _one_of(self, node: SchemaNode, at: str) -> SchemaNode:
        additions = self._alternatives.exclusions(node)
        if additions is None or (self._simplifies and any(additions)):
            self._left_out.setdefault("oneOf", at)
            additions = [{} for _ in node["oneOf"]]
        branches = []
        for number, (given, addition) in enumerate(zip(node["oneOf"], additions, strict=True)):
            branch = self._schema(given, f"{at}/oneOf/{number}")
            if addition and isinstance(branch, dict):
                branch = branch | {"allOf": [*listed(branch, "allOf"), addition]}
            branches.append(branch)
        return {"anyOf": branches}

    def _conditional(self, node: SchemaNode, at: str) -> SchemaNode | None:
        if "then" not in node and "else" not in node:
            return {}
        if (others := self._alternatives.complement(node["if"], node)) is None:
            return None
        test, then, otherwise = (
            self._schema(node.get(key, {}), f"{at}/{key}") for key in ("if", "then", "else")
        )
        return {"anyOf": [{"allOf": [test, then]}, *({"allOf": [o, otherwise]} for o in others)]}

    def _dependencies(self, given: SchemaNode, node: SchemaNode, at: str) -> SchemaNode | None:
        conditions, present = [], set(required(node))
        for key, need in given.items():
            if isinstance(need, list) and present.issuperset(need):
                continue
            need = {"required": need} if isinstance(need, list) else self._schema(need, at)
            conditions.append({"anyOf": [{"properties": {key: False}}, need]})
        if len(conditions) > _MAX_CONDITIONS:
            return None
        return {"allOf": conditions} if conditions else {}

    def _restate_array(self, node: SchemaNode, given: SchemaNode, at: str) -> None:
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node["items"]
            node["items"] = given.get("additionalItems", True)
        self._restate_unevaluated(node, "unevaluatedItems", "items", at)
        most = node.get("maxItems")
        if not node.pop("uniqueItems", False) or most in (0, 1):
            return
        values = values_of(self._references.follow(node.get("items")))
        is_plain = node.get("type") == "array" and not {"prefixItems", "enum"} & node.keys()
        if values is None or len(values) > _MAX_UNIQUE_VALUES or not is_plain or self._simplifies:
            self._left_out.setdefault("uniqueItems", at)
            return
        self._grow(values * 16)
        values = list({identity(value): value for value in values}.values())
        node["enum"] = [list(p) for n in range(len(values) + 1) for p in permutations(values, n)]

    def _restate_object(self, node: SchemaNode, at: str) -> None:
        properties = named(node, "properties")
        # Draft 3 says `required: true` in the property itself.
        marked = [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if isinstance(node.get("required"), bool):
            del node["required"]
        if marked:
            node["required"] = list(dict.fromkeys(required(node) + marked))
        self._restate_unevaluated(node, "unevaluatedProperties", "additionalProperties", at)
        if by_pattern := named(node, "patternProperties"):
            regexes = list(map(patterns.translate, by_pattern))
            if self._simplifies or not all(is_exact for _, is_exact in regexes):
                self._left_out.setdefault("patternProperties", at)
                del node["patternProperties"]
                node.pop("additionalProperties", None)
            else:
                keys = (regex for regex, _ in regexes)
                node["patternProperties"] = dict(zip(keys, by_pattern.values(), strict=True))
        if "propertyNames" in node and not self._restate_names(node, node.pop("propertyNames")):
            self._left_out.setdefault("propertyNames", at)
        self._restate_sizes(node, at)

    def _restate_unevaluated(self, node: SchemaNode, key: str, plain_key: str, at: str) -> None:
        if (rest := node.pop(key, True)) in (True, {}) or plain_key in node:
            return
        if node.keys() & {*_COMBINING, "dependencies", "dependentSchemas"}:
            self._left_out.setdefault(key, at)
        else:
            node[plain_key] = rest

    def _restate_names(self, node: SchemaNode, given: Any) -> bool:
        """Says `propertyNames` with other keywords, if it can."""
        target = self._references.follow(given)
        if isinstance(given, dict) and "$ref" in given and (len(given) > 1 or not target):
            return False
        self._grow(target)
        if "string" not in types_of(target):
            return False
        names = rewrite(target | {"type": "string"})
        rules = {k: v for k, v in names.schema.items() if (k, v) != ("type", "string")}
        if names.left_out or not rules:
            return not names.left_out
        if named(node, "properties") or "patternProperties" in node:
            return False
        values = node.get("additionalProperties", {})
        if rules.keys() in ({"enum"}, {"const"}):
            keys = (key for key in values_of(rules) or () if isinstance(key, str))
            node["properties"] = dict.fromkeys(keys, values)
        elif self._simplifies:
            return False
        elif rules.keys() == {"pattern"}:
            node["patternProperties"] = {rules["pattern"]: values}
        elif rules.keys() <= {"minLength", "maxLength"}:
            count = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
            node["patternProperties"] = {f"^.{{{count}}}$": values}
        else:
            return False
        node["additionalProperties"] = False
        return True

    def _restate_sizes(self, node: SchemaNode, at: str) -> None:
        """Restates `minProperties` and `maxProperties`, or reports them as left out.

        llguidance counts an object's keys only if none of those listed is optional.
        """
        keys, needed = named(node, "properties"), set(required(node))
        optional = [key for key in keys if key not in needed]
        is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
        if isinstance(fewest := node.get("minProperties"), int) and (optional or not fewest):
            del node["minProperties"]
            if fewest == len(needed) + 1 and not node.keys() & _COMBINING and not self._simplifies:
                node["anyOf"] = [{"required": [key]} for key in optional]
            elif fewest > len(needed):
                self._left_out.setdefault("minProperties", at)
        if isinstance(most := node.get("maxProperties"), int) and optional:
            del node["maxProperties"]
            if not is_closed or most < len(keys):
                self._left_out.setdefault("maxProperties", at)

    def _simplify(self, node: SchemaNode, at: str) -> None:
        combining = [key for key in _COMBINING[:4] if key in node]
        is_alone = len(combining) == 1 and not node.keys() - {*combining, "type"}
        if is_alone and len(listed(node, "allOf")) < 2:
            combining = ["type"]
        risky = ("pattern", "multipleOf", "not", "if", *_KEYWORDS_OF["object"][-3:])
        for key in (*combining, *risky):
            if node.pop(key, None) is not None:
                self._left_out.setdefault(key, at)


def _bound(key: str, node: SchemaNode) -> SchemaNode | None:
    """The bound within llguidance's range, rounded towards the values that it allows."""
    value, sign = node[key], 1 if key.lower().endswith("maximum") else -1
    if isinstance(value, bool):  # draft 4's flag, which the bound itself takes in
        return {}
    if node.get(exclusive := f"exclusive{key.title()}") is True:
        key = exclusive
    limit = _MAX_INTEGER if node.get("type") == "integer" else _MAX_NUMBER
    if sign * value < -limit:
        return None
    value = sign * min(sign * value, limit)
    if sign * float(value) > sign * value:
        value = int(math.nextafter(value, -sign * math.inf))
    return {key: value}
