"""Runs every check on both routes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from truetoken.audit.checks import RouteChecks
from truetoken.audit.client import AuditClient, FaultError, UntestedError
from truetoken.audit.numbers import mean_error_of
from truetoken.audit.probes import chat_probes, completion_probes
from truetoken.audit.reference import Reference
from truetoken.audit.replies import AuditRequest
from truetoken.errors import InvalidRequestError

_ON_BOTH_ROUTES = (
    *("logprobs", "alignment", "greedy", "repeats", "load"),
    *("seeds", "streams", "stops", "finish_reasons"),
)


@dataclass(frozen=True)
class Finding:
    route: str
    check: str
    status: Literal["pass", "fault", "untested"]
    summary: str
    requests: tuple[AuditRequest, ...] = ()  # those that show a fault
    are_together: bool = False

    def as_json(self, client: AuditClient) -> dict[str, Any]:
        requests = [
            {"url": client.url + request.path, "body": request.body, "curl": client.curl(request)}
            for request in self.requests
        ]
        return {**vars(self), "requests": requests}


def run_audit(
    client: AuditClient, reference: Reference, model: str, tolerance: float
) -> Iterator[Finding]:
    """Yields each check's finding. Raises AuditError if the server is down or refuses the key."""
    completions = None
    for route, probes_for in (("completions", completion_probes), ("chat", chat_probes)):
        try:
            checks = RouteChecks(client, reference, probes_for(model, reference), tolerance)
        except (FaultError, UntestedError) as error:
            yield _finding_of(route, "route", error)
            continue
        work: dict[str, Callable[[], str]] = {
            name: getattr(checks, name) for name in _ON_BOTH_ROUTES
        }
        if route == "completions":
            completions = checks
            work |= {
                "prompt_logprobs": checks.prompt_logprobs,
                "prompt_length": checks.prompt_length,
            }
        else:
            work["template"] = partial(_template, checks, completions)
        for name, check in work.items():
            try:
                yield Finding(route, name, "pass", check())
            except (FaultError, UntestedError, InvalidRequestError) as error:
                yield _finding_of(route, name, error)


def _template(chat: RouteChecks, completions: RouteChecks | None) -> str:
    """Checks the chat template: by the prompt's length, and by errors that only chats show."""
    errors = None
    with suppress(FaultError, UntestedError):
        errors = completions and (mean_error_of(completions.pairs), mean_error_of(chat.pairs))
    if errors and errors[1] > 3 * errors[0] + 0.02:
        with suppress(UntestedError):
            chat.prompt_length()
        worst = max(chat.pairs, key=lambda pair: abs(pair.error))
        figures = f"the mean error is {errors[1]:.2g} in chats, and {errors[0]:.2g} in completions"
        raise FaultError(f"the model seems to read another prompt: {figures}", worst.request)
    return chat.prompt_length()


def _finding_of(route: str, check: str, error: Exception) -> Finding:
    if isinstance(error, FaultError):
        return Finding(route, check, "fault", str(error), error.requests, error.are_together)
    whose = "the reference cannot follow: " if isinstance(error, InvalidRequestError) else ""
    return Finding(route, check, "untested", f"{whose}{error}")
