"""Which backend runs a checkpoint, and the one line that says why none can."""

import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.driving import open_engine, request, run
from support.random_models import build, edit_config, save_tokenizer

from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.types import Logprobs, Stopping

pytestmark = pytest.mark.slow


@pytest.fixture
def llama(tmp_path):
    return build(tmp_path)


@pytest.fixture
def bloom(tmp_path):
    return build(tmp_path, "bloom")


def backend_line(folder, caplog, **config):
    caplog.clear()
    with caplog.at_level(logging.INFO, "truetoken"), open_engine(folder, threads=1, **config):
        (line,) = (message for message in caplog.messages if message.startswith("Backend:"))
    return line


def assert_refused(folder, words, **config):
    with pytest.raises(LoadError, match=words) as caught, open_engine(folder, threads=1, **config):
        pass
    assert "\n" not in str(caught.value)
    return caught.value


def without_weights(folder):
    """A refusal that still names its cause came before any weights were needed."""
    (folder / "model.safetensors").unlink()
    return folder


def scores(folder, **config):
    asked = request(range(5, 25), stopping=Stopping(max_tokens=0), logprobs=Logprobs(prompt=0))
    with open_engine(folder, **{"threads": 1, **config}) as engine:
        return [score.logprob for score in run(engine, [asked])[0].prompt_scores[1:]]


def test_auto_takes_native_where_it_can(llama, caplog):
    assert backend_line(llama, caplog).startswith("Backend: native")
    assert "torch, because --backend torch" in backend_line(llama, caplog, backend="torch")


def test_auto_takes_torch_for_other_architectures(bloom, caplog):
    line = backend_line(bloom, caplog)
    assert "torch, because the native backend does not support model_type 'bloom'" in line
    assert "a cache per sequence" in line
    assert "Same bits is a promise of the native backend only" in line
    assert isinstance(assert_refused(bloom, "'bloom'", backend="native"), UnsupportedModelError)


def test_auto_takes_torch_for_a_setting_that_native_refuses(llama, caplog):
    edit_config(llama, hidden_act="mish")
    assert "torch, because" in (line := backend_line(llama, caplog))
    assert "hidden_act" in line


def test_the_torch_backend_says_what_it_is_doing_while_it_loads(bloom, caplog):
    backend_line(bloom, caplog)
    first_words = [message.split()[0] for message in caplog.messages]
    assert first_words[:4] == ["Importing", "Loading", "Trying", "Backend:"]


def test_the_backends_have_different_fingerprints(llama):
    with open_engine(llama, threads=1) as ours, open_engine(llama, backend="torch") as theirs:
        assert ours.card.fingerprint != theirs.card.fingerprint
        assert torch.__version__ in theirs.card.fingerprint


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"backend": "native", "device": "mps"}, "--backend native .* --device mps"),
        ({"backend": "torch", "quantization": "int8"}, "--quantization needs the native"),
        ({"device": "mps", "quantization": "int8"}, "--quantization .* --device mps"),
        ({"backend": "torch", "draft_model": "gpt2"}, "--draft-model needs the native"),
        ({"device": "gpu"}, "--device must be cpu, cuda, cuda:N or mps"),
        ({"device": "cuda:99"}, "--device cuda:99: torch .* CUDA"),
        ({"device": "mps:1"}, "--device mps:1: torch .* MPS"),
    ],
)
def test_options_that_cannot_take_effect_are_refused_by_name(llama, config, words):
    assert_refused(without_weights(llama), words, **config)


def test_quantization_is_not_dropped_on_the_way_to_torch(bloom):
    assert_refused(bloom, "--quantization .* 'bloom'", quantization="int8")


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_take_effect_where_the_model_runs(bloom, threads):
    seen = set()
    with open_engine(bloom, threads=threads) as engine, ThreadPoolExecutor(1) as elsewhere:
        model = engine.backend.network.model
        model.register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
        torch.set_num_threads(2)
        elsewhere.submit(run, engine, [request([5], stopping=Stopping(max_tokens=1))]).result()
    assert seen == {threads}


def test_without_the_extra_one_line_gives_the_install_command(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from truetoken.config import EngineConfig
from truetoken.errors import MissingExtraError
from truetoken.loading import load_engine
for folder in sys.argv[1:]:
    try:
        print(load_engine(EngineConfig(model=folder, threads=1)).backend.fingerprint)
    except MissingExtraError as error:
        print(error)
"""
    folders = [build(tmp_path / "a"), without_weights(build(tmp_path / "b", "bloom"))]
    folders.append(build(tmp_path / "c"))
    (folders[-1] / "tokenizer.json").rename(folders[-1] / "tokenizer.model")
    done = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    native, unsupported, unconverted = done.stdout.splitlines()
    assert native == "native-float32"
    assert "'bloom'" in unsupported
    assert "no tokenizer.json" in unconverted
    assert all(line.endswith('pip install ".[torch]"') for line in (unsupported, unconverted))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "unheard_of"}, "'unheard_of', which transformers .* does not know"),
        ({"model_type": "vit", "architectures": None}, "does not generate text from text"),
        ({"architectures": ["BloomForSequenceClassification"]}, "classifies whole texts"),
        ({"n_head": "many"}, "transformers cannot load .*n_head"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_before_the_weights(bloom, changes, words):
    edit_config(without_weights(bloom), **changes)
    assert_refused(bloom, words)


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    assert_refused(build(tmp_path, "electra"), "see those that follow")


def test_weights_are_never_made_up(bloom, capfd):
    edit_config(bloom, n_layer=3)
    assert_refused(bloom, r"lacks weights, which would be random: transformer\.h\.2\..* 11 more")
    edit_config(bloom, n_layer=2, vocab_size=300)
    assert_refused(bloom, "do not fit its config.json: .*word_embeddings")
    assert capfd.readouterr().err == ""


def test_damaged_weights_are_refused(bloom):
    path = bloom / "model.safetensors"
    tensors = {name: weight * torch.nan for name, weight in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    assert_refused(bloom, "not finite")
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(bloom, "model.safetensors")


def test_pickled_weights_load(llama):
    expected = scores(llama)
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    assert scores(without_weights(llama)) == pytest.approx(expected, abs=1e-3)


def test_a_pickle_runs_no_code(llama):
    class MakesAFolder:
        def __reduce__(self):
            return (llama / "ran").mkdir, ()

    torch.save({"weight": MakesAFolder()}, without_weights(llama) / "pytorch_model.bin")
    assert_refused(llama, "weights-only")
    assert not (llama / "ran").exists()


def test_a_config_cannot_pick_the_attention_kernel(llama):
    expected = scores(llama, backend="torch")
    edit_config(llama, attn_implementation="flash_attention_2", return_dict=False)
    assert scores(llama, backend="torch") == expected


def test_transformers_may_not_swap_in_kernels_from_the_hub(llama):
    with open_engine(llama, backend="torch") as engine:
        assert not engine.backend.network.model.use_kernels


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    folder, mark = build(tmp_path / "own"), tmp_path / "ran"
    expected = scores(folder)
    (folder / "own.py").write_text(f"""
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({str(mark)!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
""")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
    assert_refused(folder, "--trust-remote-code")
    assert not mark.exists()
    assert scores(folder, trust_remote_code=True) == pytest.approx(expected, abs=1e-3)
    assert mark.exists()


@pytest.mark.parametrize(
    ("rope", "default", "most"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 256, 256),
        ({"rope_type": "longrope", "short_factor": [1.0] * 5, "long_factor": [4.0] * 5}, 128, 128),
        ({"rope_type": "yarn"}, 256, 512),
    ],
)
def test_rotary_scaling_sets_the_context(tmp_path, caplog, rope, default, most):
    if rope["rope_type"] != "dynamic":
        rope = {**rope, "factor": 4.0, "original_max_position_embeddings": 128}
    folder = build(tmp_path, rope_parameters={**rope, "rope_theta": 1e4})
    with open_engine(folder, backend="torch", threads=1) as engine:
        assert (engine.card.context_len, engine.backend.shape.max_context) == (default, most)
    assert (f"capped at {most} tokens" in caplog.text) == (rope["rope_type"] != "yarn")


def test_transformers_converts_an_older_tokenizer(tmp_path):
    """BART has GPT-2's pair of files, and frames a text with tokens that GPT-2 does not."""
    folder = build(tmp_path, "bart", decoder_layers=1, decoder_attention_heads=4)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"unk_token": "<pad>"}))
    files = set(folder.iterdir())
    with open_engine(folder, threads=1) as engine:
        ids = engine.tokenizer.encode("Hi there")
        assert ids == transformers.AutoTokenizer.from_pretrained(folder)("Hi there").input_ids
        assert engine.tokenizer.decode(ids) == "<s>Hi there</s>"
    assert set(folder.iterdir()) == files


def test_a_missing_tokenizer_is_not_made_up(tmp_path):
    folder = build(tmp_path, "qwen2")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    assert_refused(folder, "has no tokenizer.json")


def test_a_model_that_also_sees_images_is_served_as_text(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 277, "num_hidden_layers": 1, **sizes},
        vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 1, **sizes},
        image_token_id=276,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    table = model(input_ids=torch.arange(5, 25)[None]).logits[0].log_softmax(-1)
    assert scores(tmp_path) == pytest.approx(table[range(19), range(6, 25)].tolist(), abs=1e-3)
