"""Runs llama.cpp's own converter on folders of random weights, all in one process.

The converter needs the `gguf` package of its own tree, which is why it gets a process of its own.
It knows a tokenizer by its files and by a hash of its output, and a random model's is unknown to
it. So it is told that each has GPT-2's kind, unless the folder has a published tokenizer. All that
it does to settings and tensors is its own.
"""

import json
import subprocess
import sys
from pathlib import Path

from support import published

FILE, MMPROJ = "model.gguf", "mmproj.gguf"


def convert(folders, with_published_tokenizers=()):
    """Writes FILE in float32 into each folder. Those of the first kind get a fuller tokenizer.

    Of those, one with a tower gets MMPROJ too.
    """
    for folder in folders:
        _fill_vocabulary(folder)
    lists = [list(map(str, group)) for group in (folders, with_published_tokenizers)]
    command = [sys.executable, "-m", __name__, json.dumps(lists)]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr.decode()[-1500:]


def _fill_vocabulary(folder):
    """The converter wants a merge, and cuts Gemma's embedding to the size of its tokenizer."""
    path, config = folder / "tokenizer.json", json.loads((folder / "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]
    spec = json.loads(path.read_text())
    vocab = spec["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    for piece in ("he", "<|endoftext|>"):  # Qwen's tokenizer would add the second past the end
        vocab.setdefault(piece, len(vocab))
    vocab |= {f"x{token_id}": token_id for token_id in range(len(vocab), size)}
    spec["model"]["merges"] = ["h e"]
    path.write_text(json.dumps(spec))


def _published_config(folder, *options, **more):
    """config.json, with two keys that the converter needs and transformers no longer keeps."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gpt2":
        config["n_ctx"] = config["n_positions"]
    if config["model_type"] == "gpt_neox":
        config["rotary_pct"] = config["rope_parameters"]["partial_rotary_factor"]
    return config


def _convert_here(folders, with_published_tokenizers):
    tree = published.llama_cpp()
    sys.path[:0] = [str(tree), str(tree / "gguf-py")]
    import conversion
    import convert_hf_to_gguf

    def run(folder, *options, file=FILE):
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/{file}", *options]
        sys.argv.append("--sentence-transformers-dense-modules")
        convert_hf_to_gguf.main()

    def name_or_gpt2(model, tokenizer, name=conversion.TextModel.get_vocab_base_pre):
        try:
            return name(model, tokenizer)
        except NotImplementedError:
            return "gpt-2"

    conversion.TextModel.get_vocab_base_pre = name_or_gpt2
    for folder in with_published_tokenizers:
        run(folder)
    conversion.ModelBase.load_hparams = staticmethod(_published_config)
    for folder in folders:
        settings = _published_config(Path(folder))
        if "vision_config" in settings:
            run(folder, "--mmproj", file=MMPROJ)
        kind = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        family = conversion.get_model_class(kind)
        family.set_vocab = conversion.TextModel._set_vocab_gpt2
        run(folder, *["--no-mtp"] * family.supports_mtp_export)  # transformers builds no draft head


if __name__ == "__main__":
    _convert_here(*json.loads(sys.argv[1]))
