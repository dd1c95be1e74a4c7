"""Reads a person's messages."""

import select
import sys
from contextlib import suppress

from truetoken.cli import INTERRUPTED
from truetoken.cli.chat.conversation import COMMAND, HELP, Conversation, in_command_terms, tell
from truetoken.errors import InvalidRequestError

_BLOCK = '"""'
_PASTE_GAP_S = 0.02


def converse(conversation: Conversation, model: str) -> None:
    with suppress(ImportError):
        import readline  # gives `input` line editing and a history

        readline.parse_and_bind("set enable-bracketed-paste on")
    tell(f"Chatting with {model}.\n{HELP}")
    while True:
        try:
            message = ask_for_message("\n>>> ", "... ")
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
            sys.exit(INTERRUPTED)
        try:
            with in_command_terms():
                if not conversation.take(message):
                    return
        except KeyboardInterrupt:
            tell("Stopped.")
        except InvalidRequestError as error:
            tell(f"error: {error}")


def ask_for_message(prompt: str, further_prompt: str) -> str:
    line = input(prompt).removesuffix("\r")
    if line.strip() != _BLOCK:
        # Where a terminal does not mark a paste, its other lines are already waiting.
        while sys.stdin.isatty() and not COMMAND.fullmatch(line) and _has_input():
            line += "\n" + input(further_prompt).removesuffix("\r")
        return line
    lines = []
    with suppress(EOFError):
        while (line := input(further_prompt).removesuffix("\r")).strip() != _BLOCK:
            lines.append(line)
    return "\n".join(lines)


def _has_input() -> bool:
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])
