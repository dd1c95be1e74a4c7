"""The work and the result of `LLM.compare`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

from truetoken.config import EngineConfig
from truetoken.library.calls import LibraryCall
from truetoken.library.inputs import as_text, each_of
from truetoken.measure.divergence import Comparer
from truetoken.measure.text_stream import in_pieces
from truetoken.reports.html import comparison_page
from truetoken.reports.summary import comparison_text
from truetoken.service import Service, checks

_VERSION = 1  # of the JSON
# The settings that can tell two runs of one checkpoint apart.
_NAMED_SETTINGS = ("revision", "dtype", "quantization", "backend", "device")


@dataclass(frozen=True, kw_only=True)
class ModelFit:
    """How well one of two compared models predicts the text. None stands for infinity."""

    name: str
    """The model's, with those of its settings that are not the defaults."""
    model: str
    system_fingerprint: str
    start_token: str | None
    tokens: int
    perplexity: float | None
    bits_per_byte: float | None
    bits_per_byte_along_text: list[tuple[int, float]] = field(repr=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """How far model B's predictions are from A's. `str()` gives a table.

    The figures after `same_tokenizer` are None unless it is true. Divergences are in nats.
    """

    a: ModelFit
    b: ModelFit
    bytes: int
    window: int
    stride: int
    same_tokenizer: bool
    kl_mean: float | None = None
    kl_mean_error: float | None = None
    kl_percentiles: dict[str, float] | None = None
    kl_max: float | None = None
    top1_agreement: float | None = None
    top1_agreement_error: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_error: float | None = None
    largest_differences: list[dict[str, Any]] | None = None
    kl_histogram: list[dict[str, float]] | None = None
    kl_along_text: list[tuple[int, float]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_html(self) -> str:
        """A whole page with plots, which needs no other file."""
        return comparison_page(self.to_dict())

    def __str__(self) -> str:
        return comparison_text(self.to_dict())

    def __repr__(self) -> str:
        return f"Comparison({self.a.name!r}, {self.b.name!r}, kl_mean={self.kl_mean})"


def compare_models(
    call: LibraryCall,
    models: tuple[tuple[Service, EngineConfig], tuple[Service, EngineConfig]],
    texts: str | Iterable[str],
    separator: str,
    **rules: Any,
) -> Comparison:
    """Reads the texts twice, for their size and for the work, so only an iterator is stored."""
    (a, _), (b, _) = models
    given = [texts] if isinstance(texts, str) else texts
    given, gap = (
        list(given) if isinstance(given, Iterator) else given,
        as_text("separator", separator),
    )

    def parts() -> Iterator[str]:
        for index, text in enumerate(each_of("texts", given)):
            yield checks.unicode_text("texts", gap * bool(index) + as_text("texts", text))

    with call.terms():
        num_bytes = sum(len(part.encode()) for part in parts())
        comparer = Comparer(a, b, max(num_bytes, 1), **rules)
        with closing(call.progress(num_bytes, "B")) as bar:
            for piece in in_pieces(parts()):
                call.session.run(comparer.add(piece, bar.advance))
            call.session.run(comparer.add(None, bar.advance))
        figures = comparer.report()
    for side, (service, config) in zip("ab", models, strict=True):
        figures[side] = ModelFit(name=_name(service, config), **figures[side])
    return Comparison(**figures)


def _name(service: Service, config: EngineConfig) -> str:
    name = service.card.name if service.parent else config.model
    own = {x: getattr(config, x) for x in _NAMED_SETTINGS}
    changed = [f"{x} {value}" for x, value in own.items() if value != getattr(EngineConfig, x)]
    return f"{name} ({', '.join(changed)})" if changed else name
