"""The work and the result of `LLM.classify`."""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from truetoken.errors import (
    ContextLengthError,
    InvalidRequestError,
    TruetokenWarning,
    field_names,
    option,
)
from truetoken.images.file_names import PlainText, is_image_name, names_image_file
from truetoken.library import notebook
from truetoken.library.calls import Inputs, LibraryCall
from truetoken.library.images import ImagesAmongTexts, is_image
from truetoken.library.inputs import as_text
from truetoken.library.results import shortened
from truetoken.measure.continuations import Scorer, ScoringPlan, ScoringRules
from truetoken.measure.image_prompts import BLANK_IMAGE, WHERE, replies_after_space
from truetoken.measure.label_prompts import Choosers
from truetoken.measure.labels import LabelChooser, likeliest
from truetoken.measure.ordered import CAPACITY, Job
from truetoken.measure.start_token import StartToken
from truetoken.measure.units import finite
from truetoken.service import Service

# A fault of a label's is found before any text, and options that would cut a text are not offered.
_AS_PROMPT = {"context": "prompt", "continuations": "labels"}
_AS_TEXTS = {"context": "texts", "continuations": "texts"}
_NOT_OFFERED = dict.fromkeys(("truncate_prompt_tokens", "stride"))
_IMAGES_AT_ONCE = 4  # one fills the engine, and each holds its file in memory


@dataclass(frozen=True, slots=True, repr=False)
class Classification:
    """How a text or an image divides between the labels."""

    text: str
    """For an image, its path; or empty if it has none."""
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


def classify_each(
    call: LibraryCall,
    service: Service,
    inputs: Inputs,
    labels: list[str],
    choosers: Choosers,
    start_token: StartToken,
) -> Any:
    """`labels` are the caller's own spellings of the choosers'."""
    with call.terms(), field_names(_AS_PROMPT | _NOT_OFFERED):
        if not service.card.generates:
            raise service.unable_to("choose among labels of yours, which takes one that generates")
        scorer = Scorer(service, ScoringRules(tokenize_apart=True, start_token=start_token))
        classifier = _Classifier(scorer, labels, choosers, inputs)
        call.session.run(classifier.begin(inputs))
    is_of_images = not inputs.lazy and all(map(is_image, inputs.items))
    return call.results(inputs, classifier.prepare, "image" if is_of_images else "text")


class _Classifier:
    """One call's jobs."""

    def __init__(
        self, scorer: Scorer, labels: list[str], choosers: Choosers, inputs: Inputs
    ) -> None:
        self._scorer, self._labels, self._is_lazy = scorer, labels, bool(inputs.lazy)
        self._of_texts, self._of_images = choosers
        self._card, self._is_ready_for_images = scorer.service.card, False
        takes_both = self._of_texts and self._of_images and self._card.image_processor
        self._mixed = ImagesAmongTexts(inputs.items, is_lazy=self._is_lazy) if takes_both else None

    async def begin(self, inputs: Inputs) -> None:
        """Shows the faults that every input would meet. An image's can wait until one comes."""
        if not self._of_texts:
            await self._ready_for_images("prompt")
        elif inputs.lazy or not inputs.items or not all(map(is_image, inputs.items)):
            await self._calibrate(self._of_texts, "a text", "a")

    async def prepare(self, item: object) -> Job[Classification]:
        may_be_path = not isinstance(item, PlainText)
        if may_be_path and self._mixed and (image := self._mixed.image_in(item)) is not None:
            return await self._prepare_image(image, str(item) if isinstance(image, Path) else "")
        if is_image(item):
            return await self._prepare_image(item)
        text = as_text("texts", item)
        if not self._of_texts:
            return await self._prepare_image(text if text.startswith("data:") else Path(text))
        warnings = []
        is_name = may_be_path and self._of_images and is_image_name(text)
        if is_name and (self._mixed or names_image_file(text)):
            why = "it names no file" if self._mixed else "this model takes no images"
            message = f"what ends like an image's name was labelled as a text, since {why}"
            warnings.append(TruetokenWarning(message, "image_as_text"))
        with field_names(_AS_TEXTS | _NOT_OFFERED):
            plan = await self._of_texts.plan(self._scorer, text)
        run = partial(self._classified, self._of_texts, text, plan)
        return Job(run, plan.weight, (*plan.warnings, *warnings))

    async def _prepare_image(self, image: object, name: str = "") -> Job[Classification]:
        with field_names(_AS_PROMPT | _NOT_OFFERED):
            chooser = await self._ready_for_images("texts")

        async def planned() -> ScoringPlan:
            try:
                with field_names(_AS_TEXTS | _NOT_OFFERED):
                    return await chooser.plan(self._scorer, image)
            except InvalidRequestError as error:
                error.param = "texts" if error.param == WHERE else error.param
                raise

        # A plan holds the file, and all of a list is checked before any of it runs.
        plan, text = await planned(), name or _path_of(image)
        kept = plan if self._is_lazy else None

        async def run() -> Classification:
            return await self._classified(chooser, text, kept or await planned())

        return Job(run, max(plan.weight, CAPACITY // _IMAGES_AT_ONCE), plan.warnings)

    async def _ready_for_images(self, param: str) -> LabelChooser:
        """`param` is the argument that asks for an image."""
        if not self._card.image_processor:
            why = f", since {self._card.why_no_images}" if self._card.why_no_images else ""
            message = f"{param} has an image, and this model takes no images{why}"
            raise InvalidRequestError(message, param)
        if not (chooser := self._of_images):
            message = "prompt must hold {image}, where each image goes, and no {text}"
            raise InvalidRequestError(message, "prompt")
        if isinstance(chooser.calibration_input, str):
            message = "calibrate cannot be a text for images; give True, or a share from 0 to 1"
            raise InvalidRequestError(message, "calibrate")
        if not self._is_ready_for_images:
            chooser.spaces_reply = replies_after_space(self._scorer.service)
            await self._calibrate(chooser, "an image", BLANK_IMAGE)
            self._is_ready_for_images = True
        return chooser

    async def _calibrate(self, chooser: LabelChooser, kind: str, sample: object) -> None:
        """A `sample` is planned even with no calibration, to show a prompt that cannot be used."""
        calibrates = chooser.calibration_share > 0
        try:
            item = chooser.calibration_input if calibrates else sample
            plan = await chooser.plan(self._scorer, item)
        except ContextLengthError as error:
            message = f"{option('prompt')} leaves no room for {kind}, so give a shorter one. "
            raise InvalidRequestError(message + error.marked, "prompt", error.code) from None
        if calibrates:
            chooser.calibrate(await self._scorer.score(plan))

    async def _classified(
        self, chooser: LabelChooser, text: str, plan: ScoringPlan
    ) -> Classification:
        labels, results = self._labels, await self._scorer.score(plan)
        shares = chooser.probabilities(results)
        return Classification(
            text,
            labels[likeliest(shares, chooser.labels)],
            dict(zip(labels, shares, strict=True)),
            {label: result.logprob for label, result in zip(labels, results, strict=True)},
        )


def _path_of(image: object) -> str:
    """A Pillow image that was opened from a file knows it."""
    return os.fsdecode(image if isinstance(image, os.PathLike) else getattr(image, "filename", ""))
