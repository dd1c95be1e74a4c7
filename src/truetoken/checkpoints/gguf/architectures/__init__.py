"""Each function undoes what llama.cpp's converter does to one family, and returns its config.

The converter does not write every setting. A missing one takes the value of the family's published
models: their activation, router and scaling of attention scores, no window in later Mistrals, Qwen
and SmolLM3, and full attention in every sixth layer of Gemma 3.
"""

from collections.abc import Callable

from truetoken.checkpoints.gguf.architectures import bert, gemma, gpt, lfm, llama, qwen, t5
from truetoken.checkpoints.gguf.translation import Config, Translation

# By general.architecture.
ARCHITECTURES: dict[str, Callable[[Translation], Config]] = {
    "bert": bert.bert,
    "gemma-embedding": gemma.embedding_gemma,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": llama.gpt_oss,
    "gpt2": gpt.gpt2,
    "gptneox": gpt.gpt_neox,
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "lfm2": lfm.lfm2,
    "lfm2moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "modern-bert": bert.modernbert,
    "nomic-bert": bert.nomic_bert,
    "olmo2": llama.olmo2,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5_moe,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3vl": qwen.qwen3_vl,
    "qwen3vlmoe": qwen.qwen3_vl_moe,
    "smollm3": llama.smollm3,
    "t5": t5.t5,
}
