"""`truetoken chat`."""

import io
import re
import select
import sys
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import Only
from truetoken.cli.local import OneModelConfig, open_session
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import Chat, Options
from truetoken.settings import Topic, flag
from truetoken.types import Finish

if TYPE_CHECKING:
    from truetoken.library.session import Session

_HELP = """\
/clear  start again      /undo  take back the last turn      /exit  leave (or Ctrl-D)
Ctrl-C stops a reply. // sends a leading slash.
Put a message of several lines between two lines of three double quotes."""
_COMMAND = re.compile(r"/[\w?-]+(?: .*)?")  # one line; a path such as /usr/bin is none
_BLOCK = '"""'
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer a terminal
_PASTE_GAP_S = 0.02
_CUT_SHORT = {
    Finish.MAX_TOKENS: "The reply reached --max-tokens.",
    Finish.TOKEN_LIMIT: "The model's context is full.",
}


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
    options = Options(
        temperature=flags.temperature,
        top_p=flags.top_p,
        max_tokens=flags.max_tokens,
        seed=config.seed,
    )
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with closing(open_session(engine, config)) as session:
        conversation = Conversation(session, options, flags.system)
        conversation.check()
        if sys.stdin.isatty():
            _converse(conversation, session.service.card.name)
            return
        with suppress(EOFError), _in_command_terms():
            while conversation.take(_read_message("", "")):
                pass


class Conversation:
    def __init__(self, session: "Session", options: Options, system: str | None) -> None:
        self._session, self._options = session, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []  # a user's, then the reply to it

    def check(self) -> None:
        """A model with no template, or a bad option, fails before anybody has typed."""
        with _in_command_terms():
            self._session.run(lambda service: service.prepare([self._chat("Hi", 0)], self._options))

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
        start = self._first_turn_that_fits(message)
        pieces, finish = [], None
        warnings: list[str] = []
        parts = self._session.stream(self._chat(message, start), self._options, Options(), warnings)
        try:
            for warning in warnings:
                _tell(f"warning: {warning}")
            if start:
                _tell("The oldest turns were left out, to fit the model's context.")
            for part in parts:
                pieces.append(part.content)  # the history holds no reasoning
                finish = part.finish
                print(_CONTROLS.sub("", part.text), end="", flush=True)
        finally:  # a reply that Ctrl-C stopped stays in the history as far as it was seen
            parts.close()
            reply = {"role": "assistant", "content": "".join(pieces)}
            self._turns = [*self._turns[start:], {"role": "user", "content": message}, reply]
            print(flush=True)
        if finish in _CUT_SHORT:
            _tell(_CUT_SHORT[finish])

    def _first_turn_that_fits(self, message: str) -> int:
        """Leaves room for the reply, up to a quarter of the context."""
        context_len = self._session.service.card.context_len
        room = min(self._options.max_tokens or context_len, context_len // 4)
        chat, options = self._chat(message, 0), Options(mean_gen_len=room)
        prepared = self._session.run(lambda service: service.prepare([chat], options))
        return prepared.prompts[0].dropped_messages

    def _chat(self, message: str, start: int) -> Chat:
        latest = {"role": "user", "content": message}
        return Chat(messages=[*self._system, *self._turns[start:], latest])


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
