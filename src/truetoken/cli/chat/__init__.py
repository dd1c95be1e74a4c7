"""`truetoken chat`."""

import io
import os
import stat
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from truetoken.cli.chat.attachments import Attachment
from truetoken.cli.chat.conversation import Conversation, Partner, in_command_terms
from truetoken.cli.chat.terminal import ask_for_message, converse
from truetoken.cli.flags import Only, changed_flag
from truetoken.config import DEFAULT_MODEL, MODEL_FLAGS, MODEL_HELP, EngineConfig, ServiceConfig
from truetoken.errors import UsageError
from truetoken.files.lines import refuse_other_kinds
from truetoken.settings import Topic, flag


@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    model: str | None = flag(
        None,
        Topic.MODEL,
        f"{MODEL_HELP} [default: {DEFAULT_MODEL}, or the server's]",
        *MODEL_FLAGS,
        is_positional=True,
    )
    prompt: str | None = flag(
        None,
        Topic.COMMAND,
        "One message, with any piped text after it; - is the piped text alone.",
        *("--prompt", "-p"),
        is_positional=True,
    )
    image: tuple[str, ...] = flag(
        (), Topic.COMMAND, "An image for the first message. Repeat the flag.", metavar="FILE"
    )
    url: str | None = flag(None, Topic.COMMAND, "Talk to this server, and load no model here.")
    api_key: str | None = flag(
        None, Topic.COMMAND, "Sent to that server.", variable="TRUETOKEN_CHAT_API_KEY"
    )
    system: str | None = flag(None, Topic.COMMAND, "The system message.", metavar="TEXT")
    temperature: float | None = flag(None, Topic.COMMAND, "0 is greedy.", low=0)
    top_p: float | None = flag(None, Topic.COMMAND, "Sample this share only.", low=0, high=1)
    max_tokens: int | None = flag(None, Topic.COMMAND, "The most in one reply.", low=1)
    speed: bool = flag(True, Topic.COMMAND, "Do not show each reply's speed.")


def chat(
    flags: ChatFlags,
    engine: Annotated[EngineConfig, Only(without=["model", Topic.ADAPTERS])],
    config: Annotated[ServiceConfig, Only(Topic.CHAT, "seed", "override_generation_config")],
) -> None:
    """Talk with a model in the terminal, or ask it one thing.

    Without a prompt, each line of a pipe is one message.
    """
    options = {name: vars(flags)[name] for name in ("temperature", "top_p", "max_tokens")}
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    prompt = None if flags.prompt is None else _with_piped_text(flags.prompt)
    images = list(map(Attachment.read, flags.image))
    with closing(_partner(flags, engine, config, options | {"seed": config.seed})) as partner:
        conversation = Conversation(partner, flags.system, shows_speed=flags.speed)
        if images:
            conversation.attach(images)
        if prompt is not None:
            with in_command_terms():
                return conversation.reply(prompt)
        conversation.check()
        if sys.stdin.isatty():
            return converse(conversation, partner.name)
        with suppress(EOFError), in_command_terms():
            while conversation.take(ask_for_message("", "")):
                pass
        if names := conversation.attached:
            raise UsageError(f"no message came to go with {', '.join(names)}; give a prompt")
    return None


def _partner(
    flags: ChatFlags, engine: EngineConfig, config: ServiceConfig, options: dict[str, Any]
) -> Partner:
    if flags.url is None:
        from truetoken.cli.chat.local_partner import LocalPartner

        return LocalPartner(replace(engine, model=flags.model or DEFAULT_MODEL), config, options)
    own = changed_flag(engine, EngineConfig()) or changed_flag(
        config, ServiceConfig(seed=config.seed)
    )
    if own:
        raise UsageError(f"{own} is for a model that is loaded here, and cannot change a server")
    from truetoken.cli.chat.server_partner import ServerPartner

    return ServerPartner(flags.url, flags.api_key, flags.model, options)


def _with_piped_text(prompt: str) -> str:
    """An inherited socket or device may never end, so only `-` waits for one."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    is_piped = stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or (prompt == "-" and mode)
    if is_piped and isinstance(sys.stdin.buffer, io.BufferedReader):
        refuse_other_kinds("standard input", sys.stdin.buffer.peek())
    piped = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n") if is_piped else ""
    message = "\n\n".join(filter(None, ("" if prompt == "-" else prompt, piped.strip("\n"))))
    if not message.strip():
        raise UsageError("the prompt is empty")
    return message
