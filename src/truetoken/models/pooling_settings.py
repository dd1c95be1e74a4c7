"""Reads the settings that sentence-transformers saves for a whole model and its Transformer module.

Each is applied, is known to change no vector, or is refused by name.
"""

from collections.abc import Collection
from dataclasses import replace

from truetoken.cards import ChatInput, PoolingCard
from truetoken.checkpoints.sentence_transformers import Pipeline
from truetoken.models.settings import Settings

_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# Arguments of transformers' loaders, under their newer and their older names.
_TOKENIZER_ARGUMENTS = ("processor_kwargs", "tokenizer_args")
_MODEL_ARGUMENTS = ("model_kwargs", "model_args", "config_kwargs", "config_args")
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "processing_kwargs", "unpad_inputs", "backend"),
    *_TOKENIZER_ARGUMENTS,
    *_MODEL_ARGUMENTS,
)
_HARMLESS_ARGUMENTS = (
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
    *("device_map", "use_cache", "use_fast", "padding_side"),
)
# An input is never padded here, and is cut only on request.
_BATCHING = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "return_tensors")


def with_settings(card: PoolingCard, pipeline: Pipeline) -> PoolingCard:
    whole = Settings(pipeline.settings, source="config_sentence_transformers.json")
    own = _transformer_settings(pipeline)
    reads_logits = any(module.kind == "LogitScore" for module in pipeline.modules)
    _check_transformer(own, classifies=bool(card.labels), reads_logits=reads_logits)
    section = whole.section("prompts")
    prompts = {name: section.text(name, "") for name in section.values}
    default = whole.text("default_prompt_name", "")
    if default and default not in prompts:
        whole.invalid("default_prompt_name", "the name of a prompt")
    chat_input = _chat_input(own)
    card = replace(
        card,
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        lowercases=own.flag("do_lower_case", False),
        adds_special_tokens=bool(chat_input)
        or _text_arguments(own).flag("add_special_tokens", True),
        chat_input=chat_input,
    )
    if card.labels:
        return card
    size = whole.count("truncate_dim", card.size)
    similarity = whole.text("similarity_fn_name", "cosine")
    if similarity not in _SIMILARITIES:
        whole.unsupported("similarity_fn_name")
    if similarity == "dot" and card.normalizes and size >= card.size:
        similarity = "cosine"  # the two are one for unit vectors
    return replace(card, default_size=size if size < card.size else None, similarity=similarity)


def max_length(pipeline: Pipeline) -> int | None:
    """The length to which sentence-transformers cuts an input, if its settings give one."""
    own = _transformer_settings(pipeline)
    sources = [
        (own.section("processing_kwargs").section("chat_template"), "max_length"),
        (_text_arguments(own), "max_length"),
        *((own.section(key), "model_max_length") for key in _TOKENIZER_ARGUMENTS),
        (own, "max_seq_length"),
    ]
    return next((settings.count(key) for settings, key in sources if settings.has(key)), None)


def _transformer_settings(pipeline: Pipeline) -> Settings:
    return Settings(pipeline.transformer, source="sentence_bert_config.json")


def _text_arguments(own: Settings) -> Settings:
    """What each call of the tokenizer is given."""
    processing = own.section("processing_kwargs")
    return processing.section("text").with_values(**processing.section("common").values)


def _check_transformer(own: Settings, *, classifies: bool, reads_logits: bool) -> None:
    _refuse_others(own, _TRANSFORMER_KEYS)
    for key in _MODEL_ARGUMENTS:
        _refuse_others(own.section(key), _HARMLESS_ARGUMENTS)
    for key in _TOKENIZER_ARGUMENTS:
        _refuse_others(own.section(key), (*_HARMLESS_ARGUMENTS, "model_max_length"))
    _refuse_others(_text_arguments(own), (*_BATCHING, "max_length", "add_special_tokens"))
    task, output, name = "feature-extraction", "last_hidden_state", "token_embeddings"
    if reads_logits:
        task, output, name = "text-generation", "logits", "causal_logits"
    elif classifies:
        task, output, name = "sequence-classification", "logits", "scores"
    modalities = own.section("modality_config")
    call = modalities.section("message" if modalities.has("message") else "text")
    for settings, key, value in (
        (own, "transformer_task", task),
        (own, "module_output_name", name),
        (call, "method", "forward"),
        (call, "method_output_name", output),
    ):
        if settings.values.get(key, value) not in (value, [value]):
            settings.unsupported(key)


def _chat_input(own: Settings) -> ChatInput | None:
    modalities = own.section("modality_config")
    if not modalities.has("message"):
        return None
    message = modalities.section("message")
    if (form := message.text("format", "auto")) not in ("flat", "structured"):
        message.unsupported("format")
    arguments = own.section("processing_kwargs").section("chat_template")
    arguments.unsupported_if_set("chat_template", "continue_final_message")
    if not arguments.flag("restore_suffix", True):
        arguments.unsupported("restore_suffix")
    not_variables = (*_BATCHING, "max_length", "restore_suffix")
    variables = {k: v for k, v in arguments.values.items() if k not in not_variables}
    return ChatInput(has_parts=form == "structured", variables=variables)


def _refuse_others(settings: Settings, known: Collection[str]) -> None:
    for key in settings.values:
        if key not in known and settings.values[key] not in (None, {}):
            settings.unsupported(key)
