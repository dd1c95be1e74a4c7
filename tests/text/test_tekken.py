"""A folder with only tekken.json gives tiktoken's ids, which Mistral's own library returns."""

import base64
import json

import pytest
from support import published

from truetoken import LoadError
from truetoken.text.tokenizer import Tokenizer

TEXTS = [
    "Hello world, the user's singing; I'LL say it's 1234567 times.",
    "🦊🌊 山川 naïve cafe\u0301, Ελλάδα नमस्ते",
    "def f():\n        return camelCase/2\r\n\n\n\ta\n\n1  aaaaaaaaaaaaa ====-----====",
]


@pytest.mark.slow
def test_mistrals_own_file(tmp_path):
    import tiktoken

    package = published.unpacked("mistral-common", "1.13.1")
    text = (package / "mistral_common/data/tekken_240718.json").read_text()
    (tmp_path / "tekken.json").write_text(text)
    spec, ours = json.loads(text), Tokenizer.from_folder(tmp_path, {})
    first, size = (spec["config"][f"default_{k}"] for k in ("num_special_tokens", "vocab_size"))
    ranks = {base64.b64decode(t["token_bytes"]): t["rank"] for t in spec["vocab"][: size - first]}
    theirs = tiktoken.Encoding(
        "tekken", pat_str=spec["config"]["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    for text in (
        *TEXTS,
        (package / "mistral_common/tokens/tokenizers/tekken.py").read_text()[:3000],
    ):
        assert ours.encode(text) == [1, *(rank + first for rank in theirs.encode(text))]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.encode("[INST][/INST]</s>") == [1, 3, 4, 2]
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (size, 1, 2)


def test_listed_special_tokens_and_the_identity(tmp_path):
    def read(special):
        spec = {
            "config": {"pattern": ".+", "default_vocab_size": 8, "default_num_special_tokens": 6},
            "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(special)],
            "vocab": [{"token_bytes": base64.b64encode(b).decode()} for b in (b"a", b"b", b"ab")],
        }
        (tmp_path / "tekken.json").write_text(json.dumps(spec))
        return Tokenizer.from_folder(tmp_path, {})

    usual = ["<unk>", "<s>", "</s>", "<pad>"]
    tokenizer = read([*usual, "[THINK]"])
    assert tokenizer.encode("ab[THINK]<SPECIAL_5>") == [1, 6, 7, 4, 5]
    assert tokenizer.identity != read(usual).identity


def test_a_damaged_file(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(LoadError, match=r"Cannot read .*tekken\.json"):
        Tokenizer.from_folder(tmp_path, {})
