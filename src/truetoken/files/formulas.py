"""The apostrophe that keeps a spreadsheet from running a table's cell as a formula."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*(?:[eE][+-]?\d+)?%?\s*")


def guarded(text: str, *, is_reversible: bool = True) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run as a formula.

    To be reversible, it also goes before a text that only looks guarded already.
    """
    return f"'{text}" if _is_formula(text.lstrip("'") if is_reversible else text) else text


def unguarded(cell: str) -> str:
    """The text that `guarded` made this cell from."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell.lstrip("'")) else cell


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
