"""Runs the commands that load a model of their own."""

import logging
import signal
import subprocess
from contextlib import contextmanager

from support.serving import COMMAND

from truetoken.cli import commands
from truetoken.cli.parser import CommandParser


def command(model, *arguments):
    return [*COMMAND, *map(str, arguments), "--model", str(model), "--threads", "1"]


def run(model, *arguments, stdin="", status=0, **settings):
    done = subprocess.run(
        command(model, *arguments),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        **settings,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_here(*arguments):
    """In this process, which saves a start. A failure is a TruetokenError."""
    logger = logging.getLogger("truetoken")
    level = logger.level
    try:
        commands.run([*map(str, arguments), "--threads", "1"])
    except SystemExit as exit:
        assert not exit.code
    finally:
        logger.setLevel(level)


@contextmanager
def started(model, *arguments, **streams):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # not to pass on "ignore"
    with subprocess.Popen(command(model, *arguments), **streams) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            yield process
        finally:
            process.kill()


def parsed(name, *arguments):
    """The parameters that a command would be called with."""
    return CommandParser(name, commands.command_named(name)).read(list(map(str, arguments)))


def server_config(*flags):
    return parsed("serve", "MODEL", *flags)["server"].checked()
