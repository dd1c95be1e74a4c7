"""Random encoders, made with or without torch, and sentence-transformers' files for any model."""

import atexit
import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")
WIDTH, CONTEXT = 24, 48
PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.ascii_lowercase, *".,:?"]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
PROMPTS = {"query": "q: ", "document": "d: "}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_tokenizer(folder, *, like_roberta=False):
    """Each letter is a token."""
    vocab = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens(PIECES[:4])
    kinds = tokenizers.processors
    frame = kinds.RobertaProcessing if like_roberta else kinds.BertProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_modules(folder, *modules, settings=None, transformer=None):
    """Each module is a class's name and its config.json."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / listed[-1]["path"] / "config.json", config)
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", settings or {})
    write_json(folder / "sentence_bert_config.json", transformer or {})


def transformers_encoder(folder, family, kind, **settings):
    """Saves a random model of an Auto class's kind. Returns it and its tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 50
    config = transformers.AutoConfig.for_model(
        family,
        max_position_embeddings=200,
        pad_token_id=1,
        **sizes,
        **{"vocab_size": len(PIECES), **settings},
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model, write_tokenizer(folder, like_roberta=family not in ("bert", "distilbert"))


@functools.cache
def tiny_encoder(num_labels=0, num_positions=CONTEXT):
    """Its folder. With no labels, it embeds: mean pooling, normalised, with PROMPTS."""
    folder = Path(tempfile.mkdtemp(), f"encoder-{num_labels}")
    folder.mkdir()
    atexit.register(shutil.rmtree, folder.parent)
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if num_labels else "BertModel"],
        **dict.fromkeys(("hidden_size", "intermediate_size"), WIDTH),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 2),
        "vocab_size": len(PIECES),
        "max_position_embeddings": num_positions,
        "id2label": dict(enumerate("xyz"[:num_labels])),
    }
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    tables = {"word": len(PIECES), "position": num_positions, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings": (rows, WIDTH) for name, rows in tables.items()}
    shapes |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    linear = [f"attention.self.{part}" for part in ("query", "key", "value")]
    linear += ["attention.output.dense", "intermediate.dense", "output.dense"]
    for layer in ("encoder.layer.0.", "encoder.layer.1."):
        shapes |= {layer + name: (WIDTH, WIDTH) for name in linear}
        shapes |= {f"{layer}{part}output.LayerNorm": (WIDTH,) for part in ("attention.", "")}
    if num_labels:
        shapes["classifier"] = (num_labels, WIDTH)
    else:
        write_modules(folder, ("Pooling", {}), ("Normalize", None), settings={"prompts": PROMPTS})
    random, tensors = np.random.default_rng(num_labels), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        tensors[f"{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder
