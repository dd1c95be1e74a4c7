"""Every tower as llama.cpp's converter writes it, and the choice of a model's mmproj file."""

import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy
from support import gguf_files, llama_cpp_converter, vision_models
from support.llama_cpp_converter import FILE, MMPROJ
from support.mock_hub import running_hub
from support.ollama_store import add_to_store
from support.pictures import picture, user
from support.vision_models import FAMILIES

from truetoken import LLM
from truetoken.checkpoints.files import content_digest
from truetoken.checkpoints.gguf.mmproj.names import in_repository
from truetoken.checkpoints.gguf.mmproj.projectors import PROJECTORS
from truetoken.checkpoints.local_models import local_models
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError

Type = gguf.GGMLQuantizationType
CHAT = [user("Compare ", picture(900, 700), " and", picture(17, 130, 1))]
HALVES = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
LLAMA = {"text_config": {"architectures": ["LlamaForCausalLM"]}}
QWEN = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
GEMMA4 = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "max_soft_tokens": 280}
LFM = {"encoder_patch_size": 16, "tile_size": 64, "min_image_tokens": 64, "max_image_tokens": 256}
# What each family's config and processor need: keys that the converter reads, and the published
# values of those that it does not write.
CHANGES = {
    "idefics3": ({"vision_config": {"hidden_size": 32, "intermediate_size": 64}} | LLAMA, HALVES),
    "smolvlm": (LLAMA, HALVES),
    "gemma3": ({"text_config": {"num_hidden_layers": 6, "sliding_window_pattern": 6}}, HALVES),
    "lfm2_vl": (
        {
            "vision_config": {"patch_size": 16, "num_hidden_layers": 3},
            "text_config": {
                "block_auto_adjust_ff_dim": False,
                "architectures": ["Lfm2ForCausalLM"],
            },
        },
        HALVES | LFM | {"resample": 3},
    ),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
        (
            {"vision_config": {"patch_size": 16}, "text_config": {"max_position_embeddings": 2048}},
            QWEN,
        ),
    ),
    **dict.fromkeys(
        ("gemma4", "gemma4 joined"), ({"vision_config": {"position_embedding_size": 840}}, GEMMA4)
    ),
    "gemma4_unified": ({"vision_config": {"mm_posemb_size": 280}, "audio_config": {}}, GEMMA4),
}


def as_published(path):
    """The converter expects the published layouts, from which transformers has since moved."""
    weights = safetensors.numpy.load_file(path)
    for name, values in weights.items():
        if "mm_input_projection" in name:  # which the converter always keeps in 16 bits
            values[:] = values.astype(np.float16)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weights[name] = values.swapaxes(1, 2).copy()
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()
    }
    safetensors.numpy.save_file(renamed, path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By family, a folder with the original and its two GGUF files."""
    root, folders = tmp_path_factory.mktemp("towers"), {}
    for name, (changes, settings) in CHANGES.items():
        family = FAMILIES[name]
        config = family.config | {k: family.config.get(k, {}) | v for k, v in changes.items()}
        family = family._replace(config=config, settings=family.settings | settings)
        folders[name] = vision_models.build(root / name.replace(" ", "-"), name, family)
    for name in ("gemma3", "lfm2_vl", "qwen3_vl_moe"):
        as_published(folders[name] / "model.safetensors")
    llama_cpp_converter.convert(list(folders.values()))
    return folders


def distributions(model, **settings):
    with LLM(model, threads=1, **settings) as llm:
        return llm.distributions(CHAT)


def rewritten(source, path, keys=None, change=lambda tensors: tensors):
    """A copy of a file with other metadata, where None removes a key, and with changed tensors."""
    reader = gguf.GGUFReader(source)
    stored = {k: field.contents() for k, field in reader.fields.items() if "GGUF." not in k}
    tensors = change({tensor.name: tensor.data for tensor in reader.tensors})
    path.parent.mkdir(exist_ok=True)
    unnamed = dict.fromkeys(("general.name", "general.basename", "general.finetune"))
    architecture = stored.pop("general.architecture")
    return gguf_files.write(path, architecture, stored | unnamed | (keys or {}), tensors)


def tower_of(model, **options):
    """The digest of the mmproj file that a model gets, or else the reason why it gets none."""
    try:
        files = open_checkpoint(str(model), **options).vision_files()
    except LoadError as error:
        return str(error)
    return files and files.identity()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_numbers_of_the_original(converted, name):
    ours, original = distributions(converted[name] / FILE), distributions(converted[name])
    assert ours.shape == original.shape
    assert np.abs(ours - original).max() < 1e-4


def test_every_projector_has_a_case(converted):
    fields = (gguf.GGUFReader(folder / MMPROJ).fields for folder in converted.values())
    kinds = {f.contents() for own in fields for k, f in own.items() if "projector_type" in k}
    assert kinds >= PROJECTORS.keys()


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])
def test_an_older_file_has_the_names_of_its_mlp_swapped(converted, tmp_path, name):
    def swapped(tensors):
        def other(name):
            return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

        return {other(name): data for name, data in tensors.items()}

    folder, legacy = converted[name], {"clip.has_text_encoder": False}
    older = rewritten(folder / MMPROJ, tmp_path / "older.gguf", legacy, swapped)
    assert np.array_equal(distributions(folder / FILE, mmproj=older), distributions(folder / FILE))


def test_an_lfm_may_leave_out_its_towers_last_layer(converted, tmp_path):
    def shortened(tensors):
        return {name: data for name, data in tensors.items() if not name.startswith("v.blk.2.")}

    folder, keys = converted["lfm2_vl"], {"clip.vision.block_count": 2}
    kept, cut = (
        distributions(
            folder / FILE, mmproj=rewritten(folder / MMPROJ, tmp_path / "a", keys, change)
        )
        for change in (dict, shortened)
    )
    assert np.array_equal(kept, cut)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_a_quantised_tower_has_the_bits_of_its_expansion(converted, tmp_path, kind):
    def quantised(tensors):
        matrices = {n: data for n, data in tensors.items() if data.ndim == 2}
        return tensors | {n: (gguf.quantize(data, kind), kind) for n, data in matrices.items()}

    def expanded(tensors):
        stored = quantised(tensors).items()
        return {n: gguf.dequantize(*t) if isinstance(t, tuple) else t for n, t in stored}

    folder = converted["idefics3"]
    small, wide = (
        distributions(folder / FILE, mmproj=rewritten(folder / MMPROJ, tmp_path / "a", {}, change))
        for change in (quantised, expanded)
    )
    assert np.array_equal(small, wide)
    assert not np.array_equal(small, distributions(folder / FILE))


def test_a_tower_changes_no_bit_of_a_text(converted, tmp_path):
    folder = converted["qwen3_vl"]
    alone = shutil.copy(folder / FILE, tmp_path)
    with LLM(alone, threads=1) as blind, LLM(folder / FILE, threads=1) as seeing:
        assert np.array_equal(blind.distributions("Hello"), seeing.distributions("Hello"))
        assert seeing.fingerprint.startswith(f"{blind.fingerprint}-images-")
        with pytest.raises(ValueError, match="since its tower is in an mmproj file, and none was"):
            blind.distributions(CHAT)


def without(name):
    return lambda tensors: {key: data for key, data in tensors.items() if key != name}


def adding(name, *shape):
    return lambda tensors: tensors | {name: np.ones(shape, np.float32)}


@pytest.mark.parametrize(
    ("keys", "change", "reason"),
    [
        ({"clip.projector_type": "pixtral"}, dict, "has the projector type 'pixtral'"),
        ({"clip.projector_type": "gemma3"}, dict, "does not fit a qwen3_vl_text model"),
        ({"clip.has_vision_encoder": None}, dict, "has no vision tower"),
        ({"clip.use_silu": True}, dict, "does not support clip.use_silu = True"),
        ({"clip.vision.window_size": 8}, dict, "does not support clip.vision.window_size = 8"),
        ({"clip.vision.is_deepstack_layers": None}, dict, "has 0 deepstack layers"),
        ({}, adding("v.pre_ln.weight", 24), "has the tensor v.pre_ln.weight"),
        ({}, without("v.blk.2.ln2.bias"), "lacks the tensor v.blk.2.ln2.bias"),
        ({}, adding("mm.2.weight", 41, 96), "rows of 41 numbers, and this model's have 40"),
    ],
)
def test_a_bad_file_is_refused_by_name(converted, tmp_path, keys, change, reason):
    model = rewritten(converted["qwen3_vl"] / FILE, tmp_path / FILE)
    bad = rewritten(converted["qwen3_vl"] / MMPROJ, tmp_path / MMPROJ, keys, change)
    assert reason in tower_of(model) and str(tmp_path) not in tower_of(model)
    with pytest.raises(LoadError, match=f"^mmproj: .*{reason}"):
        LLM(model, mmproj=bad)


def test_a_file_that_was_asked_for_must_work(converted, tmp_path):
    folder = converted["idefics3"]
    odd = rewritten(folder / MMPROJ, tmp_path / MMPROJ, {"clip.vision.attention.head_count": 5})
    for model, mmproj, reason in (
        (folder, folder / MMPROJ, "it is for GGUF models"),
        (folder / FILE, tmp_path / "absent.gguf", "cannot read"),
        (folder / FILE, folder / FILE, "is not an mmproj file"),
        (folder / FILE, odd, "a divisor of the width"),
    ):
        with pytest.raises(LoadError, match=reason):
            LLM(model, threads=1, mmproj=mmproj)


def test_a_damaged_file_leaves_the_text_model(converted, tmp_path):
    model = shutil.copy(converted["idefics3"] / FILE, tmp_path)
    (tmp_path / MMPROJ).write_bytes((converted["idefics3"] / MMPROJ).read_bytes()[:-999])
    with LLM(model, threads=1) as llm:
        assert np.isfinite(llm.distributions("Hello")).all()
        with pytest.raises(ValueError, match=r"since mmproj\.gguf is truncated"):
            llm.distributions(CHAT)


DOUBT = "nothing shows which mmproj file is its own"


# The first file is the model. After "=" comes general.name, and "~" marks another family's file.
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a1-Q4_K_M a1-Q8_0 mmproj-F32 mmproj-Q8_0 mmproj-F16", "mmproj-F16"),
        ("a1-Q8_0 b1-Q8_0 mmproj-a1-Q8_0 mmproj-b1-F16", "mmproj-a1-Q8_0"),
        ("A1.i1-Q4_0 b1 a1.mmproj-f16 mmproj-BF16", "a1.mmproj-f16"),
        ("a1=Base-1 b1 mmproj-F16=base_1 mmproj-BF16=Other", "mmproj-F16"),
        ("a1 b1 mmproj-F16=A1 mmproj-BF16=B1", "mmproj-F16"),
        ("a1 ~b1 mmproj-F16 ~mmproj-BF16", "mmproj-F16"),
        ("Q8_0/a1-Q8_0 mmproj-a1-F16", "mmproj-a1-F16"),
        ("a1=Base b1=Base mmproj-b1=Base", "none was found"),
        ("a1 b1 mmproj-F16=B1", "none was found"),
        ("a1 ~mmproj-b1", "none was found"),
        ("a1 b1 mmproj-F16", DOUBT),
        ("a1=Hf b1=Hf mmproj-F16=Hf", DOUBT),
        ("a1 mmproj-b1", DOUBT),
        ("a1=A1 mmproj-F16=B1", DOUBT),
        ("a1=Base mmproj-b1=Base mmproj-c1=Base", DOUBT),
    ],
)
def test_the_file_beside_a_model_is_taken_only_if_it_is_its_own(
    converted, tmp_path, files, expected
):
    paths = []
    for number, entry in enumerate(files.split()):
        file, _, name = entry.lstrip("~").partition("=")
        folder = converted["idefics3" if entry.startswith("~") else "qwen3_vl"]
        keys = {"general.name": name or None, "general.version": str(number)}
        source = folder / (MMPROJ if "mmproj" in file else FILE)
        paths.append(rewritten(source, tmp_path / f"{file}.gguf", keys))
    if expected == DOUBT:
        assert DOUBT in (reason := tower_of(paths[0])) and "--mmproj" in reason
        assert paths[-1].name in reason
        assert tower_of(paths[0], mmproj=str(paths[-1])) == content_digest(paths[-1])
    elif "mmproj" in expected:
        assert tower_of(paths[0]) == content_digest(tmp_path / f"{expected}.gguf")
    else:
        assert expected in tower_of(paths[0])


def test_a_text_model_says_nothing_of_the_towers_of_others(converted, tmp_path):
    model = gguf_files.write_llama(tmp_path / "text.gguf")
    shutil.copy(converted["idefics3"] / MMPROJ, tmp_path / "mmproj-other.gguf")
    assert tower_of(model) is None


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a-Q4_0 a-Q8_0 mmproj-model-f16 mmproj-BF16", ["mmproj-BF16", "mmproj-model-f16"]),
        ("Q8_0/a-Q8_0 Q4_0/a-Q4_0 mmproj-base-F16", ["mmproj-base-F16"]),
        ("a-Q4_0 b-Q8_0 mmproj-b-F16 mmproj-a-Q8_0", ["mmproj-a-Q8_0"]),
        ("a/a-Q4_0 b/b-Q8_0 a/mmproj-F16 b/mmproj-F16", ["a/mmproj-F16"]),
        ("a-Q4_0 b-Q8_0 mmproj-b-F16", []),
        ("a-Q4_0 b-Q8_0 mmproj-F16", None),
    ],
)
def test_a_repositorys_file_is_chosen_by_name(files, expected):
    files = [f"{name}.gguf" for name in files.split()]
    if expected is None:
        with pytest.raises(LoadError, match=DOUBT):
            in_repository(files[0], files)
    else:
        assert in_repository(files[0], files) == [f"{name}.gguf" for name in expected]


def test_ollamas_manifest_names_the_file(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model, mmproj = (converted["gemma3"] / file for file in (FILE, MMPROJ))
    joined = rewritten(model, tmp_path / "joined", {}, adding("v.patch_embedding.weight", 32))
    manifest = add_to_store(
        tmp_path, "apart", model=model.read_bytes(), projector=mmproj.read_bytes()
    )
    add_to_store(tmp_path, "joined", model=joined.read_bytes())
    assert tower_of("apart") == content_digest(mmproj)
    assert "its tower is inside the model's file" in tower_of("joined")
    sizes = {local.name: local.num_bytes for local in local_models(str(tmp_path))}
    assert sizes["apart:latest"] == sum(path.stat().st_size for path in (model, mmproj, manifest))


def test_the_hubs_file_comes_and_goes_with_the_model(converted, tmp_path):
    model, mmproj = ((converted["idefics3"] / file).read_bytes() for file in (FILE, MMPROJ))
    script = """if True:
        import json
        from truetoken.checkpoints.catalog import look_up
        from truetoken.checkpoints.hub_errors import offline
        from truetoken.checkpoints.local_models import local_models
        from truetoken.config import EngineConfig
        from truetoken.pulling import Pull, remove

        def state(tag):
            entry = look_up(f"org/model:{tag}", None, None)
            try:
                sees = bool(entry.checkpoint.vision_files())
            except LoadError as error:
                sees = str(error)
            return [sees, entry.missing_bytes, entry.download_bytes]

        tower, seen = checkpoint.folder / "mmproj-F16.gguf", []
        with offline():
            seen += [state("Q4_0"), [local.num_bytes for local in local_models(None)]]
        tower.resolve().unlink(), tower.unlink()
        with offline():
            seen.append(state("Q4_0"))
            Pull(EngineConfig(model="org/model:Q4_0")).download()
        seen.append(state("Q8_0"))
        Pull(EngineConfig(model="org/model:Q4_0")).download()
        seen.append(state("Q4_0"))
        Pull(EngineConfig(model="org/model:Q8_0")).download()
        for tag in ("Q4_0", "Q8_0"):
            remove(f"org/model:{tag}", None)
            seen.append(tower.exists())
        print(json.dumps(seen))
    """
    with running_hub(tmp_path) as hub:
        hub.files = {"m-Q4_0.gguf": model, "m-Q8_0.gguf": model[:-1] + b"\0"}
        hub.files |= {"mmproj-Q8_0.gguf": b"x", "mmproj-F16.gguf": mmproj}
        printed = hub.open(f"exec({script!r})", "org/model:Q4_0", OLLAMA_MODELS=str(tmp_path))
    both = len(model) + len(mmproj)
    assert json.loads(printed) == [
        [True, 0, 0],
        [both],
        [
            "its mmproj-F16.gguf is not downloaded; run `truetoken pull org/model:Q4_0`",
            0,
            len(mmproj),
        ],
        [True, both, both],
        [True, 0, 0],
        True,
        False,
    ]
    assert "mmproj-Q8_0.gguf" not in hub.downloads
