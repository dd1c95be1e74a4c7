"""Downloads, with the real client against a small local stand-in for the Hub."""

import json
import shutil
from pathlib import Path

import pytest
from support.adapter_files import write_adapter
from support.gguf_files import write_llama
from support.mock_hub import COMMIT, OTHER, SMALL, WEIGHTS, running_hub

pytestmark = pytest.mark.slow

MODEL = "model.safetensors"
SHOW_FILE = "print(next(iter(checkpoint.stored_tensors)).path.name)"
SHARDS = {
    "model.safetensors.index.json": b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": WEIGHTS,
    "2.safetensors": WEIGHTS + bytes(4),
}


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path) as server:
        yield server


def test_weights_come_on_first_use_and_a_restart_needs_no_network(hub):
    assert hub.open("print(checkpoint.generation_config)") == "{'top_k': 3}"
    assert sorted(hub.downloads) == sorted(SMALL)
    assert hub.open("print(*checkpoint.tensors)") == "a"
    assert hub.downloads == ["model.safetensors"]

    report = "print(*checkpoint.tensors, any(name.startswith('httpx') for name in sys.modules))"
    assert (hub.open(report), hub.num_requests) == ("a False", 0)
    assert (hub.open(report, revision=COMMIT), hub.num_requests) == ("a False", 0)
    # Other tools fill the cache without a list of the commit's files.
    shutil.rmtree(hub.home / "hub/models--org--model/trees", ignore_errors=True)
    assert (hub.open(report), hub.num_requests) == ("a False", 0)


@pytest.mark.parametrize(("name", "squash"), [("BertModel", False), ("Qwen3ForCausalLM", True)])
def test_an_embedder_that_transformers_downloaded_gets_its_pooling_files(hub, name, squash):
    pooling = {"modules.json": b"[]", "1_Pooling/config.json": b"{}"}
    hub.files |= pooling | {"config.json": json.dumps({"architectures": [name]}).encode()}
    hub.fill_as_another_tool("config.json", "tokenizer.json", "tokenizer_config.json", MODEL)
    assert "the cache may lack the modules.json" in hub.open(HF_HUB_OFFLINE="1")
    if squash:
        hub.push({}, squash=True)
    assert hub.open("print((checkpoint.folder / 'modules.json').exists())") == "True"
    assert hub.open("print('opened')", HF_HUB_OFFLINE="1") == "opened"


def test_a_generator_that_transformers_downloaded_starts_offline_and_is_listed_once(hub):
    hub.fill_as_another_tool(*SMALL, MODEL)
    assert hub.open("print(*checkpoint.tensors)", HF_HUB_OFFLINE="1") == "a"
    assert (hub.open(), hub.downloads) == ("", [])
    assert (hub.open(), hub.num_requests) == ("", 0)


def test_weights_come_from_a_squashed_repository(hub):
    hub.open()
    hub.push({}, squash=True)
    assert hub.open("print(*checkpoint.tensors)") == "a"


def test_a_downloaded_model_keeps_its_commit(hub):
    hub.open("checkpoint.tensors")
    hub.push({"generation_config.json": b'{"top_k": 4}'})
    assert (hub.open("print(checkpoint.generation_config)"), hub.num_requests) == (
        "{'top_k': 3}",
        0,
    )


def test_a_cached_file_does_not_stand_in_for_the_one_that_was_asked_for(hub, tmp_path):
    whole = write_llama(tmp_path / "m.gguf").read_bytes()
    hub.files = {"m-UD-Q4_K_M.gguf": whole, "m-Q4_K_M.gguf": whole}
    hub.fill_as_another_tool("m-UD-Q4_K_M.gguf")
    assert "HF_HUB_OFFLINE is set" in hub.open(SHOW_FILE, "org/model:Q4_K_M", HF_HUB_OFFLINE="1")
    assert "has several GGUF files" in hub.open(SHOW_FILE)
    assert hub.open(SHOW_FILE, "org/model:Q4_K_M") == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("squash", [False, True])
def test_a_file_that_was_added_later_is_found_and_the_earlier_one_stays(hub, tmp_path, squash):
    whole = write_llama(tmp_path / "m.gguf").read_bytes()
    hub.files = {"m-UD-Q4_K_M.gguf": whole}
    assert hub.open(SHOW_FILE, "org/model:Q4_K_M") == "m-UD-Q4_K_M.gguf"
    hub.push({"m-Q4_K_M.gguf": whole}, squash=squash)
    assert hub.open(SHOW_FILE, "org/model:Q4_K_M") == "m-Q4_K_M.gguf"
    for tag in ("Q4_K_M", "UD-Q4_K_M"):
        assert (hub.open(SHOW_FILE, f"org/model:{tag}"), hub.num_requests) == (f"m-{tag}.gguf", 0)


def test_a_pasted_address_names_its_file(hub, tmp_path):
    hub.files = dict.fromkeys(("a.gguf", "b.gguf"), write_llama(tmp_path / "m.gguf").read_bytes())
    assert hub.open(SHOW_FILE, "https://huggingface.co/org/model/blob/main/b.gguf") == "b.gguf"


def test_an_interrupted_download_is_noticed_and_finished(hub):
    hub.files = SMALL | SHARDS
    hub.broken = {"generation_config.json"}
    assert hub.open().startswith("LoadError cannot download org/model")
    assert "not fully downloaded" in hub.open(HF_HUB_OFFLINE="1")
    hub.broken = {"2.safetensors"}
    assert hub.open("checkpoint.tensors").startswith("LoadError cannot download org/model")
    assert "generation_config.json" in hub.downloads
    hub.broken = set()
    assert hub.open("print(checkpoint.weight_bytes)") == str(2 * len(WEIGHTS) + 4)
    assert hub.downloads == ["2.safetensors"]


def test_pickles_and_code_are_fetched_only_when_asked_for(hub):
    hub.files = {"config.json": SMALL["config.json"], **OTHER}
    assert hub.open("checkpoint.tensors").startswith("UnsupportedModelError")
    assert sorted(hub.downloads) == ["config.json", "vocab.json"]
    fetch = "checkpoint.fetch_for_transformers(trust_remote_code={}); checkpoint.fetch_weights()"
    assert (hub.open(fetch.format(False)), hub.downloads) == ("", ["pytorch_model.bin"])
    assert (hub.open(fetch.format(True)), hub.downloads) == ("", ["modeling.py"])


def test_a_model_that_cannot_be_had(hub):
    assert "org/absent is neither a folder nor a model" in hub.open(model="org/absent")
    assert "has no revision 'absent'" in hub.open(revision="absent")
    hub.gated = True
    assert "org/model is gated" in hub.open()


def test_an_adapter_is_fetched_with_its_own_files_and_runs_on_the_base_that_it_names(hub, tmp_path):
    folder = Path(write_adapter(tmp_path / "adapter"))
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    show = "print(len(checkpoint.adapter.modules), checkpoint.folder.name)"
    assert hub.open(show) == "4 tiny"
    assert set(hub.downloads) == {*SMALL, "adapter_config.json", "adapter_model.safetensors"}
    assert (hub.open(show), hub.num_requests) == ("4 tiny", 0)


def test_a_tag_downloads_one_gguf_model(hub, tmp_path):
    whole = write_llama(tmp_path / "whole.gguf").read_bytes()
    write_llama(tmp_path / "m-Q8_0.gguf", split_max_tensors=7)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*.gguf")}
    hub.files = SMALL | parts | {"m-Q4_K_M.gguf": whole, "mmproj-F16.gguf": b"x"}
    listing = hub.open()
    assert "has several GGUF files; choose one, as in org/model:Q4_K_M, from" in listing
    assert "Q8_0 (0 MiB)" in listing and "F16" not in listing
    assert hub.downloads == []

    report = "print(checkpoint.name, len(checkpoint.tensors))"
    assert hub.open(report, "org/model:q4_k_m") == "org/model:q4_k_m 12"
    assert hub.downloads == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert "100%" in hub.stderr
    assert hub.open(report, "org/model:Q8_0") == "org/model:Q8_0 12"
    assert sorted(hub.downloads) == sorted(parts)
    assert (hub.open(report, "org/model:Q4_K_M"), hub.num_requests) == ("org/model:Q4_K_M 12", 0)


def test_a_lone_gguf_file_needs_no_tag_and_goes_to_the_download_dir(hub, tmp_path):
    hub.files = {"m.gguf": write_llama(tmp_path / "m.gguf").read_bytes()}
    elsewhere = tmp_path / "elsewhere"
    for requests_made in (True, False):
        folder = hub.open("print(checkpoint.folder)", download_dir=str(elsewhere))
        assert folder == str(elsewhere / "models--org--model/snapshots" / COMMIT)
        assert bool(hub.num_requests) == requests_made
    assert not (hub.home / "hub/models--org--model").exists()


def test_a_model_is_looked_at_without_its_weights(hub, tmp_path):
    hub.files |= {"m-Q8_0.gguf": write_llama(tmp_path / "m.gguf").read_bytes()}
    look = "from truetoken.checkpoints.catalog import look_up; e = look_up({!r}, None, None); "
    look += "print(e.checkpoint.config['model_type'], e.missing_bytes)"
    assert hub.open(look.format("org/model")) == f"llama {len(WEIGHTS)}"
    assert "model.safetensors" not in hub.downloads
    assert hub.open(look.format("org/model:Q8_0")) == f"llama {len(hub.files['m-Q8_0.gguf'])}"
    assert not list(hub.home.glob("hub/**/*.gguf"))
