"""The turns of a chat in the terminal, and what a message or a command does to them."""

import re
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, NamedTuple, Protocol

from truetoken.cli.chat.attachments import Attachment, naming, typed_paths, user_message
from truetoken.errors import field_names
from truetoken.images.file_names import names_image_file

HELP = """\
/clear  start again      /undo  take back the last turn      /exit  leave (or Ctrl-D)
/image FILE  attach an image to the next message
Ctrl-C stops a reply. // sends a leading slash.
Put a message of several lines between two lines of three double quotes."""
_LONGEST_PATH = 4096
COMMAND = re.compile(r"/[\w?-]+(?: .*)?")  # one line; a path such as /usr/bin is none
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer a terminal

History = list[dict[str, Any]]


class Piece(NamedTuple):
    """What is new in a reply."""

    text: str = ""
    reasoning: str = ""
    num_tokens: int = 0
    notes: tuple[str, ...] = ()  # for the user, and not part of the reply


class Partner(Protocol):
    """A model, here or on a server."""

    name: str

    def check(self, messages: History) -> None:
        """Raises the error that these messages would meet, if that can be known without a reply."""

    def reply(self, messages: History) -> Generator[Piece, None, None]:
        """Leaves the oldest turns out if they do not fit."""

    def close(self) -> None: ...


LEFT_OUT = "The oldest turns were left out, to fit the model's context."


def room_for_reply(max_tokens: int | None, context_len: int) -> int:
    return min(max_tokens or context_len, context_len // 4)


def cut_short(*, is_context_full: bool) -> str:
    return "The model's context is full." if is_context_full else "The reply reached --max-tokens."


class Conversation:
    def __init__(self, partner: Partner, system: str | None, *, shows_speed: bool) -> None:
        self._partner, self._shows_speed = partner, shows_speed
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: History = []  # a user's, then the reply to it
        self._images: list[Attachment] = []  # for the next message

    def check(self) -> None:
        """A model with no template, or a bad option, fails before anybody has typed."""
        with in_command_terms():
            self._partner.check([*self._system, user_message("Hi")])

    @property
    def attached(self) -> list[str]:
        """The names of the images that wait for a message."""
        return [image.name for image in self._images]

    def attach(self, images: Sequence[Attachment]) -> None:
        """Adds them to the next message. Raises InvalidRequestError, and then adds none."""
        joined = [*self._images, *images]
        with in_command_terms(), naming(joined):
            self._partner.check([*self._system, user_message("Hi", joined)])
        self._images = joined

    def take(self, message: str) -> bool:
        """Acts on one message or command. False ends the conversation."""
        match message.strip():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                return False
            case "/clear":
                self._turns.clear()
                self._images.clear()
                tell("Cleared.")
            case "/undo" if self._images:
                tell(f"Took back {self._images.pop().name}.")
            case "/undo":
                tell("Took back the last turn." if self._turns else "There is nothing to undo.")
                del self._turns[-2:]
            case "/help" | "/?":
                tell(HELP)
            case "/image":
                tell("Name a file, as in /image photo.jpg")
            case command if command.startswith("/image ") and COMMAND.fullmatch(command):
                names = typed_paths(command.removeprefix("/image "))
                self.attach(list(map(Attachment.read, names)))
                tell(f"The next message will have {', '.join(self.attached)}.")
            case command if COMMAND.fullmatch(command):
                tell(f"Unknown command: {command}\n{HELP}")
            case escaped if escaped.startswith("//") and COMMAND.fullmatch(escaped[1:]):
                self.reply(escaped[1:])
            case _:
                self.reply(message)
        return True

    def reply(self, message: str) -> None:
        reply, is_thinking, notes, speed = "", False, list[str](), _Speed()
        images, self._images = self._images, []  # one that is refused must not bar later messages
        asked = user_message(message, images)
        words = [*message.split(), *typed_paths(message[:_LONGEST_PATH])]
        if name := next(filter(names_image_file, words), None):
            notes.append(f"Only the name {name} was sent. /image or --image attaches the file.")
        try:
            with (
                naming(images),
                closing(self._partner.reply([*self._system, *self._turns, asked])) as pieces,
            ):
                for piece in pieces:
                    speed.count(piece)
                    shown = (
                        "<think>\n" * bool(piece.reasoning and not is_thinking) + piece.reasoning
                    )
                    is_thinking = is_thinking or bool(piece.reasoning)
                    if is_thinking and piece.text:
                        shown, is_thinking = shown + "\n</think>\n\n", False
                    reply += piece.text  # the history holds no reasoning
                    notes += piece.notes
                    print(_CONTROLS.sub("", shown + piece.text), end="", flush=True)
        finally:  # a reply that Ctrl-C stopped stays in the history as far as it was seen
            if speed.num_tokens:
                self._turns += [asked, {"role": "assistant", "content": reply}]
                print(flush=True)
            elif images and sys.stdin.isatty():
                notes.append("The message was not answered, and its images are no longer attached.")
            for note in dict.fromkeys(notes):
                tell(note)
        if self._shows_speed and speed.num_tokens:
            tell(str(speed))


class _Speed:
    """Times a reply. The tokens of its first piece took the prompt's time, and have no rate."""

    def __init__(self) -> None:
        self.num_tokens = self._num_first = 0
        self._asked_at = self._first_at = self._last_at = time.monotonic()

    def count(self, piece: Piece) -> None:
        if piece.num_tokens:
            self._last_at = time.monotonic()
            if not self.num_tokens:
                self._first_at, self._num_first = self._last_at, piece.num_tokens
            self.num_tokens += piece.num_tokens

    def __str__(self) -> str:
        figures = [f"{self.num_tokens} token" + "s" * (self.num_tokens != 1)]
        if self._last_at > self._first_at:
            rate = (self.num_tokens - self._num_first) / (self._last_at - self._first_at)
            figures.append(f"{rate:.1f} tokens/s")
        return f"({', '.join(figures)}, the first after {self._first_at - self._asked_at:.2f} s)"


def in_command_terms() -> AbstractContextManager[None]:
    return field_names({"truncate_prompt_tokens": None})


def tell(note: str) -> None:
    print(_CONTROLS.sub("", note), file=sys.stderr, flush=True)
