"""The prompt after which `classify` scores its labels: the default, or the caller's own."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from truetoken.config import DEFAULT_CALIBRATION
from truetoken.errors import InvalidRequestError
from truetoken.measure import image_prompts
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


class Choosers(NamedTuple):
    """One is None if the caller's prompt has no place for its kind of input."""

    of_texts: LabelChooser | None
    of_images: LabelChooser | None


def choosers_for(
    labels: Sequence[Any],
    prompt: str | Sequence[Any] | None,
    *,
    normalize: str | None = None,
    calibrate: bool | float | str | None = None,
    separate_labels: bool = True,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Choosers:
    """Checks the arguments of `classify`, which needs no model. Raises InvalidRequestError."""
    if not all(isinstance(label, str) and label.strip() for label in labels):
        raise checks.refusal("labels", "texts that are not blank", labels)
    bare = [label.strip() for label in labels]  # a stray space changes the tokens
    if len(set(bare)) < max(len(bare), 2):
        raise checks.refusal("labels", "two or more different texts", labels)
    if normalize is not None:
        checks.one_of("normalize", normalize, ("tokens", "characters"))
    if calibrate is None:
        calibrate = DEFAULT_CALIBRATION if prompt is None else False
    share = float(calibrate is not False) if isinstance(calibrate, str | bool) else calibrate
    chooser = partial(
        LabelChooser,
        calibration_share=checks.number("calibrate", share, 0, 1),
        normalize=normalize,
        separates_labels=checks.boolean("separate_labels", separate_labels),
    )
    of_texts = of_images = None
    # The examples' labels are in lower case, and a reply begins with a capital.
    lower = _respelled(bare, str.lower) if prompt is None else bare
    capitalised = _respelled(bare, lambda x: x[0].upper() + x[1:]) if prompt is None else bare
    if context_of := _text_context(prompt, lower, template_kwargs):
        neutral = calibrate if isinstance(calibrate, str) else CONTENT_FREE
        of_texts = chooser(labels=lower, context_of=context_of, calibration_input=neutral)
    if (prompt is None or not of_texts) and (chat_of := _image_chat(prompt, bare, template_kwargs)):
        blank = calibrate if isinstance(calibrate, str) else image_prompts.BLANK_IMAGE
        of_images = chooser(labels=capitalised, context_of=chat_of, calibration_input=blank)
    if not (of_texts or of_images):
        message = "prompt must hold {text}, where each text goes, or {image}"
        raise InvalidRequestError(message, "prompt")
    return Choosers(of_texts, of_images)


def _respelled(labels: list[str], spelling: Callable[[str], str]) -> list[str]:
    """They stay as they are if two would become one."""
    changed = list(map(spelling, labels))
    return changed if len(set(changed)) == len(labels) else labels


def _text_context(
    prompt: str | Sequence[Any] | None,
    labels: Sequence[str],
    template_kwargs: Mapping[str, Any] | None,
) -> Callable[[str], PromptInput] | None:
    default = _LISTED_LABELS * (len(labels) <= _MAX_LISTED) + _EXAMPLES
    template, listed = default if prompt is None else prompt, ", ".join(sorted(labels))

    def context_of(text: str) -> PromptInput:
        filled = _filled(template, {"text": text, "labels": listed})
        if isinstance(filled, str):
            return filled
        return Chat(messages=filled, template_kwargs=template_kwargs)

    if context_of("a") == context_of("b"):
        return None
    if isinstance(template, str) and template_kwargs:
        message = "chat_template_kwargs needs a prompt of messages"
        raise InvalidRequestError(message, "chat_template_kwargs")
    return context_of


def _image_chat(
    prompt: str | Sequence[Any] | None,
    labels: Sequence[str],
    template_kwargs: Mapping[str, Any] | None,
) -> Callable[[object], Chat] | None:
    template = image_prompts.as_messages(image_prompts.DEFAULT_PROMPT if prompt is None else prompt)
    values = {"labels": ", ".join(sorted(labels))}
    # A label opens the reply, where a model that reasons would otherwise begin to think.
    variables = {"enable_thinking": False, **(template_kwargs or {})}

    def chat_of(image: object) -> Chat:
        messages = _filled(image_prompts.with_image(template, image), values)
        return Chat(messages=messages, template_kwargs=variables)

    return chat_of if image_prompts.has_slot(template) else None


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, str):  # in one pass, so that braces in a text stay as they are
        return _PLACEHOLDER.sub(lambda match: values[match[1]], value)
    if isinstance(value, Mapping):
        return {key: _filled(item, values) for key, item in value.items()}
    return [_filled(item, values) for item in value] if isinstance(value, list | tuple) else value
