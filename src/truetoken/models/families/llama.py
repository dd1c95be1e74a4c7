"""Llama, Llama 3 and SmolLM2."""

from truetoken.models.decoder import Decoder
from truetoken.models.families.common import layer_range, read_attention, read_decoder, read_mlp
from truetoken.models.settings import Settings


def llama(config: Settings) -> Decoder:
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    mlp = read_mlp(config, bias=config.flag("mlp_bias", False))
    return read_decoder(config, [attention for _ in layer_range(config)], mlp)
