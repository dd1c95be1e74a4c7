"""Servers with a cache folder, which are stopped, killed and run side by side."""

import contextlib
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.scripted_disk import damage
from support.serving import COMPLETIONS, start_server, wait_until
from support.tiny_model import tiny_model

pytestmark = pytest.mark.slow

PROMPT = random.Random(0).choices(range(1, 257), k=3000)
ASKED = {"max_tokens": 4, "temperature": 0, "logprobs": 2, "ignore_eos": True}


def serving(folder, *flags, **options):
    return start_server(tiny_model(), "--kv-cache-dir", str(folder), *flags, **options)


def ask(server, prompt, key=None, **more):
    """The choice, and how many tokens were cached."""
    headers = {"x-api-key": key} if key else {}
    response = server.http.post(
        COMPLETIONS, json=ASKED | more | {"prompt": prompt}, headers=headers
    )
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_restart_reads_the_prompt_and_says_so(tmp_path):
    with serving(tmp_path) as server:
        choice, cached = ask(server, PROMPT)
        assert cached == 0
        wait_until(lambda: server.metrics()["truetoken:disk_cache_written_bytes_total"])
    with serving(tmp_path) as server:
        assert [ask(server, PROMPT) for _ in range(2)] == [(choice, 3000)] * 2
        server.wait_for_log(r"cached_tokens=3000 disk_tokens=3000 (?s:.*)cached_tokens=3000 gen")
        metrics = server.metrics()
        assert metrics["truetoken:disk_cache_hits_total"] == 3000
        assert metrics["truetoken:disk_cache_read_bytes_total"] > 3000 * 3 * 32 * 4


def test_a_key_keeps_its_own_prompts_wherever_it_stands_in_the_list(tmp_path):
    with serving(tmp_path, "--api-key", "ann-secret") as server:
        ask(server, PROMPT, "ann-secret")
    with serving(tmp_path, "--api-key", "bob-secret", "--api-key", "ann-secret") as server:
        assert [ask(server, PROMPT, key)[1] for key in ("bob-secret", "ann-secret")] == [0, 3000]


def test_no_salt_reaches_a_named_key_s_prompts_from_a_server_without_keys(tmp_path):
    (keys := tmp_path / "keys").write_text("ann 0123456789abcdef")
    with serving(tmp_path, "--api-key-file", str(keys)) as server:
        ask(server, PROMPT, "0123456789abcdef")
    with serving(tmp_path) as server:
        assert ask(server, PROMPT, cache_salt='["ann", null]')[1] == 0


def test_a_disk_that_takes_no_page_costs_only_the_cache(tmp_path):
    script = """
import errno, pathlib, runpy
def fail(*_):
    raise OSError(errno.ENOSPC, "No space left on device")
pathlib.Path.replace = fail
runpy.run_module("truetoken", run_name="__main__")
"""
    with serving(tmp_path, command=(sys.executable, "-c", script)) as server:
        (first, _), (second, cached) = (ask(server, PROMPT) for _ in range(2))
        assert (first, cached) == (second, 3000)
        server.wait_for_log("cannot write to .*: No space left on device")
        assert server.log().count("cannot write") == 1 and "Traceback" not in server.log()


def test_kills_damage_and_a_second_server_give_no_wrong_bit(tmp_path):
    rng = random.Random(0)
    prompts = [
        PROMPT[: rng.randrange(1, 1500)] + PROMPT[-rng.randrange(1, 400) :] for _ in range(12)
    ]
    with start_server(tiny_model()) as plain:
        expected = [ask(plain, prompt)[0] for prompt in prompts]
    flags = "--kv-cache-memory", "2MiB", "--max-model-len", "2048", "--kv-cache-disk", "1500KiB"

    def use(server, seed, count):
        for index in random.Random(seed).choices(range(len(prompts)), k=count):
            assert ask(server, prompts[index])[0] == expected[index]

    with serving(tmp_path, *flags) as steady, ThreadPoolExecutor(4) as pool:
        for turn in range(3):
            with serving(tmp_path, *flags) as victim:
                cut_off = [pool.submit(use, victim, 10 * turn + 5 + n, 10**4) for n in range(2)]
                served = [pool.submit(use, steady, 10 * turn + n, 15) for n in range(2)]
                for _ in range(rng.randrange(5, 20)):
                    time.sleep(0.02)
                    with contextlib.suppress(OSError, IndexError):  # it has just been evicted
                        files = [*tmp_path.glob("*/*")]
                        damage(rng.choice(files), rng, files)
                victim.process.kill()
                assert all(isinstance(one.exception(), httpx.TransportError) for one in cut_off)
                assert [one.result() for one in served] == [None, None]
        assert steady.metrics()["truetoken:disk_cache_hits_total"] > 0
        assert "Traceback" not in steady.log()
