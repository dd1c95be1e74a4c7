"""From a schema's `pattern`, which is JavaScript's regex, to the Rust regex of llguidance."""

import re

_TOKEN = re.compile(
    r"""\[\^?(?:\\.|[^\]\\])*\]?                # a class; an open one is read just once
    | \(\?(?:<?[=!]|P?<\w+>|[a-z]*:|[a-z]+\))   # the start of a group, or flags
    | \\(?:[pPux]\{[^}]{0,64}\}|k<\w+>|.)            # an escape
    | \{\d+(?:,\d*)?\}                          # a count
    | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\[:\w+:|\\.|\[|&(?=&)|~(?=~)", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_REPEATS = re.compile(r"[*+?]|\{\d")
_SAME_AS = {"[^]": r"[\s\S]", "{": r"\{", r"\0": r"\x00", r"\<": "<", r"\>": ">", r"\Z": "$"}


def translate(pattern: str) -> tuple[str | None, bool]:
    """A regex that matches at least the same texts, and whether it matches no others.

    Lookarounds and word boundaries are left out. With a backreference, there is no such regex.
    """
    kept: list[str] = []
    is_exact, num_open, was_dropped = True, 0, False  # `num_open` counts inside a lookaround
    for token in _TOKEN.findall(pattern):
        if num_open or token in _LOOKAROUNDS:
            num_open += (token[0] == "(" and token[-1] != ")") - (token == ")")
            is_exact, was_dropped = False, True
        elif token in (r"\b", r"\B") or (was_dropped and _REPEATS.match(token)):
            is_exact, was_dropped = False, True
        elif re.match(r"\\([1-9]|k<)", token):
            return None, False
        else:
            kept.append(_SAME_AS.get(token) or _escape_class(token))
            was_dropped = False
    return "".join(kept), is_exact


def whole_match(regex: str) -> str:
    """A regex without anchors, for the whole texts in which `regex` finds a match."""
    options: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(regex):
        depth += (token[0] == "(" and token[-1] != ")") - (token == ")")
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    for tokens in options:
        tokens[:] = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens[:] = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
    return "|".join(map("".join, options))


def _escape_class(token: str) -> str:
    """Escapes what would nest or intersect in a Rust character class, but not in JavaScript's."""
    if not token.startswith("["):
        return token
    escaped = _IN_CLASS.sub(lambda m: f"\\{m[0]}" if len(m[0]) == 1 else m[0], token[1:])
    return f"[{escaped}"
