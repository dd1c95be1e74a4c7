"""Refuses a call that would repeat too much work for each of its prompts or choices."""

from collections.abc import Sequence

from truetoken.errors import InvalidRequestError
from truetoken.service.prompts import Prompt

_MAX_PREFILL_STEPS = 10_000


def check_suffix_copies(suffix: str, num_prompts: int, max_chars: int) -> None:
    if (size := len(suffix) * num_prompts) > max_chars:
        raise InvalidRequestError(
            f"suffix is read once for each prompt, which makes {size} characters; the limit is "
            f"{max_chars}",
            "suffix",
        )


def check_prefill_copies(prompts: Sequence[Prompt], num_choices: int) -> None:
    """Refuses a continued message that is too costly to parse for each choice.

    The parsers run on the event loop.
    """
    for prompt in prompts:
        if (steps := prompt.reply_format.prefill_steps * num_choices) > _MAX_PREFILL_STEPS:
            raise InvalidRequestError(
                f"continue_final_message would search {steps} brackets, quotes and the like for "
                f"tool calls, over all choices; the limit is {_MAX_PREFILL_STEPS}",
                "continue_final_message",
            )
