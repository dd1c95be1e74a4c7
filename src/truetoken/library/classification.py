"""The work and the result of `LLM.classify`."""

import json
from dataclasses import dataclass
from typing import Any

from truetoken.errors import ContextLengthError, InvalidRequestError, field_names, option
from truetoken.library import notebook
from truetoken.library.calls import Inputs, LibraryCall
from truetoken.library.inputs import as_text
from truetoken.library.results import shortened
from truetoken.measure.continuations import Scorer, ScoringRules
from truetoken.measure.labels import LabelChooser, likeliest
from truetoken.measure.ordered import Job
from truetoken.measure.start_token import StartToken
from truetoken.measure.units import finite
from truetoken.service import Service

# A fault of a label's is found before any text, and options that would cut a text are not offered.
_AS_PROMPT = {"context": "prompt", "continuations": "labels"}
_AS_TEXTS = {"context": "texts", "continuations": "texts"}
_NOT_OFFERED = dict.fromkeys(("truncate_prompt_tokens", "stride"))


@dataclass(frozen=True, slots=True, repr=False)
class Classification:
    """How a text divides between the labels."""

    text: str
    label: str
    """The likeliest; in a tie, the first by the alphabet."""
    probabilities: dict[str, float]
    """In the labels' order. They add up to 1."""
    logprobs: dict[str, float]
    """Each label's own, before it is parted from longer labels, normalised or calibrated."""

    def to_dict(self) -> dict[str, Any]:
        logprobs = {label: finite(logprob) for label, logprob in self.logprobs.items()}
        shares = {"probabilities": dict(self.probabilities), "logprobs": logprobs}
        return {"text": self.text, "label": self.label, **shares}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One for each label."""
        return [
            {"label": label, "probability": share, "logprob": self.logprobs[label]}
            for label, share in self.probabilities.items()
        ]

    def __repr__(self) -> str:
        share = self.probabilities[self.label]
        return f"Classification({shortened(self.text)}, {self.label!r}, probability={share:.4f})"

    def _repr_html_(self) -> str:
        return notebook.bars(self.text, self.probabilities)


def classify_texts(
    call: LibraryCall,
    service: Service,
    texts: Inputs,
    labels: list[str],
    chooser: LabelChooser,
    start_token: StartToken,
) -> Any:
    """`labels` are the caller's own spellings of the chooser's."""

    calibrates = chooser.calibration_share > 0

    async def calibrate() -> None:
        # A text is planned even with no calibration, to show a prompt that cannot be used.
        plan = await chooser.plan(scorer, chooser.calibration_text if calibrates else "a")
        if calibrates:
            chooser.calibrate(await scorer.score(plan))

    with call.terms(), field_names(_AS_PROMPT | _NOT_OFFERED):
        if not service.card.generates:
            raise service.unable_to("choose among labels of yours, which takes one that generates")
        scorer = Scorer(service, ScoringRules(tokenize_apart=True, start_token=start_token))
        try:
            call.session.run(calibrate())
        except ContextLengthError as error:
            message = f"{option('prompt')} leaves no room for a text, so give a shorter one. "
            raise InvalidRequestError(message + error.marked, "prompt", error.code) from None

    async def prepare(item: object) -> Job[Classification]:
        text = as_text("texts", item)
        with field_names(_AS_TEXTS | _NOT_OFFERED):
            plan = await chooser.plan(scorer, text)

        async def run() -> Classification:
            results = await scorer.score(plan)
            shares = chooser.probabilities(results)
            return Classification(
                text,
                labels[likeliest(shares, chooser.labels)],
                dict(zip(labels, shares, strict=True)),
                {label: result.logprob for label, result in zip(labels, results, strict=True)},
            )

        return Job(run, plan.weight, plan.warnings)

    return call.results(texts, prepare, "text")
