"""A comparison as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape

from truetoken.reports import summary
from truetoken.reports.summary import Figures

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 860, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 840, 12, 176
_STYLE = """
:root { color-scheme: light dark; --a: #2b6cb0; --b: #d9661f; --line: #8884; --dim: #777 }
@media (prefers-color-scheme: dark) { :root { --a: #7db4f0; --b: #f5a25d; --dim: #aaa } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 860px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 1.05rem; margin: 2rem 0 .25rem }
p { color: var(--dim); margin: .25rem 0 .75rem; overflow-wrap: anywhere }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line) }
td { vertical-align: top } code { white-space: pre-wrap; font-size: 13px }
td:not(:last-child) code { white-space: pre } mark { background: #f5a25d66; color: inherit }
.a { color: var(--a) } .b { color: var(--b) }
svg { width: 100% } svg text { fill: var(--dim); font-size: 12px } svg line { stroke: var(--line) }
svg polyline { fill: none; stroke: currentColor; stroke-width: 1.6 }
svg rect, svg circle { fill: currentColor }
"""


def comparison_page(report: Figures) -> str:
    a, b = (escape(report[side]["name"]) for side in "ab")
    header, *fits = summary.fits(report)
    parts = [
        f'<h1><span class="a">{a}</span> and <span class="b">{b}</span></h1>',
        f"<p>{escape(summary.scope(report))}</p>",
        _table(header, (map(escape, row) for row in fits)),
    ]
    if report["same_tokenizer"]:
        parts += _divergence(report)
    else:
        parts.append(f"<p>{escape(summary.OTHER_TOKENIZERS)}</p>")
    curves = {side: report[side]["bits_per_byte_along_text"] for side in "ab"}
    prints = (f"{side.upper()}: {escape(report[side]['system_fingerprint'])}" for side in "ab")
    parts += [
        "<h2>Bits per byte along the text</h2>",
        '<p>Lower is better. <span class="a">■ A</span> <span class="b">■ B</span></p>',
        _lines(curves, report["bytes"], "Bits per byte along the text"),
        f"<p>{'<br>'.join(prints)}</p>",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{a} and {b}</title><style>{_STYLE}</style>\n'
        + "\n".join(parts)
        + "\n</html>\n"
    )


def _divergence(report: Figures) -> list[str]:
    parts = [
        "<h2>How far B is from A</h2>",
        "<p>Over the whole distribution before each token. Errors are standard errors.</p>",
        _table([], (map(escape, row) for row in summary.divergences(report))),
    ]
    if not report["kl_histogram"]:
        return [*parts, "<p>The two give the same distribution at every token.</p>"]
    rows = (
        [
            f"{found['kl']:.3g}",
            *(f"<code>{escape(summary.prediction(found[side]))}</code>" for side in "ab"),
            f"<code>{_visible(found['context'])}<mark>{_visible(found['token'])}</mark></code>",
        ]
        for found in report["largest_differences"]
    )
    return [
        *parts,
        "<h2>Tokens by their KL divergence</h2>",
        _histogram(report["kl_histogram"]),
        "<h2>Mean KL divergence along the text</h2>",
        _lines({"b": report["kl_along_text"]}, report["bytes"], "KL divergence along the text"),
        "<h2>Where they differ most</h2>",
        _table(["KL", "A expects", "B expects", "The text, and the token that came"], rows),
    ]


def _visible(text: str) -> str:
    return escape(text.replace("\n", "↵"))


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    lines = ["".join(f"<th>{name}</th>" for name in header)] if header else []
    lines += ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f"<section><table><tr>{'</tr><tr>'.join(lines)}</tr></table></section>"


def _lines(curves: dict[str, Points], num_bytes: int, name: str) -> str:
    y_ticks = _ticks(max((y for points in curves.values() for _, y in points), default=0))
    x_of, y_of = _scale(0, num_bytes, _LEFT, _RIGHT), _scale(0, y_ticks[-1], _BOTTOM, _TOP)
    marks = []
    for side, points in curves.items():
        places = [(f"{x_of(x):.1f}", f"{y_of(y):.1f}") for x, y in points]
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="2"/>' for x, y in places)
        line = f'<polyline points="{" ".join(map(",".join, places))}"/>'
        marks.append(f'<g class="{side}">{line}{dots}</g>')
    x_ticks = [(x_of(x), f"{x:,.0f}") for x in _ticks(num_bytes) if x <= num_bytes]
    return _chart(name, marks, x_ticks, "Bytes into the text", y_ticks)


def _histogram(bars: Sequence[Figures]) -> str:
    low, high = math.floor(math.log10(bars[0]["from"])), math.ceil(math.log10(bars[-1]["to"]))
    y_ticks = _ticks(max(4, *(bar["tokens"] for bar in bars)))
    x_of, y_of = _scale(low, high, _LEFT, _RIGHT), _scale(0, y_ticks[-1], _BOTTOM, _TOP)
    marks = []
    for bar in bars:
        left, right = (x_of(math.log10(bar[edge])) for edge in ("from", "to"))
        top, tip = y_of(bar["tokens"]), f"{bar['from']:.2g} to {bar['to']:.2g}: {bar['tokens']:,}"
        marks.append(
            f'<rect class="b" x="{left + 1:.1f}" y="{top:.1f}" width="{right - left - 2:.1f}" '
            f'height="{_BOTTOM - top:.1f}"><title>{tip}</title></rect>'
        )
    x_ticks = [(x_of(power), f"{10.0**power:g}") for power in range(low, high + 1)]
    return _chart("Tokens by their KL divergence", marks, x_ticks, "Nats", y_ticks)


def _chart(
    name: str,
    marks: Sequence[str],
    x_ticks: Sequence[tuple[float, str]],
    x_name: str,
    y_ticks: Sequence[float],
) -> str:
    y_of = _scale(0, y_ticks[-1], _BOTTOM, _TOP)
    grid = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y_of(y):.1f}" y2="{y_of(y):.1f}"/>'
        f'<text x="{_LEFT - 8}" y="{y_of(y) + 4:.1f}" text-anchor="end">{y:,g}</text>'
        for y in y_ticks
    ]
    labels = [(x, _BOTTOM + 18, text) for x, text in x_ticks]
    labels.append(((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_name))
    grid += (
        f'<text x="{x:.1f}" y="{y}" text-anchor="middle">{text}</text>' for x, y, text in labels
    )
    frame = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">'
    return f"{frame}{''.join(grid)}{''.join(marks)}</svg>"


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _ticks(largest: float) -> list[float]:
    """Up to six round numbers, from 0 to at least `largest`."""
    largest = largest or 1
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= largest)
    return [step * i for i in range(math.ceil(largest / step) + 1)]
