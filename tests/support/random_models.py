"""Small checkpoints with random weights, built by transformers, and its logprobs for them."""

import copy
import json
from pathlib import Path

import tokenizers
import torch
import transformers

torch.set_num_threads(1)  # on models this small, more threads only wait for one another

BOS_ID, EOS_ID, PAD_ID = 2, 1, 0
VOCAB_SIZE = 277  # wider than the tokenizer, as real models' logits often are
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_DECODER = {
    "hidden_size": 40,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
_LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
_DELTA_NET = {
    **_GROUPED,
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 13,
}
_GEMMA4 = {**_GROUPED, "head_dim": 12, "global_head_dim": 20}

# The sizes that `build` starts from, by model_type. Any other type starts from _GROUPED.
SMALL = {
    "gpt2": {"n_embd": 40, "n_head": 4, "n_layer": 2, "n_positions": 256},
    "gpt_neox": _DECODER,
    "qwen3": {**_GROUPED, "head_dim": 12},
    "gemma3_text": {**_GROUPED, "head_dim": 12, "query_pre_attn_scalar": 12},
    "gemma4_text": {
        **_GEMMA4,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 9,
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {**_GROUPED, **_LOCAL_EXPERTS, "head_dim": 14, "sliding_window": 17},
    "granitemoe": {**_GROUPED, **_LOCAL_EXPERTS},
    "lfm2": {**_GROUPED, "full_attn_idxs": [1], "block_multiple_of": 5},
    "lfm2_moe": {
        **_GROUPED,
        **_EXPERTS,
        "layer_types": ["full_attention", "conv"],
        "num_dense_layers": 1,
    },
    "lfm3": {**_GROUPED, "num_hidden_layers": 5, "head_dim": 12, "sliding_window": 19},
    "ministral3": {**_GROUPED, "head_dim": 12},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 23},
    "qwen3_moe": {**_GROUPED, **_EXPERTS},
    "t5": {
        "d_model": 40,
        "d_kv": 12,
        "d_ff": 51,
        "num_heads": 3,
        "num_layers": 2,
        "decoder_start_token_id": PAD_ID,
    },
}


def build(
    folder,
    model_type="llama",
    *,
    seed=0,
    dtype=torch.float32,
    sharded=False,
    verbatim=False,
    published=True,
    **config,
):
    """Saves a model and a byte tokenizer in `folder`, and returns the folder.

    `config` overrides the small sizes. With `verbatim`, config.json holds just the keys given;
    otherwise it is what transformers writes today. Tensors have the names that the family is
    `published` with, or else those of transformers' own modules.
    """
    folder = Path(folder)
    ids = {"eos_token_id": EOS_ID, "pad_token_id": PAD_ID}
    if model_type != "t5":
        ids["bos_token_id"] = BOS_ID
    sizes = {} if "text_config" in config else SMALL.get(model_type, _GROUPED)
    config = {"vocab_size": VOCAB_SIZE, **ids, **sizes, **config}
    parsed = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config))
    model = _auto_class(parsed).from_config(parsed)
    if model_type == "t5" and config.get("tie_word_embeddings") is False:
        # transformers ties every T5 that it builds, and unties one only on loading.
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    _randomize(model, seed)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(
        folder, max_shard_size="40KB" if sharded else "1GB", save_original_format=published
    )
    if verbatim:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    save_tokenizer(folder, appends_eos=parsed.is_encoder_decoder)
    return folder


def save_tokenizer(folder, *, appends_eos=False):
    """<pad>, </s> and <s>, then one token for each byte."""
    specials = ["<pad>", "</s>", "<s>"]
    pieces = specials + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    if appends_eos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", EOS_ID)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict(zip(("pad_token", "eos_token", "bos_token"), specials, strict=True)),
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_reference(model):
    """transformers' model in float32, by name or folder."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(model)
    # torch's grouped matmul refuses experts of odd sizes.
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return _auto_class(config).from_pretrained(model, **options).eval()


@torch.no_grad()
def reference_logprobs(reference, prompt_ids, target_ids=()):
    """[tokens, vocabulary]. Row i predicts prompt token i + 1, or target i if there are any."""
    inputs = {"input_ids": torch.tensor([prompt_ids])}
    if target_ids:
        start_id = reference.generation_config.decoder_start_token_id
        inputs["decoder_input_ids"] = torch.tensor([[start_id, *target_ids]])
    return reference(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


def _auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomize(model, seed):
    """Makes every parameter count: attention is peaked, and logits spread over several nats."""
    generator = torch.Generator().manual_seed(seed)
    config = model.config.get_text_config()
    is_t5 = config.model_type == "t5"
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    learned = [item for item in model.named_buffers() if item[0].endswith(("_scalar", "_bias"))]
    for name, parameter in (*model.named_parameters(), *learned):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # some heads forget at once, and some hardly at all
            parameter.copy_(3 * noise - 2)
        elif parameter.ndim == 1:
            less_one = (
                config.model_type.startswith(("gemma3", "qwen3_5")) and "attn.norm" not in name
            )
            centered_on_zero = name.endswith("bias") or less_one
            parameter.copy_(0.3 * noise + (0 if centered_on_zero else 1))
        elif "relative_attention_bias" in name:
            parameter.copy_(2 * noise)
        elif any(parameter is table for table in tables):
            scaled_later = is_t5 and config.scale_decoder_outputs
            parameter.copy_(noise * (2 if scaled_later else 3 / parameter.shape[1] ** 0.5))
        else:
            num_inputs = parameter.shape[0 if config.model_type == "gpt2" else -1]
            unscaled_query = is_t5 and name.endswith(".q.weight")
            parameter.copy_(
                noise * 1.3 / (num_inputs * (config.d_kv if unscaled_query else 1)) ** 0.5
            )
