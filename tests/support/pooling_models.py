"""Embedders, rerankers and classifiers in their published configurations, shrunk and random."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from support import random_models
from support.tiny_encoders import write_json

MINILM, MODERNBERT = "sentence-transformers/all-MiniLM-L6-v2", "answerdotai/ModernBERT-base"
_SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 2}
BERT = {**_SIZES, "model_type": "bert", "num_hidden_layers": 2, "max_position_embeddings": 700}
MODERN = {
    **BERT,
    "model_type": "modernbert",
    "num_hidden_layers": 4,
    "global_attn_every_n_layers": 3,
    "local_attention": 128,
    "global_rope_theta": 80000.0,
    "local_rope_theta": 5000.0,
    "layer_norm_eps": 1e-5,
    "classifier_pooling": "mean",
    **dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
    ),
}
NOMIC = {**BERT, "model_type": "nomic_bert", "max_position_embeddings": 2048}
# The same model, as nomic-embed-text-v1.5 spells its settings.
NOMIC_AS_PUBLISHED = {
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-12,
    "n_embd": 32,
    "n_head": 2,
    "n_inner": 44,
    "n_layer": 2,
    "n_positions": 8192,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "type_vocab_size": 2,
    **dict.fromkeys(("rotary_emb_scale_base", "rotary_scaling_factor")),
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "parallel_block"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
}
_DECODER = {
    **BERT,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "rms_norm_eps": 1e-6,
    "pad_token_id": random_models.PAD_ID,
}
GEMMA = {
    **_DECODER,
    "model_type": "gemma3_text",
    "use_bidirectional_attention": True,
    "num_hidden_layers": 7,
    "sliding_window": 512,
    "query_pre_attn_scalar": 12,
}
QWEN3 = {**_DECODER, "model_type": "qwen3", "rope_theta": 1e6, "tie_word_embeddings": True}
SKYWORK = {
    **_DECODER,
    "model_type": "llama",
    "num_labels": 1,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def build(folder, config, kind="AutoModel", tokenizer=None, published=True, **changes):
    """Saves a random model of an Auto class, with a Hub model's tokenizer or else one of bytes."""
    config = {"vocab_size": random_models.VOCAB_SIZE, **config, **changes}
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(parsed).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, save_original_format=published)
    saved = json.loads((folder / "config.json").read_text())
    kept = {key: saved[key] for key in ("architectures", "id2label") if key in saved}
    write_json(folder / "config.json", config | kept)
    if tokenizer is None:
        random_models.save_tokenizer(folder)
    else:
        patterns = [
            "tokenizer*.json",
            "special_tokens_map.json",
            "*.model",
            "vocab.json",
            "merges.txt",
        ]
        source = Path(snapshot_download(tokenizer, allow_patterns=patterns))
        for path in (path for pattern in patterns for path in source.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    return model


def add_modules(folder, mode, *, dense=(), **settings):
    """Makes the folder a sentence-transformers model that normalises, and returns that."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(folder))
    steps = [modules.Pooling(first.get_embedding_dimension(), mode)]
    steps += [modules.Dense(*s, bias=False, activation_function=torch.nn.Identity()) for s in dense]
    steps.append(modules.Normalize())
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, step in enumerate(steps, 1):
        kind = type(step).__name__
        (folder / f"{number}_{kind}").mkdir()
        step.save(str(folder / f"{number}_{kind}"))
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", settings)
    first.modality_config.pop("message", None)  # these models read no chat
    return SentenceTransformer(modules=[first, *steps], device="cpu", **settings)


def add_yes_and_no(folder):
    """Gives the byte tokenizer those two pieces, and returns their ids."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    ids = [vocab.setdefault(piece, len(vocab)) for piece in ("yes", "no")]
    write_json(folder / "tokenizer.json", spec)
    return ids
