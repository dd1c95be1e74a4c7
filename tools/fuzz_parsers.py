"""Fuzzes our own parsers with atheris. The targets are in fuzz_targets.py.

    python tools/fuzz_parsers.py [--seconds 60] [TARGET ...]
    python tools/fuzz_parsers.py TARGET --replay build/fuzz/TARGET/crash-...

Each target's corpus and findings stay under build/fuzz/, and a later run goes on from them.
"""

import argparse
import logging
import multiprocessing
import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["truetoken"]):
    from fuzz_targets import SEEDS, TARGETS, WORDS

FOLDER = Path(__file__).parents[1] / "build" / "fuzz"


def fuzz(name, seconds, log):
    """Ends the process."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    corpus = FOLDER / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    os.chdir(corpus.parent)
    for number, seed in enumerate(SEEDS.get(name, ())):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
    Path("words").write_text("".join(f'"{word}"\n' for word in escaped))
    options = [f"-max_total_time={seconds}", "-timeout=20", "-max_len=2048", "-dict=words"]
    atheris.Setup([sys.argv[0], "corpus", *options], atheris.instrument_func(TARGETS[name]))
    atheris.Fuzz()


def fuzz_each(names, seconds):
    """Returns the names that found a fault."""
    failed = []
    for name in names:
        log = FOLDER / name / "log"
        log.parent.mkdir(parents=True, exist_ok=True)
        # Forked, so that the code is instrumented only once.
        run = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, seconds, log))
        run.start()
        run.join()
        text = log.read_text(errors="replace")
        if run.exitcode:
            failed.append(name)
            print(f"FAIL {name}, in {log}\n{text[text.find('===') :][:3000]}", flush=True)
        else:
            print(f"ok   {name}: {text.splitlines()[-1]}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", type=Path, help="run one saved input")
    args = parser.parse_args()
    names = args.targets or list(TARGETS)
    if unknown := set(names) - TARGETS.keys():
        parser.error(f"no such target: {', '.join(unknown)}")
    logging.disable()
    if args.replay:
        data = args.replay.read_bytes()
        os.chdir(FOLDER / names[0])
        TARGETS[names[0]](data)
    elif fuzz_each(names, args.seconds):
        sys.exit(1)


if __name__ == "__main__":
    main()
