"""How much a model reasons: an effort for its template, and a budget of tokens."""

import reprlib

from truetoken.chat.dialect import Dialect
from truetoken.errors import InvalidRequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")  # the variables that turn reasoning on and off


def checked_budget(budget: object) -> int | None:
    if budget is not None and (type(budget) is not int or budget < -1):
        message = f"thinking_token_budget must be -1 or a count, not {reprlib.repr(budget)}"
        raise InvalidRequestError(message, "thinking_token_budget")
    return None if budget == -1 else budget


def effort_variables(
    effort: str | None, dialect: Dialect
) -> tuple[dict[str, object], tuple[str, ...]]:
    """The template's variables for an effort, and a warning if the model has no such effort."""
    if effort is None:
        return {}, ()
    if effort not in EFFORTS:
        message = (
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {reprlib.repr(effort)}"
        )
        raise InvalidRequestError(message, "reasoning_effort")
    template, thinks = dialect.template, effort != "none"
    switches: dict[str, object] = dict.fromkeys(SWITCHES, thinks)
    if "reasoning_effort" not in template.variables:
        if thinks and not dialect.reasoning:
            return switches, ("The reasoning effort has no effect: this model does not reason.",)
        return switches, ()
    known = (dialect.reasoning and dialect.reasoning.efforts) or EFFORTS
    # Off stays off and on stays on, where the model can do both. A tie goes to the greater effort.
    steps = {each: EFFORTS.index(each) - EFFORTS.index(effort) for each in known}
    nearest_first = sorted(known, key=lambda e: ((e != "none") != thinks, abs(steps[e]), -steps[e]))
    chat = [{"role": "user", "content": "Hello"}]
    taken = (e for e in nearest_first if template.probe(chat, reasoning_effort=e, **switches))
    used = next(taken, effort)
    warning = f"This model has no reasoning effort {effort!r}, so {used!r} was used."
    return switches | {"reasoning_effort": used}, (warning,) * (used != effort)
