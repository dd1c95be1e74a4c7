"""Results as HTML, for a notebook."""

from collections.abc import Iterable, Mapping
from html import escape

_DARKEST_LOGPROB = -10.0


def tinted(pieces: Iterable[tuple[str, float, str]], caption: str) -> str:
    """From each piece's text, logprob and tooltip. The less likely, the darker its tint."""
    spans = "".join(
        f'<span style="background:rgba(240,110,40,{_darkness(logprob):.2f})" '
        f'title="{escape(tip)}">{escape(text)}</span>'
        for text, logprob, tip in pieces
    )
    body = f'<pre style="white-space:pre-wrap;margin:0">{spans}</pre>'
    return f"<div>{body}<small>{escape(caption)}</small></div>"


def _darkness(logprob: float) -> float:
    return 0.7 * min(abs(min(logprob, 0) / _DARKEST_LOGPROB), 1)


def bars(text: str, shares: Mapping[str, float]) -> str:
    rows = "".join(
        f'<tr><td>{escape(name)}</td><td>{share:.1%}</td><td style="width:12em"><div style='
        f'"background:rgb(240,110,40);height:0.8em;width:{share:.1%}"></div></td></tr>'
        for name, share in shares.items()
    )
    return f'<div><pre style="white-space:pre-wrap">{escape(text)}</pre><table>{rows}</table></div>'
