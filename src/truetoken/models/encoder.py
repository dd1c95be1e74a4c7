"""A model that attends both ways: a stack of layers, and the heads that may follow it."""

from dataclasses import dataclass

from truetoken.kernels.program import Activation, Buffer, Floats, Program
from truetoken.models.classifier import ClassifierHead
from truetoken.models.decoder import Decoder
from truetoken.models.post_norm import PostNormStack
from truetoken.models.recorder import Recorder
from truetoken.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class MaskedHead:
    """A masked language model's head. The defaults are BERT's."""

    activation: Activation
    dense: str = "cls.predictions.transform.dense"
    dense_has_bias: bool = True
    norm: str = "cls.predictions.transform.LayerNorm"
    decoder: str = "cls.predictions.decoder"
    # The names that the decoder's bias may have. Empty if it has none.
    biases: tuple[str, ...] = ("cls.predictions.decoder.bias", "cls.predictions.bias")


@dataclass(frozen=True, kw_only=True)
class Encoder:
    # A Decoder norms before each part. Here its attention is bidirectional.
    stack: PostNormStack | Decoder
    classifier: ClassifierHead | None = None  # set if the checkpoint's class is a classifier
    masked_head: MaskedHead | None = None

    @property
    def vocab_size(self) -> int:
        return self.stack.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.stack.hidden_size

    @property
    def second_text_offset(self) -> int:
        return self.stack.second_text_offset if isinstance(self.stack, PostNormStack) else 0

    def context_limits(self) -> tuple[int, int]:
        return self.stack.context_limits()

    def has_masked_head(self, weights: Weights) -> bool:
        head = self.masked_head
        return (
            head is not None
            and weights.has(f"{head.dense}.weight")
            and (not head.biases or any(map(weights.has, head.biases)))
            and (self.stack.tied or weights.has(f"{head.decoder}.weight"))
        )

    def record(self, program: Program, weights: Weights) -> None:
        stack, head, bias = self.stack, self.masked_head, None
        kind = stack.norm if isinstance(stack, Decoder) else "layer"
        recorder = Recorder(program, program.decoder, weights, stack.norm_eps, kind)
        if head and head.biases:
            bias = recorder.floats(recorder.either(*head.biases), self.vocab_size)
        if isinstance(stack, Decoder):
            shape = self.vocab_size, self.hidden_size
            embedding = weights.table([stack.layout.embedding], *shape, bias=bias)
        else:
            embedding = stack.embedding(recorder, bias)
        states = stack.record_layers(recorder, embedding)
        if head:
            self._record_masked_head(recorder, head, states, bias)

    def _record_masked_head(
        self, recorder: Recorder, head: MaskedHead, x: Buffer, bias: Floats | None
    ) -> None:
        """Records the masked-LM head, overwriting `x`. Its decoder runs only for queried rows."""
        size = self.hidden_size
        dense = recorder.matrix({head.dense: size}, size, bias=head.dense_has_bias)
        scratch = recorder.buffer("mixed", size)
        recorder.stage.matmul(scratch, x, dense, activation=head.activation)
        recorder.norm(x, scratch, head.norm)
        names = [head.decoder, self.stack.layout.embedding]
        recorder.program.output(x, recorder.weights.table(names, self.vocab_size, size, bias=bias))
