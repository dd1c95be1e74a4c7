"""A model of transformers, cut in two at its final hidden state.

Both halves run through the model's own `forward`: one pass is stopped when the backbone returns,
and the other is given a backbone that only hands back stored rows. So whatever an architecture does
to its logits (scales, soft caps, biases, further layers) is done by its own code.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.generic import ModelOutput

from truetoken.batch import Span


class Backbone(NamedTuple):
    module: torch.nn.Module
    output_type: type[ModelOutput]


class _BackboneReturned(BaseException):
    """Ends a forward pass early. No `except Exception` in a model's code may stop it."""

    def __init__(self, output: ModelOutput) -> None:
        self.output = output


class Network:
    """A model's two halves. With no `backbone`, logits stand in for hidden states."""

    def __init__(self, model: PreTrainedModel, backbone: Backbone | None = None) -> None:
        self.model = model
        self.backbone = backbone
        self.device = model.device
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self.parameter_names = frozenset(inspect.signature(model.forward).parameters)
        self._passes: list[Tensor] | None = None  # each one's hidden states, while they are wanted

    def row(self, values: Sequence[int]) -> Tensor:
        """The values as a [1, values] tensor on the model's device."""
        return torch.tensor([list(values)], dtype=torch.long, device=self.device)

    def encode(self, source: Sequence[int]) -> dict[str, Any]:
        """The inputs that a decoder's every pass needs in order to read this source."""
        ids = self.row(source)
        mask = torch.ones_like(ids)
        encoder = self.model.get_encoder()
        # After one short input, BigBird would keep to full attention for everyone's long ones.
        if callable(set_attention_type := getattr(encoder, "set_attention_type", None)):
            set_attention_type(self.model.config.attention_type)
        encoded = encoder(input_ids=ids, attention_mask=mask, return_dict=True)
        return {"encoder_outputs": encoded, "input_ids": ids, "attention_mask": mask}

    def decoder_input(self, name: str) -> str:
        """What `forward` calls the decoder's `input_ids`, `position_ids` or `attention_mask`."""
        return f"decoder_{name}" if self.is_encoder_decoder else name

    def hidden_states(self, token_ids: Sequence[int], **inputs: Any) -> tuple[Tensor, ModelOutput]:
        """Runs the backbone. Returns [tokens, width], and the output that holds the cache."""
        inputs[self.decoder_input("input_ids")] = self.row(token_ids)
        if self._passes is None:
            return self._run_backbone(inputs)
        hidden, output = self._run_backbone({**inputs, "output_hidden_states": True})
        states = dict(output).get("decoder_hidden_states") or output["hidden_states"]
        self._passes.append(torch.stack([layer[0] for layer in states]))
        return hidden, output

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collects every layer's hidden states, as [layers, tokens, hidden size] for each pass."""
        self._passes = []
        try:
            yield self._passes
        finally:
            self._passes = None

    @contextmanager
    def filling_hidden_out(self, spans: Sequence[Span]) -> Iterator[None]:
        """Fills the spans' `hidden_out` from the passes inside, which end with their tokens."""
        if all(span.hidden_out is None for span in spans):
            yield
            return
        with self.recording() as passes:
            yield
        lengths = [len(span.token_ids) for span in spans]
        parts = torch.split(torch.cat(passes, 1)[:, -sum(lengths) :], lengths, 1)
        for span, part in zip(spans, parts, strict=True):
            if span.hidden_out is not None:
                span.hidden_out[:] = part[list(span.hidden_layers)].float().cpu().numpy()

    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the head on rows of any sequences. Returns [rows, vocabulary] in float32."""
        if self.backbone is None:
            return hidden.float()
        module, output = (
            self.backbone.module,
            self.backbone.output_type(last_hidden_state=hidden[None]),
        )
        unread = torch.zeros((1, len(hidden)), dtype=torch.long, device=self.device)
        inputs: dict[str, Any] = {self.decoder_input("input_ids"): unread, "use_cache": False}
        if self.is_encoder_decoder:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=output[0])
        forward, module.forward = module.forward, lambda *args, **kwargs: output
        try:
            logits: Tensor = self.model(**inputs).logits
        finally:
            module.forward = forward
        return logits[0].float()

    def _run_backbone(self, inputs: dict[str, Any]) -> tuple[Tensor, ModelOutput]:
        if self.backbone is None:
            output = self.model(**inputs)
            return output.logits[0], output
        with self.backbone.module.register_forward_hook(_stop):
            try:
                self.model(**inputs)
            except _BackboneReturned as returned:
                return returned.output["last_hidden_state"][0], returned.output
        raise RuntimeError("the model did not call its backbone")


def find_backbone(model: PreTrainedModel, inputs: dict[str, Any]) -> Backbone | None:
    """The last module to return a `last_hidden_state` in a forward pass."""
    bodies = []

    def note(module: torch.nn.Module, args: object, output: object) -> None:
        if isinstance(output, ModelOutput) and "last_hidden_state" in output:
            bodies.append(Backbone(module, type(output)))

    hooks = [
        module.register_forward_hook(note) for module in model.modules() if module is not model
    ]
    try:
        model(**inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return bodies[-1] if bodies else None


def _stop(module: torch.nn.Module, args: object, output: ModelOutput) -> None:
    raise _BackboneReturned(output)
