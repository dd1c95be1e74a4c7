"""The command line: no value changes, no flag becomes a value, and a flag has one meaning."""

import subprocess
from collections import defaultdict

import pytest
from support.commands import parsed
from support.serving import COMMAND

from truetoken.cli.bench import _keys
from truetoken.cli.commands import COMMANDS, command_named
from truetoken.cli.parser import CommandParser
from truetoken.errors import LoadError, UsageError


def test_a_flag_after_a_list_is_no_item_of_it():
    given = parsed("serve", "M", "--api_key", "secret", "other", "-tp", "2", "--api-key=-x_y")
    assert given["server"].api_keys == ("secret", "other", "-x_y")
    assert given["chosen"].vllm.tensor_parallel_size == 2
    for unknown in ("-O3", "-dcp", "--api-kye"):
        with pytest.raises(UsageError, match=f"no flag {unknown}") as caught:
            parsed("serve", "M", "--api-key", "secret", unknown, "secret")
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key secret gpt2",
        "A --api-key secret owner/model",
        "A --api-key secret tests",
        "--served-model-name chat gpt2",
        "--allowed-hosts example.com model.gguf",
    ],
)
def test_a_model_after_a_list_is_no_item_of_it(arguments):
    with pytest.raises(UsageError, match="may be a model"):
        parsed("serve", *arguments.split())


def test_a_clients_key_takes_one_value():
    flags = parsed("audit", "--api-key", "K", "http://127.0.0.1:1", "--reference", "M")["flags"]
    assert (flags.api_key, flags.url) == ("K", "http://127.0.0.1:1")


@pytest.mark.parametrize(
    "text", ["- Use snake_case", "-1,0,1", "-", "", "a_b=c_d", "--a_b c", "@file", "%s", " x "]
)
def test_a_value_arrives_as_it_was_typed(text):
    assert parsed("chat", "--system", text)["flags"].system == text


@pytest.mark.parametrize("text", ["--", "--max_tokens", "-h", "-x_y"])
def test_a_value_that_looks_like_a_flag_follows_an_equals_sign(text):
    assert parsed("chat", f"--system={text}")["flags"].system == text
    with pytest.raises(UsageError, match="--system=VALUE"):
        parsed("chat", "--system", text)


def test_a_config_files_values_arrive_as_they_were_typed(tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("api-key: [0123, no, 1_000]\nrevision: 1.10\nno-enforce-eager: Yes\n")
    given = parsed("serve", "--config", path)
    assert given["server"].api_keys == ("0123", "no", "1_000")
    assert (given["engine"].revision, given["engine"].enforce_eager) == ("1.10", False)
    for text, words in [
        ("api-key: a\napi_key: b", "twice"),
        ("api-key:", "api-key has no value"),
        ("api_key: []", "api_key has no value"),
        ("port: [1, 2]", "one value"),
        ("trust-remote-code: maybe", "neither true nor false"),
        ("api-key: secret: x", "not YAML, at line 1$"),
    ]:
        path.write_text(text)
        with pytest.raises(LoadError, match=words):
            parsed("serve", "--config", path)


@pytest.mark.parametrize("name", ["serve", "chat", "score x", "classify x", "run-batch -i x -o y"])
def test_the_engines_flags_are_the_same_on_each_command(name):
    flags = ("-m", "M", "--dtype", "half", "--max-model-len", "auto", "--kv-cache-memory-bytes=1G")
    given = parsed(*name.split(), *flags)
    engine = given["engine"]
    assert (engine.dtype, engine.max_model_len, engine.kv_cache_memory) == ("float32", None, 2**30)
    if name == "chat":  # whose second argument is the prompt
        asked = parsed(name, "other", *flags)["flags"]
        assert (asked.model, asked.prompt) == ("M", "other")
        return
    assert given["chosen"].model == ("M",) if "chosen" in given else engine.model == "M"
    with pytest.raises(UsageError, match="not both"):
        parsed(*name.split(), "--threads", "1", "other", *flags)


def test_a_flag_that_commands_share_is_declared_once():
    declarations = defaultdict(set)
    for name in COMMANDS:
        settings = CommandParser(name, command_named(name)).settings
        flags = [flag for setting in settings for flag in setting.names]
        assert len(set(flags)) == len(flags)
        for setting in settings:
            declarations[setting.name].add(setting.field)
    # Each of these is one or several, a client's or a server's, or the command's own file.
    apart = {"--model", "--api-key", "--json", "--output", "--column", "--prompt", "FILE"}
    apart.add("--temperature")  # sampling's may be 0, and scoring's may not
    assert {name for name, fields in declarations.items() if len(fields) > 1} == apart


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve --port 70000", "--port: it must be at most 65535"),
        ("serve --threads two", "--threads: 'two' is not a whole number"),
        ("serve --dtype fp8", "--dtype: 'fp8' is not one of float32, "),
        ("serve --max-model 5", "did you mean --max-model-len"),
        ("serve --chat-template-date 31/12/2026", "--chat-template-date"),
        (
            "serve --swap-space 4 --kv-cache-dtype auto",
            "no flag --swap-space, nor --kv-cache-dtype",
        ),
        ("serve m --api-key k max-model-len 1024", "write --max-model-len"),
        ("serve m --api-key k \u2013max-model-len 1024", "typographic dash"),
        ("serve m --api-key ${KEY}", "looks like a variable"),
        ("chat --temperature nan", "at least 0"),
        ("score", "FILE is required"),
        ("score a b c", "one argument too many: c"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises(UsageError, match=words):
        parsed(*arguments.split())


@pytest.mark.slow
def test_a_mistake_is_one_line_with_status_2():
    done = subprocess.run([*COMMAND, "serv"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "did you mean serve?" in done.stderr


def test_help_is_grouped_by_task():
    text = CommandParser("serve", command_named("serve")).format_help()
    section = text.partition("Who may call:")[2].partition("\n\n")[0]
    assert "--api-key-file FILE" in section
    assert "--dtype" not in section


def test_bench_sends_a_key_only_where_it_was_named_for(monkeypatch):
    monkeypatch.setenv("TRUETOKEN_API_KEY", "ours")
    assert parsed("bench", "http://127.0.0.1:1")["flags"].api_key == ()
    two = {"a": "http://127.0.0.1:1", "b": "http://127.0.0.1:2", "local": "gpt2"}
    assert _keys(("a=K==",), two) == {"a": "K=="}
    assert _keys(("K==",), {"a": two["a"], "local": "gpt2"}) == {"a": "K=="}
    for given in (("K",), ("c=K",), ("local=K",), ("a=",)):
        with pytest.raises(UsageError, match="which server"):
            _keys(given, two)
