"""Each family turns its config.json into a description. Defaults are those of transformers."""

from collections.abc import Callable

from truetoken.models.decoder import Decoder
from truetoken.models.families import gemma3, gpt2, gpt_neox, llama, mistral, phi3, qwen, t5
from truetoken.models.settings import Settings

# By config.json's model_type.
FAMILIES: dict[str, Callable[[Settings], Decoder | t5.T5]] = {
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3_text,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "t5": t5.t5,
}
