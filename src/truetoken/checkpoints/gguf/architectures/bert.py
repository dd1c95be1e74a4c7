"""The encoders: BERT and its kin, Nomic's BERT and ModernBERT."""

import numpy as np

from truetoken.checkpoints import tensors
from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.checkpoints.gguf.translation import Config, Translation
from truetoken.errors import UnsupportedModelError

_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_POSITIONS = {"position_embd": "embeddings.position_embeddings"}
_BERT_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_DISTILBERT_LAYER = {
    "attn_q": "attention.q_lin",
    "attn_k": "attention.k_lin",
    "attn_v": "attention.v_lin",
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
}
_NOMIC_LAYER = {
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_gate": "mlp.fc12",
    "ffn_up": "mlp.fc11",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
_MODERN_OUTER = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
}
_MODERN_LAYER = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
_CLASSIFIER_POOLING = {1: "mean", 2: "cls"}


def bert(file: Translation) -> Config:
    """Translates BERT, DistilBERT and the RoBERTas, less their position rows for padding."""
    config = _sizes(file)
    if file.has("cls.output.weight") != file.has("cls.weight"):
        raise UnsupportedModelError(
            f"{file.keys.path} has only half of its classifier, since llama.cpp's converter drops "
            "BERT's pooler; use the model's safetensors"
        )
    if file.has("token_types.weight"):
        config |= {"model_type": "bert", **_token_types(file)}
        layer, prefix, dense = _BERT_LAYER, "encoder.layer", "pooler.dense"
    else:  # which also tells that its classifier has a ReLU
        own = {"dim": "hidden_size", "n_layers": "num_hidden_layers"}
        own |= {"n_heads": "num_attention_heads", "hidden_dim": "intermediate_size"}
        if config["layer_norm_eps"] != 1e-12:
            file.keys.unsupported("attention.layer_norm_epsilon")
        config |= {"model_type": "distilbert", **{key: config[name] for key, name in own.items()}}
        layer, prefix, dense = _DISTILBERT_LAYER, "transformer.layer", "pre_classifier"
    file.rename(_EMBEDDINGS | _POSITIONS, biased=["token_embd_norm"])
    file.rename_layers(layer, biased=layer, prefix=prefix)
    return config | _classifier(file, "Bert", {"cls": dense})


def nomic_bert(file: Translation) -> Config:
    config = _sizes(file) | _token_types(file)
    rope = file.rope(config["head_dim"], 1000)
    file.rename(_EMBEDDINGS | {"token_embd_norm": "emb_ln"}, biased=["token_embd_norm"])
    norms = ["attn_output_norm", "layer_output_norm"]
    file.rename_layers(_NOMIC_LAYER, biased=norms, prefix="encoder.layers")
    return config | {"model_type": "nomic_bert", "rope_parameters": rope}


def modernbert(file: Translation) -> Config:
    keys, config = file.keys, _sizes(file)
    ropes = {FULL: file.rope(config["head_dim"], 160000), SLIDING: file.sliding_rope(10000)}
    windows, has_norm_bias = file.windows(3, first_full=0), file.has("output_norm.bias")
    if (pooling := keys.count("classifier.pooling_type", 1)) not in _CLASSIFIER_POOLING:
        keys.unsupported("classifier.pooling_type")
    config |= {
        "model_type": "modernbert",
        "rope_parameters": ropes,
        "layer_types": windows["layer_types"],
        "local_attention": windows["sliding_window"] or 2,
        "norm_eps": config["layer_norm_eps"],
        "norm_bias": has_norm_bias,
        "attention_bias": file.has_attention_bias(),
        "mlp_bias": file.has("ffn_up.bias"),
        "hidden_activation": keys.text("hidden_activation", "gelu"),
        "classifier_pooling": _CLASSIFIER_POOLING[pooling],
        "classifier_activation": keys.text("classifier.activation", "gelu"),
        "classifier_bias": file.has("cls.bias"),
    }
    file.rename(_MODERN_OUTER, biased=_MODERN_OUTER)
    file.rename_layers(_MODERN_LAYER, biased=_MODERN_LAYER, prefix="layers")
    return config | _classifier(file, "ModernBert", {"cls": "head.dense", "cls.norm": "head.norm"})


def _sizes(file: Translation) -> Config:
    keys = file.keys
    if keys.flag("attention.causal", False):
        keys.unsupported("attention.causal")
    config = file.sizes()
    heads = config["num_attention_heads"]
    if keys.uniform("attention.head_count_kv", file.num_layers, heads) != heads:
        keys.unsupported("attention.head_count_kv")
    # The converter writes ModernBERT's one epsilon under either name or both.
    epsilon = keys.number("attention.layer_norm_rms_epsilon", 0) or None
    keys.ignore("attention.layer_norm_epsilon")
    return config | {
        "intermediate_size": keys.uniform("feed_forward_length", file.num_layers),
        "layer_norm_eps": epsilon or keys.number("attention.layer_norm_epsilon"),
    }


def _token_types(file: Translation) -> Config:
    return {"type_vocab_size": _as_matrix(file, "token_types.weight")}


def _classifier(file: Translation, family: str, transform: dict[str, str]) -> Config:
    """Moves the classifier, if there is one. `transform` names what comes before its output."""
    config = {}
    if file.has("cls.output.weight"):
        config = file.labels(family, _as_matrix(file, "cls.output.weight"))
    else:  # what is left of a masked-LM head
        file.keys.ignore("classifier.output_labels")
    names = transform | {"cls.output": "classifier"}
    file.rename(names, biased=names)
    return config


def _as_matrix(file: Translation, name: str) -> int:
    """Counts a matrix's rows. If it has only one, restores the axis that older converters drop."""
    if len(shape := file.shape(name)) > 1:
        return shape[0]
    file.unused[name] = tensors.with_values(file.unused[name], np.asarray, (1, *shape))
    return 1
