"""`truetoken serve --on-demand`, `pull` and `rm`, as processes beside a stand-in for the Hub."""

import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import ollama
import pytest
from support.commands import parsed
from support.gguf_files import llama_parts, write, write_llama
from support.mock_hub import running_hub
from support.ollama_store import add_to_store
from support.serving import CHAT, COMMAND, COMPLETIONS, start_server, wait_until
from support.tiny_encoders import tiny_encoder
from support.tiny_model import PACED, tiny_model

from truetoken.errors import LoadError, UsageError

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"prompt": "Once upon a time", "max_tokens": 12, "seed": 1, "logprobs": 1}


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "home") as server:
        server.files = {path.name: path.read_bytes() for path in tiny_model("hub").iterdir()}
        yield server


@pytest.fixture
def folder(tmp_path):
    for name in "abc":
        shutil.copytree(tiny_model(name), tmp_path / "models" / name)
    return tmp_path / "models"


@contextmanager
def on_demand(hub, folder, *flags, **options):
    env = hub.environment() | {"OLLAMA_MODELS": str(folder.parent / "ollama")}
    with start_server("--on-demand", "--models-dir", folder, *flags, env=env, **options) as server:
        yield server
        assert "Traceback" not in server.log(), server.log()


def command(hub, *arguments, status=0):
    done = subprocess.run(
        [*COMMAND, *arguments], env=hub.environment(), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def listed(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def loaded(server):
    return {model["name"] for model in server.http.get("/api/ps").json()["models"]}


def test_every_local_model_is_listed_and_only_those_can_be_named(hub, folder, tmp_path):
    gguf, store = write_llama(folder / "file.Q8_0.gguf"), tmp_path / "ollama"
    add_to_store(store, "small", model=gguf.read_bytes())
    add_to_store(store, "odd", model=write(tmp_path / "o", "mllama", *llama_parts()).read_bytes())
    shutil.copytree(tiny_encoder(), folder / "embedder")
    (folder / "cut.gguf").write_bytes(gguf.read_bytes()[:-100])
    with on_demand(hub, folder) as server:
        assert sorted(listed(server)) == ["a", "b", "c", "embedder", "file.Q8_0", "small:latest"]
        assert server.reply("/api/show", model="small")["details"]["format"] == "gguf"
        assert loaded(server) == set()
        for name in (str(gguf), str(folder / "a"), "../models/a", "file.Q8_0.gguf", "org/model"):
            assert server.post(COMPLETIONS, model=name, **SEEDED).status_code == 404
        assert "did you mean embedder?" in server.post(COMPLETIONS, model="embeder", **SEEDED).text
        assert "--allow-downloads" in server.post("/api/pull", model="org/model").json()["error"]
        for name, reason in {"odd": "huggingface.co", "cut": "truncated"}.items():
            refused = server.post(COMPLETIONS, model=name, **SEEDED)
            assert (refused.status_code, reason in refused.text) == (400, True)
            assert str(tmp_path) not in refused.text
        assert hub.num_requests == 0
        # With no name, the first model that can do the job does it.
        assert server.reply("/v1/embeddings", input="a")["model"] == "embedder"
        assert server.reply(CHAT, messages=HELLO, max_tokens=1)["model"] == "a"
        shutil.copytree(tiny_model("d"), folder / "new")
        assert server.reply(COMPLETIONS, model="new", **SEEDED)["model"] == "new"
        assert loaded(server) == {"a", "embedder", "new"}
        assert str(tmp_path) not in server.http.get("/v1/models").text
        server.reply("/api/generate", model="a", keep_alive=0)
        server.reply("/api/embed", model="embedder", input="a", keep_alive="10ms")
        wait_until(lambda: loaded(server) == {"new"})


def test_clients_that_choose_at_random_get_each_models_own_bits(hub, folder):
    def essentials(reply):
        return reply["choices"], reply["system_fingerprint"]

    with start_server(*(folder / name for name in "abc"), "--served-model-name", *"abc") as fixed:
        expected = {n: essentials(fixed.reply(COMPLETIONS, model=n, **SEEDED)) for n in "abc"}

    def client(seed):
        rng = random.Random(seed)
        for name in rng.choices("abc", k=6):
            if rng.random() < 0.3:
                body = SEEDED | {"model": name, "stream": True, "max_tokens": 5000}
                with server.http.stream("POST", COMPLETIONS, json=body):
                    continue
            assert essentials(server.reply(COMPLETIONS, model=name, **SEEDED)) == expected[name]
            assert len(loaded(server)) <= 2

    with (
        on_demand(hub, folder, "--max-loaded-models", "2") as server,
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(client, range(8)))
        assert server.log().count("Unloaded") > 3
        assert server.metrics()["vllm:generation_tokens_total"] > 0


def test_streams_are_kept_alive_while_they_wait_and_a_model_returns_with_its_prompts(hub, folder):
    flags = "--max-loaded-models", "1", "--kv-cache-dir", folder.parent / "pages"
    long = {"model": "a", "prompt": "x" * 100, "max_tokens": 5000, "ignore_eos": True}
    chat = {"model": "b", "messages": HELLO, "max_tokens": 2, "stream": True}
    waiting = {
        CHAT: (chat, ": waiting", "data: [DONE]"),
        "/v1/messages": (chat, "event: ping", "event: message_stop"),
        "/v1/responses": (
            {"model": "b", "input": "Hi", "max_output_tokens": 16, "stream": True},
            ": waiting",
            "event: response.created",
        ),
        "/api/chat": (chat | {"options": {"num_predict": 2}}, '"content":""', '"done":true'),
        "/api/generate": (
            {"model": "b", "prompt": "a", "options": {"top_p": 7}},
            '"response":""',
            '{"error":"options.top_p',
        ),
        COMPLETIONS: (long | {"model": "b", "stream": True, "top_p": 7}, ": waiting", '"error"'),
    }
    alive = set()

    def wait(route):
        body, sign_of_life, later = waiting[route]
        with server.http.stream("POST", route, json=body) as response:
            lines = response.iter_lines()
            assert sign_of_life in next(lines)
            alive.add(route)
            assert later in "".join(lines)

    with on_demand(hub, folder, *flags, command=PACED) as server, ThreadPoolExecutor(6) as pool:
        with server.http.stream("POST", COMPLETIONS, json=long | {"stream": True}) as running:
            lines = running.iter_lines()
            next(line for line in lines if line.startswith("data"))
            waits = [pool.submit(wait, route) for route in waiting]
            wait_until(lambda: alive == waiting.keys() or any(one.done() for one in waits))
            assert loaded(server) == {"a"}
        for one in waits:
            one.result()
        assert loaded(server) == {"b"}
        again = server.reply(COMPLETIONS, **long | {"max_tokens": 1})
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96


def test_the_configuration_file_gives_each_model_its_own_settings(hub, folder, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"""
max-model-len: 512
models:
  terse:
    model: a
    served-model-name: [gpt-4o]
    dtype: int8
    max-model-len: 128
    chat-template: "{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
    override-generation-config: {{num_predict: 2, ignore_eos: true, system: Shh}}
  far: {tiny_model("far")}
""")
    with on_demand(hub, folder, "--config", config) as server:
        assert listed(server)[:4] == ["terse", "gpt-4o", "far", "a"]
        shown = server.reply("/api/show", model="terse")
        assert (shown["system"], shown["model_info"]["llama.context_length"]) == ("Shh", 128)
        terse = server.reply(CHAT, model="gpt-4o", messages=HELLO)
        assert (terse["model"], terse["usage"]["total_tokens"]) == ("terse", len("ShhHello") + 2)
        assert "int8" in terse["system_fingerprint"]
        plain = server.reply("/tokenize", model="a", messages=HELLO)
        assert (plain["max_model_len"], plain["count"]) == (512, len("user: Helloassistant:") + 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--models-dir x", "--models-dir needs --on-demand"),
        ("--on-demand --replicas 2", "--replicas"),
        ("--on-demand --kv-cache-memory 1G", "--memory-budget"),
        ("--on-demand --chat-template {{1}}", "--chat-template is for the first model"),
        ("--on-demand --keep-alive soon", "not a time"),
        ("--keep-alive 5m", "--keep-alive needs --on-demand"),
        ("--on-demand --memory-budget 8", "give a size such as 8GiB"),
        ('--override-generation-config {"num_ctx":9}', "set max-model-len"),
        ('--models {"a":{"threads":1}}', "a: it has 'threads', which is no setting that one model"),
        ('--models {"a":{"dtype":"int4"}}', "a: --dtype: 'int4' is not one of"),
        ('a --models {"a":null}', "two models have the name 'a'"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, message):
    from truetoken.cli.serve import serve

    with pytest.raises((LoadError, UsageError), match=message):
        serve(**parsed("serve", *flags.split()))


def test_pull_and_rm(hub, folder):
    assert "org/model is ready" in command(hub, "pull", "org/model")
    prepared = hub.home / "assets" / "truetoken" / "prepared"
    assert len([*prepared.glob("*/float32-*")]) == 1
    hub.num_requests = 0
    with on_demand(hub, folder) as server:
        assert (
            server.reply(COMPLETIONS, model="hf.co/org/model:latest", **SEEDED)["model"]
            == "org/model"
        )
        with open(f"/proc/{server.process.pid}/maps") as maps:  # noqa: PTH123
            assert str(prepared) in maps.read()
    assert hub.num_requests == 0
    assert "did you mean org/model?" in command(hub, "rm", "org/modle", status=1)
    assert "Removed org/model" in command(hub, "rm", "org/model")
    assert not [*prepared.iterdir(), *(hub.home / "hub").glob("models--*")]
    command(hub, "pull", str(folder / "a"))
    assert "they stay" in command(hub, "rm", str(folder / "a"))
    assert (folder / "a" / "model.safetensors").exists()
    assert not [*prepared.iterdir()]


def test_rm_takes_one_gguf_file_and_leaves_the_others(hub, tmp_path):
    files = {
        f"m-{tag}.gguf": write_llama(tmp_path / tag, {"general.name": tag})
        for tag in ("F32", "Q8_0")
    }
    hub.files = {name: path.read_bytes() for name, path in files.items()}
    for tag in ("F32", "q8_0"):
        command(hub, "pull", f"org/model:{tag}")
    assert "name one of org/model:F32, org/model:Q8_0" in command(hub, "rm", "org/model", status=1)
    command(hub, "rm", "org/model:f32")
    assert [line.split()[0] for line in command(hub, "models").splitlines()] == [
        "MODEL",
        "org/model:Q8_0",
    ]
    assert len([*hub.home.glob("assets/truetoken/prepared/*")]) == 1
    assert len([*hub.home.glob("hub/models--org--model/blobs/*")]) == 1


def test_clients_download_only_from_the_hub_and_only_if_they_may(hub, folder):
    with (
        on_demand(hub, folder, "--allow-downloads") as server,
        closing(ollama.Client(server.url, trust_env=False)) as client,
    ):
        for name, reason in {
            "llama3.2": "huggingface.co",
            "org/absent": "neither",
            "../a": "Hub",
        }.items():
            with pytest.raises(ollama.ResponseError, match=reason):
                list(client.pull(name, stream=True))
        assert list(client.pull("hf.co/org/model", stream=True))[-1].status == "success"
        assert "org/model" in listed(server)
        command(hub, "rm", "org/model")
        assert server.reply(COMPLETIONS, model="org/model", **SEEDED)["model"] == "org/model"
