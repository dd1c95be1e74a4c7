import pytest

from truetoken import LoadError
from truetoken.checkpoints.hub_names import parse_hub_name

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", ("gpt2", None, None)),
        ("o/r:Q4_K_M", ("o/r", None, "Q4_K_M")),
        ("hf.co/o/r:Q4_K_M", ("o/r", None, "Q4_K_M")),
        ("hf.co/o/r:latest", ("o/r", None, None)),
        ("hf://o/r", ("o/r", None, None)),
        (f"{SITE}/o/r/", ("o/r", None, None)),
        (f"{SITE}/o/r?library=transformers#usage", ("o/r", None, None)),
        (f"{SITE}/o/r?show_file_info=m-Q8_0.gguf", ("o/r", None, "m-Q8_0.gguf")),
        (f"{SITE}/o/r/tree/main", ("o/r", None, None)),
        (f"{SITE}/o/r/tree/step%201/Q8_0", ("o/r", "step 1", "Q8_0")),
        (f"{SITE}/o/r/tree/refs%2Fpr%2F3", ("o/r", "refs/pr/3", None)),
        (f"{SITE}/o/r/blob/main/config.json", ("o/r", None, None)),
        (f"{SITE}/o/r/resolve/v2/BF16/m.gguf?download=true", ("o/r", "v2", "BF16/m.gguf")),
        (f"{SITE}/datasets/o/r", None),
        ("https://example.org/o/r", None),
        ("./no/such/folder", None),
    ],
)
def test_a_name_or_an_address(name, expected):
    assert parse_hub_name(name, None) == expected


def test_two_revisions_must_agree():
    assert parse_hub_name(f"{SITE}/o/r/tree/main", "v2").revision == "v2"
    with pytest.raises(LoadError, match="another revision than --revision"):
        parse_hub_name(f"{SITE}/o/r/tree/v1", "v2")
