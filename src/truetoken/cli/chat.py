"""`truetoken chat`."""

import io
import re
import select
import sys
import warnings
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import Only
from truetoken.cli.local import OneModelConfig, open_llm
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, TruetokenWarning, field_names
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken import LLM

_HELP = """\
/clear  start again      /undo  take back the last turn      /exit  leave (or Ctrl-D)
Ctrl-C stops a reply. // sends a leading slash.
Put a message of several lines between two lines of three double quotes."""
_COMMAND = re.compile(r"/[\w?-]+(?: .*)?")  # one line; a path such as /usr/bin is none
_BLOCK = '"""'
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer a terminal
_PASTE_GAP_S = 0.02


@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    system: str | None = flag(None, Topic.COMMAND, "The system message.", metavar="TEXT")
    temperature: float | None = flag(None, Topic.COMMAND, "0 is greedy.", low=0)
    top_p: float | None = flag(None, Topic.COMMAND, "Sample this share only.", low=0, high=1)
    max_tokens: int | None = flag(None, Topic.COMMAND, "The most in one reply.", low=1)


def chat(
    flags: ChatFlags,
    engine: OneModelConfig,
    config: Annotated[ServiceConfig, Only(Topic.CHAT, "seed", "override_generation_config")],
) -> None:
    """Talk with a model in the terminal. From a pipe, each line is one message."""
    options = {name: vars(flags)[name] for name in ("temperature", "top_p", "max_tokens")}
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with open_llm(engine, config) as llm:
        conversation = Conversation(llm, options | {"seed": config.seed}, flags.system)
        conversation.check()
        if sys.stdin.isatty():
            _converse(conversation, engine.model)
            return
        with suppress(EOFError), _in_command_terms():
            while conversation.take(_read_message("", "")):
                pass


class Conversation:
    """The turns so far, and what the next message does to them."""

    def __init__(self, llm: "LLM", options: dict[str, Any], system: str | None) -> None:
        self._llm, self._options = llm, options
        self._num_left_out = 0  # of the turns' tokens, in the last prompt
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []  # a user's, then the reply to it

    def check(self) -> None:
        """A model with no template, or a bad option, fails before anybody has typed."""
        with _in_command_terms(), warnings.catch_warnings(action="ignore"):
            self._llm.stream([*self._system, _user("Hi")], **self._options).close()

    def take(self, message: str) -> bool:
        """Acts on one message or command. False ends the conversation."""
        match message.strip():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                return False
            case "/clear":
                self._turns.clear()
                _tell("Cleared.")
            case "/undo":
                _tell("Took back the last turn." if self._turns else "There is nothing to undo.")
                del self._turns[-2:]
            case "/help" | "/?":
                _tell(_HELP)
            case command if _COMMAND.fullmatch(command):
                _tell(f"Unknown command: {_CONTROLS.sub('', command)}\n{_HELP}")
            case escaped if escaped.startswith("//") and _COMMAND.fullmatch(escaped[1:]):
                self._reply(escaped[1:])
            case _:
                self._reply(message)
        return True

    def _reply(self, message: str) -> None:
        llm, messages = self._llm, [*self._system, *self._turns, _user(message)]
        # The reply gets room for up to a quarter of the context, but never at the message's cost.
        room = min(self._options["max_tokens"] or llm.max_model_len, llm.max_model_len // 4)
        with warnings.catch_warnings(
            record=True, action="always", category=TruetokenWarning
        ) as said:
            alone = [*self._system, _user(message)]
            whole_length, length_alone = map(len, llm.tokenize([messages, alone]))
            fits = length_alone + room <= llm.max_model_len
            cut: dict[str, Any] = {"mean_gen_len": room if fits else None}
            parts = llm.stream(messages if fits else alone, **self._options | cut)
        reply, num_tokens, is_thinking = "", 0, False
        try:
            for text in dict.fromkeys(str(warning.message) for warning in said):
                _tell(f"warning: {text}")
            for part in parts:
                self._note_left_out(whole_length - part.prompt_tokens)
                shown = "<think>\n" * bool(part.reasoning and not is_thinking) + part.reasoning
                is_thinking = is_thinking or bool(part.reasoning)
                if is_thinking and part.text:
                    shown, is_thinking = shown + "\n</think>\n\n", False
                reply += part.text  # the history holds no reasoning
                num_tokens += len(part.tokens)
                print(_CONTROLS.sub("", shown + part.text), end="", flush=True)
        finally:  # a reply that Ctrl-C stopped stays in the history as far as it was seen
            parts.close()
            if num_tokens:
                self._turns += [_user(message), {"role": "assistant", "content": reply}]
            print(flush=True)
        if part.finish_reason == "length":
            is_full = part.prompt_tokens + num_tokens >= llm.max_model_len
            _tell("The model's context is full." if is_full else "The reply reached --max-tokens.")

    def _note_left_out(self, num_tokens: int) -> None:
        if num_tokens > self._num_left_out:
            _tell("The oldest turns were left out, to fit the model's context.")
        self._num_left_out = num_tokens


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _converse(conversation: Conversation, model: str) -> None:
    with suppress(ImportError):
        import readline  # gives `input` line editing and a history

        readline.parse_and_bind("set enable-bracketed-paste on")
    _tell(f"Chatting with {model}.\n{_HELP}")
    while True:
        try:
            message = _read_message("\n>>> ", "... ")
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
            sys.exit(INTERRUPTED)
        try:
            with _in_command_terms():
                if not conversation.take(message):
                    return
        except KeyboardInterrupt:
            _tell("Stopped.")
        except InvalidRequestError as error:
            _tell(f"error: {error}")


def _read_message(prompt: str, further_prompt: str) -> str:
    line = input(prompt).removesuffix("\r")
    if line.strip() != _BLOCK:
        # Where a terminal does not mark a paste, its other lines are already waiting.
        while sys.stdin.isatty() and not _COMMAND.fullmatch(line) and _has_input():
            line += "\n" + input(further_prompt).removesuffix("\r")
        return line
    lines = []
    with suppress(EOFError):
        while (line := input(further_prompt).removesuffix("\r")).strip() != _BLOCK:
            lines.append(line)
    return "\n".join(lines)


def _has_input() -> bool:
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])


def _in_command_terms() -> AbstractContextManager[None]:
    return field_names({"truncate_prompt_tokens": None})


def _tell(note: str) -> None:
    print(note, file=sys.stderr, flush=True)
