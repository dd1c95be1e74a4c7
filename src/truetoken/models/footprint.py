"""The memory that one sequence takes in the cache, from a model's description alone."""

from dataclasses import dataclass

from truetoken.models.decoder import Decoder
from truetoken.models.encoder import Encoder
from truetoken.models.families.t5 import T5
from truetoken.models.layers.attention import Attention
from truetoken.models.layers.delta_net import DeltaNet
from truetoken.models.layers.short_conv import ShortConv

_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Footprint:
    context: int  # the default
    token_bytes: int
    fixed_bytes: int  # full windows and recurrent states


def footprint(model: Decoder | T5 | Encoder) -> Footprint | None:
    """The cache that one sequence of the model takes, or None if the model keeps no cache."""
    if isinstance(model, T5):
        floats = 2 * model.num_decoder_layers * model.num_heads * model.head_size
        return Footprint(model.context_limits()[0], (floats + model.hidden_size) * _FLOAT_BYTES, 0)
    if isinstance(model, Encoder):
        return None
    # Each token's last hidden state is kept too, for scoring a cached prompt.
    context, per_token, fixed = model.context_limits()[0], model.hidden_size, 0
    for mixer, _ in model.layers:
        match mixer:
            case Attention(kv_of=None):
                floats = 2 * mixer.num_kv_heads * mixer.head_size
                if mixer.window and mixer.window < context:
                    fixed += floats * mixer.window
                else:
                    per_token += floats
            case Attention():
                pass  # it reads another layer's keys and values
            case DeltaNet():
                values = mixer.num_value_heads * mixer.value_size
                convolved = 2 * mixer.num_key_heads * mixer.key_size + values
                fixed += values * mixer.key_size + convolved * (mixer.num_taps - 1)
            case ShortConv():
                fixed += model.hidden_size * (mixer.num_taps - 1)
            case _:
                raise NotImplementedError(f"the cache of {type(mixer).__name__} is not counted")
    return Footprint(context, per_token * _FLOAT_BYTES, fixed * _FLOAT_BYTES)
