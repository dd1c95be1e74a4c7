"""Each family turns its config.json into a description. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from truetoken.models.decoder import Decoder
from truetoken.models.encoder import Encoder
from truetoken.models.families import (
    bert,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm,
    llama,
    ministral3,
    mistral,
    modernbert,
    nomic_bert,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
)
from truetoken.models.settings import Settings

# By config.json's model_type.
_DECODERS: dict[str, Callable[[Settings], Decoder]] = {
    "gemma3_text": gemma3.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "ministral3": ministral3.ministral3,
    "mistral": mistral.mistral,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_moe": qwen3_moe.qwen3_moe,
    "qwen3_vl_moe_text": qwen3_moe.qwen3_vl_moe_text,
    "qwen3_vl_text": qwen.qwen3_vl_text,
    "smollm3": smollm3.smollm3,
}


def _text_part(usual_type: str, *, tied: bool = True) -> Callable[[Settings], Decoder]:
    """Reads the text model of a checkpoint that also takes images or sound."""

    def read(config: Settings) -> Decoder:
        text = config.section("text_config")
        if (model_type := text.text("model_type", usual_type)) not in _DECODERS:
            text.unsupported("model_type")
        key = "tie_word_embeddings"
        return replace(
            _DECODERS[model_type](text), tied=config.flag(key, tied) or text.flag(key, False)
        )

    return read


FAMILIES: dict[str, Callable[[Settings], Decoder | t5.T5]] = {
    **_DECODERS,
    "gemma3": gemma3.gemma3,
    "gemma4": _text_part("gemma4_text"),
    "gemma4_unified": _text_part("gemma4_unified_text"),
    "idefics3": _text_part("llama", tied=False),
    "lfm2_vl": _text_part("lfm2"),
    "lfm3_vl": _text_part("lfm3"),
    "mistral3": _text_part("mistral"),
    "qwen3_5": _text_part("qwen3_5_text", tied=False),
    "qwen3_5_moe": _text_part("qwen3_5_moe_text", tied=False),
    "qwen3_vl": _text_part("qwen3_vl_text", tied=False),
    "qwen3_vl_moe": _text_part("qwen3_vl_moe_text"),
    "smolvlm": _text_part("llama", tied=False),
    "t5": t5.t5,
}
ENCODERS: dict[str, Callable[[Settings], Encoder]] = {
    "bert": bert.bert,
    "camembert": bert.roberta,
    "distilbert": bert.distilbert,
    "modernbert": modernbert.modernbert,
    "mpnet": bert.mpnet,
    "nomic_bert": nomic_bert.nomic_bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}


def encoder_family(config: Mapping[str, Any]) -> Callable[[Settings], Encoder] | None:
    """The function that reads this config, if it is that of a native encoder."""
    model_type = str(config.get("model_type"))
    if model_type == "gemma3_text" and config.get("use_bidirectional_attention"):
        return gemma3.bidirectional_gemma3
    return ENCODERS.get(model_type)
