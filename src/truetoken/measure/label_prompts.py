"""The prompt after which `classify` scores its labels: the default, or the caller's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from truetoken.config import DEFAULT_CALIBRATION
from truetoken.errors import InvalidRequestError
from truetoken.measure.labels import CONTENT_FREE, LabelChooser
from truetoken.service import Chat, PromptInput, checks

# The examples show the form of an answer, and are computed once for all texts. A small model
# copies the first of any labels that it is shown just before a text, so they stand far from it.
_LISTED_LABELS, _MAX_LISTED = "Categories include {labels} and others.\n\n", 32
_EXAMPLES = """\
Text: The bus was full, so we waited for the next one.
Category: vehicle

Text: What time do you open on Sundays?
Category: question

Text: New vaccine cuts flu cases by half
Category: health

Text: The soup was cold and the waiter ignored us.
Category: bad

Text: Dear Sir, I am writing to request a copy of the contract.
Category: formal

Text: A warm, clever book that I could not put down.
Category: liked

Text: {text}
Category:"""
_PLACEHOLDER = re.compile(r"\{(text|labels)\}")


def chooser_for(
    labels: Sequence[Any],
    prompt: str | Sequence[Any] | None,
    *,
    normalize: str | None = None,
    calibrate: bool | float | str | None = None,
    separate_labels: bool = True,
    template_kwargs: Mapping[str, Any] | None = None,
) -> LabelChooser:
    """Checks the arguments of `classify`, which needs no model. Raises InvalidRequestError."""
    if not all(isinstance(label, str) and label.strip() for label in labels):
        raise checks.refusal("labels", "texts that are not blank", labels)
    bare = [label.strip() for label in labels]  # a stray space changes the tokens
    if len(set(bare)) < max(len(bare), 2):
        raise checks.refusal("labels", "two or more different texts", labels)
    if prompt is None and len({label.lower() for label in bare}) == len(bare):
        bare = [label.lower() for label in bare]  # as the examples' labels are
    if normalize is not None:
        checks.one_of("normalize", normalize, ("tokens", "characters"))
    default = _LISTED_LABELS * (len(bare) <= _MAX_LISTED) + _EXAMPLES
    template = default if prompt is None else prompt
    if isinstance(template, str) and template_kwargs:
        message = "chat_template_kwargs needs a prompt of messages"
        raise InvalidRequestError(message, "chat_template_kwargs")
    listed = ", ".join(sorted(bare))

    def context_of(text: str) -> PromptInput:
        filled = _filled(template, {"text": text, "labels": listed})
        if isinstance(filled, str):
            return filled
        return Chat(messages=filled, template_kwargs=template_kwargs)

    if context_of("a") == context_of("b"):
        raise InvalidRequestError("prompt must hold {text}, where each text goes", "prompt")
    if calibrate is None:
        calibrate = DEFAULT_CALIBRATION if prompt is None else False
    share = float(calibrate is not False) if isinstance(calibrate, str | bool) else calibrate
    return LabelChooser(
        labels=bare,
        context_of=context_of,
        calibration_text=calibrate if isinstance(calibrate, str) else CONTENT_FREE,
        calibration_share=checks.number("calibrate", share, 0, 1),
        normalize=normalize,
        separates_labels=checks.boolean("separate_labels", separate_labels),
    )


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, str):  # in one pass, so that braces in a text stay as they are
        return _PLACEHOLDER.sub(lambda match: values[match[1]], value)
    if isinstance(value, Mapping):
        return {key: _filled(item, values) for key, item in value.items()}
    return [_filled(item, values) for item in value] if isinstance(value, list | tuple) else value
