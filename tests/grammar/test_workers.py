import asyncio
import subprocess
import sys
import threading

import pytest

from truetoken.errors import OverloadedError
from truetoken.grammar.workers import MAX_WAITING, GrammarWorkers
from truetoken.types import Grammar


def test_the_queue_is_bounded_and_holds_only_those_who_still_wait():
    release, done = threading.Event(), []

    def work(grammar):
        release.wait()
        done.append(grammar.lark)
        return grammar.lark

    async def main():
        workers = GrammarWorkers(work)

        def start(name):
            return asyncio.create_task(workers.run(Grammar(lark=str(name), param="test")))

        tasks = [start(n) for n in (0, 0, *range(MAX_WAITING))]
        with pytest.raises(OverloadedError):
            await start("one too many")
        for task in tasks[3:]:
            task.cancel()
        await asyncio.wait(tasks[3:])
        late = start("late")
        release.set()
        assert await asyncio.gather(*tasks[:3], late) == ["0", "0", "0", "late"]

    try:
        asyncio.run(main())
    finally:
        release.set()
    assert sorted(done) == ["0", "late"]


CHAINED = """
import asyncio, threading
from llguidance import LLTokenizer
from truetoken.grammar.compiler import try_grammar
from truetoken.grammar.sandbox import open_matcher
from truetoken.grammar.workers import GrammarWorkers
from truetoken.types import Grammar, GrammarPart

threading.stack_size(2**18)
rules = "".join(f'r{n}: "a" r{n + 1}\\n' for n in range(600))
part = GrammarPart("grammar", f'start: r0\\n{rules}r600: "b"', "test", "test")
workers = GrammarWorkers(lambda g: open_matcher(LLTokenizer("byte"), try_grammar(g).source))
asyncio.run(workers.run(Grammar(lark="start: @part0", parts=(part,), param="test")))
assert threading.stack_size() == 2**18
"""


def test_a_deep_grammar_compiles_where_threads_have_small_stacks():
    subprocess.run([sys.executable, "-c", CHAINED], check=True)
