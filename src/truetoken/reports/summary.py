"""A comparison's figures in words, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]

OTHER_TOKENIZERS = (
    "The models have different tokenizers, so only bits per byte can be compared. "
    "Perplexities are per token of each model's own."
)


def scope(report: Figures) -> str:
    starts = dict.fromkeys(report[side]["start_token"] for side in "ab")
    return (
        f"{report.get('file', 'The text')}: {report['bytes']:,} bytes, in windows of "
        f"{report['window']:,} tokens that move by {report['stride']:,}, after "
        + " and ".join(repr(token) if token else "no start token" for token in starts)
    )


def fits(report: Figures) -> list[list[str]]:
    """A table with its header."""
    rows = [["", "Model", "Tokens", "Perplexity", "Bits per byte"]]
    for side in "ab":
        fit = report[side]
        numbers = (_number(fit[name], ".4f") for name in ("perplexity", "bits_per_byte"))
        rows.append([side.upper(), fit["name"], f"{fit['tokens']:,}", *numbers])
    return rows


def divergences(report: Figures) -> list[list[str]]:
    """A table with no header."""
    ratio = (_number(report[f"perplexity_ratio{end}"], ".4f") for end in ("", "_error"))
    agreement = (f"{report[f'top1_agreement{end}']:.2%}" for end in ("", "_error"))
    return [
        ["KL divergence, mean (nats)", f"{report['kl_mean']:.4g} ± {report['kl_mean_error']:.2g}"],
        *(
            [f"KL divergence, percentile {percent}", f"{value:.3g}"]
            for percent, value in report["kl_percentiles"].items()
        ),
        ["KL divergence, largest", f"{report['kl_max']:.3g}"],
        ["Same likeliest token", " ± ".join(agreement)],
        ["Perplexity, B over A", " ± ".join(ratio)],
    ]


def prediction(view: Mapping[str, Any]) -> str:
    return f"{view['top_token']!r} {view['top_probability']:.1%}"


def comparison_text(report: Figures) -> str:
    """A text's own characters are shown escaped, so that they cannot steer a terminal."""
    parts = [scope(report), _aligned(fits(report))]
    if not report["same_tokenizer"]:
        return "\n\n".join([*parts, OTHER_TOKENIZERS])
    parts.append(_aligned(divergences(report)))
    if differences := report["largest_differences"]:
        rows = [
            [
                f"{found['kl']:.3g}",
                *(prediction(found[side]) for side in "ab"),
                f"{found['context'][-32:]!r} → {found['token']!r}",
            ]
            for found in differences
        ]
        header = ["KL", "A expects", "B expects", "The text"]
        parts.append(f"Where they differ most\n{_aligned([header, *rows])}")
    return "\n\n".join(parts)


def _number(value: float | None, form: str) -> str:
    return "∞" if value is None else format(value, form)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
