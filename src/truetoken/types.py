"""The values that pass between the front ends and the engine. All are picklable."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Finish(Enum):
    """Why a sequence ended. Where several causes hold, the first one listed is the reason."""

    EOS_TOKEN = "EOS_TOKEN"
    STOP_SEQUENCE = "STOP_SEQUENCE"
    MAX_TOKENS = "MAX_TOKENS"  # the caller's limit
    TOKEN_LIMIT = "TOKEN_LIMIT"  # the model's context
    TIME_LIMIT = "TIME_LIMIT"
    CANCELLED = "CANCELLED"
    ERROR = "ERROR"

    @property
    def reason(self) -> Literal["stop", "length", "abort", "error"]:
        """The coarser name that OpenAI's replies and vLLM's metrics use."""
        match self:
            case Finish.EOS_TOKEN | Finish.STOP_SEQUENCE:
                return "stop"
            case Finish.CANCELLED:
                return "abort"
        return "error" if self is Finish.ERROR else "length"


@dataclass(frozen=True, kw_only=True)
class LengthPenalty:
    """After n > start_index tokens, EOS logit x gains |x| * (factor ** (n - start_index) - 1)."""

    start_index: int
    decay_factor: float


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is chosen. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    repetition_penalty_scope: Literal["all", "output"] = "all"
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = -1  # the three penalties count only so many of the last tokens, or all
    length_penalty: LengthPenalty | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    # A sequence's last id is banned wherever the output ends with the ids before it.
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    banned_first_ids: tuple[int, ...] = ()  # for the first token that is sampled

    # A call's sequences share one Sampling, and with it the tables below.
    def build_tables(self) -> None:
        """Builds the ban trie now, so that the engine's thread does not have to.

        The tables are pickled with the fields.
        """
        _ = self.id_range, self._bans

    @cached_property
    def id_range(self) -> tuple[int, int]:
        """The lowest and the highest of 0 and the token ids that the fields name."""
        biased = (token_id for token_id, _ in self.logit_bias)
        banned = chain(self.banned_first_ids, *self.banned_sequences)
        named = {0, *biased, *(self.allowed_token_ids or ()), *banned}
        return min(named), max(named)

    def banned_after(self, output: Sequence[int]) -> list[int]:
        """The tokens that would complete a banned sequence."""
        children, endings = self._bans
        node, banned = 0, list(endings.get(0, ()))
        for token_id in reversed(output):
            if not (node := children.get((node, token_id), 0)):
                break
            banned += endings.get(node, ())
        return banned

    @cached_property
    def _bans(self) -> tuple[dict[tuple[int, int], int], dict[int, list[int]]]:
        """A trie of what comes before each last id, read backwards: its edges, and those ids."""
        children: dict[tuple[int, int], int] = {}
        endings: dict[int, list[int]] = {}
        for *before, last in self.banned_sequences:
            node = 0
            for token_id in reversed(before):
                node = children.setdefault((node, token_id), len(children) + 1)
            endings.setdefault(node, []).append(last)
        return children, endings


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a sequence ends."""

    max_tokens: int | None = None  # the caller's own limit; the context sets another
    min_tokens: int = 0
    max_time_s: float | None = None  # counted from submission
    strings: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_in_output: bool = False

    @cached_property
    def id_set(self) -> frozenset[int]:
        """`token_ids`, built once for the sequences that share this Stopping."""
        return frozenset(self.token_ids)

    @cached_property
    def id_range(self) -> tuple[int, int]:
        return min(self.token_ids, default=0), max(self.token_ids, default=0)


@dataclass(frozen=True, kw_only=True)
class Logprobs:
    """Which scores to report. None is off; a number is how many alternatives each token gets."""

    output: int | None = None
    prompt: int | None = None
    prompt_start: int = 0  # earlier prompt tokens are not scored
    token_ids: tuple[int, ...] = ()  # reported beside each scored token, whatever their rank
    processed: bool = False  # output scores come from the distribution that was sampled
    entropy: bool = False  # each score has its distribution's entropy
    temperature: float = 1.0  # divides the logits behind prompt scores and distributions
    # From this prompt token on, every logprob of the token that follows. An encoder-decoder's
    # tokens are its start token and `target_ids`.
    distributions_from: int | None = None


class GrammarPart(NamedTuple):
    """A schema, regex or grammar as the caller wrote it, unchecked."""

    kind: Literal["schema", "regex", "grammar", "lark"]  # a grammar is Lark or GBNF
    text: str
    name: str  # what an error calls it
    param: str
    warnings: tuple[str, ...] = ()  # name what is not enforced
    fallback: "GrammarPart | None" = None  # a laxer one, in case this one cannot be compiled


class ReasoningBudget(NamedTuple):
    """After so many tokens, an output that began with `opener` must go on with its `closer`."""

    num_tokens: int
    opener: str
    closer: str


@dataclass(frozen=True, kw_only=True)
class Grammar:
    """The texts that an output may be. Each engine compiles it for itself."""

    lark: str  # in llguidance's dialect; `@part0` stands for `parts[0]`
    parts: tuple[GrammarPart, ...] = ()
    characters: str = ""  # the vocabulary must be able to write each of these
    marker_ids: frozenset[int] = frozenset()  # special tokens that count as their text
    prefill: str = ""  # the start of the text, which the prompt already holds
    budget: ReasoningBudget | None = None
    param: str  # the field that asked for it
    # Once the sandbox has passed the grammar, these take the place of `lark` and `parts`.
    source: str = ""
    warnings: tuple[str, ...] = ()


class ReasoningMarkers(NamedTuple):
    """Where a reply's reasoning lies, and so where its answer begins."""

    opener: str
    closer: str
    is_open: bool  # the prompt has written the opener
    gap: str = ""  # the line breaks that may lie between the closer and the answer
    # If every part of a reply has a header: how one may begin, and how it ends. The header of the
    # reasoning ends with `opener`.
    header_starts: tuple[str, ...] = ()
    header_end: str = ""


class Pooled(NamedTuple):
    """Asks for the prompt's one vector: its embedding, or a classifier's logits."""

    num_skipped: int = 0  # the first tokens are read, but their states are not pooled
    second_text_at: int | None = None  # from here on, tokens are of an encoder's second type


@dataclass(frozen=True)
class PromptImage:
    """An image that has been checked. It travels as its file, which is smaller than its views."""

    digest: bytes  # the SHA-256 of its size and its upright RGB pixels
    file: bytes = field(compare=False, repr=False)


class PlacedView(NamedTuple):
    """The rows of a prompt that hold one view of an image: the whole of it, or a tile."""

    start: int
    grid: tuple[int, int]  # its columns and its rows
    image: PromptImage
    number: int  # among the image's views

    @property
    def num_rows(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.num_rows


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence, validated and complete. Its deltas are a function of these fields."""

    call_id: str  # shared by the sequences of one API call; calls take turns
    prompt_ids: tuple[int, ...]
    views: tuple[PlacedView, ...] = ()  # in order; the ids of their rows only hold their places
    seed: int  # 0 <= seed < 2**64
    choice: int = 0  # its number among the choices of its prompt
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    logprobs: Logprobs = Logprobs()
    grammar: Grammar | None = None
    skip_special_tokens: bool = True
    marker_ids: frozenset[int] = frozenset()  # special tokens that a reply's parser needs as text
    reasoning: ReasoningMarkers | None = None  # stop strings wait for the answer
    # The output opens a text (a chat reply, a decoder's answer) and does not continue the prompt,
    # so a SentencePiece dummy space in front of it is dropped.
    starts_text: bool = False
    cache_salt: str | None = None
    adapter: str | None = None  # an AdapterCard's id
    # Encoder-decoder models only: tokens fed to the decoder, which `logprobs.prompt` then scores.
    target_ids: tuple[int, ...] = ()
    # Rising layers whose hidden states are wanted for the prompt: 0 is the embeddings, and
    # `ModelCard.num_layers` follows the final norm.
    hidden_layers: tuple[int, ...] = ()
    pooled: Pooled | None = None  # excludes `hidden_layers`
    # Masked language models only: pairs of a position in `prompt_ids` and a token to score there.
    # `logprobs.prompt` then scores these pairs in place of the prompt's tokens.
    masked: tuple[tuple[int, int], ...] = ()


class Alternative(NamedTuple):
    id: int
    logprob: float  # may be minus infinity
    rank: int  # from 1; ties go to the lower id


class TokenScore(NamedTuple):
    """What the model thought of one token, and of the others that could have stood there."""

    logprob: float
    rank: int
    top: tuple[Alternative, ...] = ()  # the likeliest, best first; may hold the token itself
    listed: tuple[Alternative, ...] = ()  # `Logprobs.token_ids`, in that order
    entropy: float | None = None  # in nats


class OutputToken(NamedTuple):
    id: int
    bytes: bytes
    offset: int  # in characters of the sequence's text
    score: TokenScore | None


@dataclass(frozen=True, kw_only=True)
class Times:
    """How long a sequence took. Times are no part of a reply, so any two compare equal."""

    queued_s: float = field(compare=False)  # from submission to its first step
    prefill_s: float = field(compare=False)  # from then until its prompt was prefilled
    inference_s: float = field(compare=False)  # from its first step to its end


class Delta(NamedTuple):
    """What is new in a sequence. Its deltas add up to its reply, and the last has a `finish`."""

    text: str = ""
    tokens: tuple[OutputToken, ...] = ()
    # First delta only: an item for each prompt (or target) token, None where it has no score.
    # With `Request.masked`, an item for each of its pairs instead.
    # Empty if none were asked for, or if the sequence was cut off before its prompt was read.
    prompt_scores: tuple[TokenScore | None, ...] = ()
    cached_tokens: int = 0  # first delta only
    disk_tokens: int = 0  # first delta only: those of the cached ones that came from the disk
    finish: Finish | None = None
    stop_reason: str | int | None = None
    error: str | None = None  # set with Finish.ERROR
    is_callers_error: bool = False  # the request's own grammar or options left no token to choose
    times: Times | None = None  # last delta only, and only if the prompt was prefilled
    # First delta only, where asked for: [positions, vocabulary] and [layers, positions, hidden].
    distributions: "NDArray[np.float32] | None" = None
    hidden_states: "NDArray[np.float32] | None" = None
    pooled: "NDArray[np.float32] | None" = None  # first delta only, where asked for


def add_deltas(deltas: Sequence[Delta]) -> Delta:
    """The sum of one sequence's consecutive deltas."""
    if len(deltas) == 1:
        return deltas[0]
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=tuple(chain.from_iterable(delta.tokens for delta in deltas)),
        prompt_scores=deltas[0].prompt_scores,
        cached_tokens=deltas[0].cached_tokens,
        disk_tokens=deltas[0].disk_tokens,
        distributions=deltas[0].distributions,
        hidden_states=deltas[0].hidden_states,
        pooled=deltas[0].pooled,
    )


@dataclass(kw_only=True)
class EngineStats:
    """An engine's gauges, and its totals since it started. Those of several engines add up."""

    num_running: int = 0
    num_waiting: int = 0
    num_blocks: int = 0
    num_free_blocks: int = 0  # held by no sequence, though they may keep a cached prefix
    # The tokens of the longest prompt that is being read: so far, and in all.
    longest_prefill_done: int = 0
    longest_prefill_total: int = 0
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0  # of the sequences admitted, cached or not
    cached_tokens: int = 0
    prefill_tokens: int = 0  # rows computed to read prompts, or to resume after a preemption
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    # A step's time is divided between these two by its rows.
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


GAUGES = (
    *("num_running", "num_waiting", "num_blocks", "num_free_blocks"),
    *("longest_prefill_done", "longest_prefill_total"),
)


class Generation(Protocol):
    """The running sequences of one call."""

    def __aiter__(self) -> AsyncIterator[dict[int, Delta]]:
        """Yields the deltas since the last read, by index of request, until all have finished.

        Raises EngineDeadError if the engine stops first.
        """

    def cancel(self) -> None:
        """Frees whatever still runs; those sequences finish as CANCELLED. Safe to call again."""


class EngineClient(Protocol):
    """All that the service sees of an engine, be it local or spread over replicas."""

    @property
    def healthy(self) -> bool: ...

    async def stats(self) -> EngineStats:
        """A snapshot, as of the latest step."""

    async def submit(self, requests: Sequence[Request]) -> Generation:
        """Accepts every request or none.

        Raises OverloadedError, EngineDeadError, or InvalidRequestError for a grammar that cannot
        be enforced.
        """
