"""Where keys come from, and what they are called."""

import pytest
from support.commands import server_config

from truetoken.errors import LoadError
from truetoken.server.access import ApiKeys

ONE, TWO = "0123456789abcdef", "c2VjcmV0LXNlY3JldA=="


def keys_in(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    return server_config("--api-key-file", tmp_path / "keys").keys


def test_keys_come_from_the_flag_then_our_variable_then_vllms(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "v")
    monkeypatch.setenv("TRUETOKEN_API_KEY", "")
    assert server_config().api_keys == ("v",)
    monkeypatch.setenv("TRUETOKEN_API_KEY", "a b\n")
    assert server_config().api_keys == ("a", "b")
    assert server_config("--api-key", "f").api_keys == ("f",)


def test_an_empty_variable_opens_no_server_to_the_network(monkeypatch):
    monkeypatch.setenv("TRUETOKEN_API_KEY", "")
    assert server_config().keys == ()
    with pytest.raises(LoadError, match="TRUETOKEN_API_KEY is empty"):
        server_config("--host", "0.0.0.0")


@pytest.mark.parametrize(
    "text",
    [
        f"ann {ONE}\n{TWO}\n",
        f"\ufeff# Our keys\r\n\r\n  ann\t{ONE}  # until May\r\n{TWO}",
        f"ann: {ONE}\n'{TWO}'\n",
        f'ann = "{ONE}"\n{TWO}\n',
        f"ann, {ONE}\n{TWO}\n",
    ],
)
def test_a_file_of_keys_as_people_type_it(tmp_path, text):
    assert keys_in(tmp_path, text) == (("ann", ONE), (None, TWO))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# none yet\n", "holds no key"),
        (f"API keys\nann {ONE}\n", "line 1: .* begin any other line with #"),
        (f"ann={ONE}\n", "line 1: write a name, a space and the key"),
        (f"\nann,{ONE}\n", "line 2: write a name"),
        (f"Ann Lee {ONE}\n", "write a name"),
        (f"{ONE * 2} {TWO}\n", "has up to 31"),
        (f"key-1 {ONE}\n", "neither key-N"),
        (f"sk-1111111111 {ONE}\n", "a name comes before its key"),
        ("ann ${THE_KEY_OF_ANN_LEE}\n", "looks like a variable"),
        (f"ann {ONE}\nbob {ONE}\n", "the key of bob is given for another caller"),
    ],
)
def test_a_doubtful_file_is_refused_without_quoting_a_key(tmp_path, text, words):
    with pytest.raises(LoadError, match=words) as caught:
        keys_in(tmp_path, text)
    assert ONE not in str(caught.value)


def test_keys_of_one_name_are_one_caller(tmp_path):
    (tmp_path / "keys").write_text(f"ann {ONE}\nann {TWO}\n{ONE}x\n")
    config = server_config("--api-key", "k", "--api-key-file", tmp_path / "keys")
    assert ApiKeys(config).names == ["key-1", "ann", "key-4"]
