"""The requests that an audit is made of. They use only fields that OpenAI defines."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetoken.audit.client import UntestedError
from truetoken.audit.reference import Reference
from truetoken.audit.replies import AuditRequest
from truetoken.errors import InvalidRequestError

_USUAL = {"max_tokens": 20, "temperature": 0}
_NUM_TOP = 5  # the most that OpenAI's completions allow
_TEXTS = (
    "The old lighthouse keeper opened the door and",
    "def median(values):\n    ordered = sorted(values)\n    middle",
    "Tides are caused by the Moon. On some coasts, however, they",
    "Dear committee, I am writing to explain why our village",
)
_CHATS = (
    [("user", "Describe an old lighthouse.")],
    [("system", "You are a careful teacher."), ("user", "Why are there tides?")],
    [
        ("user", "I keep bees."),
        ("assistant", "How nice!"),
        ("user", "Write to my village about it."),
    ],
    [("user", "How would I compute a median in Python?")],
)
_SCORED = "Nobody in the harbour had seen such a storm, and by morning three boats were missing."
_STORY = "Here is a strange story that nobody has ever told:"
_EMOJI = "🦉🦊🦉🦊🦉🦊🦉🦊"
_BRIEF = "Say hello, and nothing else."


@dataclass(frozen=True, kw_only=True)
class Probes:
    greedy: list[AuditRequest]
    open_ended: AuditRequest  # two samples of it hardly ever agree
    emoji: AuditRequest  # the reply's characters take several tokens each
    brief: AuditRequest  # the model should end it by itself
    echo: AuditRequest
    prompt_pieces: tuple[str, ...] = ("old lighthouse", "median", "village")


def completion_probes(model: str, reference: Reference) -> Probes:
    def request(text: str) -> AuditRequest:
        return AuditRequest(
            "/completions", {"model": model, "prompt": text, **_USUAL, "logprobs": _NUM_TOP}
        )

    brief = _BRIEF
    with suppress(InvalidRequestError):  # a chat model ends its text only inside its template
        brief = reference.tokenizer.decode(reference.prompt_ids(_chat(model, [("user", _BRIEF)])))
    return _probes(list(map(request, _TEXTS)), request, _EMOJI, brief)


def chat_probes(model: str, reference: Reference) -> Probes:
    greedy = []
    for request in (_chat(model, turns) for turns in _CHATS):
        with suppress(InvalidRequestError):  # not every template has a system role
            reference.prompt_ids(request)
            greedy.append(request)
    if not greedy:
        raise UntestedError("the reference has no chat template")
    return _probes(greedy, lambda text: _chat(model, [("user", text)]), f"Repeat: {_EMOJI}", _BRIEF)


def _chat(model: str, turns: list[tuple[str, str]]) -> AuditRequest:
    messages = [{"role": role, "content": content} for role, content in turns]
    body: dict[str, Any] = {"model": model, "messages": messages, **_USUAL}
    return AuditRequest("/chat/completions", body | {"logprobs": True, "top_logprobs": _NUM_TOP})


def _probes(
    greedy: list[AuditRequest], request: Callable[[str], AuditRequest], emoji: str, brief: str
) -> Probes:
    return Probes(
        greedy=greedy,
        open_ended=request(_STORY),
        emoji=request(emoji),
        brief=request(brief).changed(max_tokens=48),
        echo=request(_SCORED),
    )
