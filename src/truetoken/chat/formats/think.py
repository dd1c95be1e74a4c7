"""`<think>...</think>`: Qwen, DeepSeek-R1, SmolLM3, LFM and Olmo."""

from truetoken.chat.formats.base import ReasoningFormat

_NAMES = ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3", "nemotron_v3")
FORMATS = (ReasoningFormat(names=_NAMES, opener="<think>", closer="</think>", gap="\n\n"),)
