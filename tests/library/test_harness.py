"""The in-process model class gives what the harness's own transformers model gives."""

from types import SimpleNamespace

import pytest
from lm_eval.api.registry import get_model
from support.gpus import using_gpu

from truetoken.harness import TruetokenLM

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tiny_folder):
    """The harness's own model predicts one token past its length, and ours does not."""
    ours = get_model("truetoken").create_from_arg_string(
        f"pretrained={tiny_folder},threads=1,max_length=41", {"batch_size": 8, "device": "cuda:0"}
    )
    assert isinstance(ours, TruetokenLM)
    theirs = get_model("hf")(str(tiny_folder), device="cpu", dtype="float32", max_length=40)
    with ours.llm:
        yield ours, theirs


def both(models, method, *arguments):
    requests = [SimpleNamespace(args=args) for args in arguments]
    return [getattr(model, method)(requests) for model in models]


def test_continuations(models):
    pairs = [("Q: a\nA:", " b"), ("", "cd"), ("Q: a\nA:", " é"), ("is ", "x"), ("long " * 20, "y")]
    ours, theirs = both(models, "loglikelihood", *pairs, pairs[0])
    assert ours == [(pytest.approx(logprob, abs=1e-3), greedy) for logprob, greedy in theirs]


def test_documents(models):
    ours, theirs = both(models, "loglikelihood_rolling", ("short",), ("It rolls on. " * 9,))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_generation(models):
    settings = {"until": ["\n"], "max_gen_toks": 6}
    ours, theirs = both(models, "generate_until", ("a", settings), ("b", settings | {"until": "e"}))
    assert ours == theirs
    assert any(ours)


def test_chat_templates(models):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    for arguments in [(chat[:1], True), (chat, False)]:
        ours, theirs = (model.apply_chat_template(*arguments) for model in models)
        assert ours == theirs
    assert models[0].chat_template(True) == models[1].chat_template(True)


@pytest.mark.parametrize(
    ("own", "given", "device"),
    [
        ("", "cuda:0", "cpu"),
        ("", "cuda", "cuda"),
        (",device=cuda:0", "cuda:0", "cuda"),
        (",device=cpu", "cpu", "cpu"),
    ],
)
def test_a_device_in_model_args_is_meant_as_written(own, given, device, tiny_folder, caplog):
    arguments = f"pretrained={tiny_folder},threads=1,backend=native,kv_cache_memory=32000000{own}"
    with using_gpu(), caplog.at_level("INFO"):
        get_model("truetoken").create_from_arg_string(arguments, {"device": given}).llm.close()
    assert ("reserved on the GPU" in caplog.text) == (device == "cuda")
    assert ("truetoken runs on the CPU" in caplog.text) == (not own and device == "cpu")
