"""`truetoken.LLM`."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NoReturn, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.errors import InvalidRequestError, TruetokenWarning, field_names
from truetoken.library.arguments import (
    GenerationOptions,
    Messages,
    ScoringOptions,
    ScoringRules,
    WordOptions,
    as_list,
    in_library_terms,
    read_chats,
    read_inputs,
    read_questions,
    read_texts,
    scoring_rules,
    service_options,
)
from truetoken.library.batches import Question, generate_all, ids_of, score_all
from truetoken.library.classification import Classification, Classifier
from truetoken.library.embeddings import Ranked, embed_all, rerank_all
from truetoken.library.progress import Progress
from truetoken.library.results import Completion, Score, completion_of
from truetoken.library.session import Session
from truetoken.library.words import WordScorer, WordScores
from truetoken.service import Chat, Options, PromptInput, Service, ServiceConfig, arrays, checks
from truetoken.service.continuations import Ids
from truetoken.service.pooling_inputs import PoolingOptions

T = TypeVar("T")
Prompt = str | Sequence[int]

_MAX_WARNINGS = 5  # of one call
_COMPLETION_TOKENS = 256  # a base model may never end its text


class LLM:
    """A model in this process. Any number of threads may call it, and their work is batched.

    The arguments are `truetoken serve`'s flags of the same names.
    `progress` shows a bar on long calls, by default only in a terminal or a notebook.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        dtype: Literal["float32", "bfloat16", "int8"] = "float32",
        quantization: Literal["int8"] | None = None,
        weight_packing: bool = True,
        backend: Literal["auto", "native", "torch"] = "auto",
        device: str = "cpu",
        trust_remote_code: bool = False,
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = EngineConfig.max_num_seqs,
        kv_cache_memory: int | str | None = None,
        speculation: bool = True,
        draft_model: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        trust_special_tokens: bool = False,
        override_generation_config: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> None:
        engine = checks.engine_config(locals())
        if chat_template is not None and "{" not in str(chat_template):
            message = "chat_template must be the Jinja source itself, not a file's name"
            raise InvalidRequestError(message, "chat_template")
        if not isinstance(override_generation_config, Mapping | None):
            raise checks.refusal("override_generation_config", "a dict", override_generation_config)
        config = ServiceConfig(
            override_generation_config=dict(override_generation_config or {}),
            chat_template=chat_template,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
            trust_special_tokens=checks.boolean("trust_special_tokens", trust_special_tokens),
        )
        with in_library_terms():
            self._session = Session(engine, config)
        weakref.finalize(self, self._session.close)  # also runs when the interpreter exits
        self._card, self._tokenizer = self._session.service.card, self._session.service.tokenizer
        self._shows_progress = progress
        self._base: LLM | None = None  # an adapter keeps its base from being collected

    def with_adapter(self, adapter: str | os.PathLike[str]) -> "LLM":
        """This model with a LoRA adapter: a folder or a Hugging Face name.

        The two share the weights, the cache and each batch. Closing this one closes both.
        """
        if not isinstance(adapter, str | os.PathLike):
            raise checks.refusal("adapter", "a folder or a name", adapter)
        adapted = object.__new__(type(self))
        with in_library_terms():
            session = self._session.with_adapter(os.fspath(adapter))
        vars(adapted).update(vars(self), _session=session, _card=session.service.card, _base=self)
        return adapted

    @property
    def max_model_len(self) -> int:
        """The most tokens of prompt and output together."""
        return self._card.context_len

    @property
    def fingerprint(self) -> str:
        """The server's `system_fingerprint`: it names everything that may change the bits."""
        return self._card.fingerprint

    # A text is a sequence of texts too, so the overloads overlap; the first that fits is right.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: None = None, **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        *,
        n: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]: ...
    def generate(
        self, prompt: object, *, n: int | None = None, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]:
        """Continues a text or token ids. A list of prompts, or `n`, gives a list of results."""
        return self._generate(*read_inputs("prompt", prompt, options), n, options)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: str | Messages, *, n: None = None, **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Messages | Iterable[str | Messages],
        *,
        n: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]: ...
    def chat(
        self, messages: object, *, n: int | None = None, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]:
        """Replies to messages or to a user's text. A list of chats, or `n`, gives a list."""
        return self._generate(*read_chats(messages, options), n, options)

    def stream(
        self, prompt: Prompt | Messages, **options: Unpack[GenerationOptions]
    ) -> Generator[Completion, None, None]:
        """Yields parts that add up to what `generate`, or for messages `chat`, would return.

        Closing the stream, or dropping it, stops the work.
        """
        inputs, is_single = read_inputs("prompt", prompt, options)
        if not is_single:
            raise InvalidRequestError("stream takes one prompt, not a list of them", "prompt")
        asked = service_options(options, None)
        found: list[str] = []
        with in_library_terms(options):
            parts = self._session.stream(inputs[0], asked, _fallback(inputs, asked), found)
        _warn(found)

        def completions() -> Generator[Completion, None, None]:
            # It refers to `self`, so the model lives as long as the stream.
            with closing(parts):
                yield None  # type: ignore[misc]  # only a started generator can clean up
                for part in parts:
                    if part.tokens or part.parts or part.finish:
                        yield completion_of(part, self._tokenizer)

        started = completions()
        next(started)
        return started

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        context: Prompt | Messages,
        continuations: Iterable[Prompt],
        **options: Unpack[ScoringOptions],
    ) -> list[Score]: ...
    @overload
    def score(
        self,
        context: Iterable[Prompt | Messages],
        continuations: Iterable[Prompt],
        **options: Unpack[ScoringOptions],
    ) -> list[list[Score]]: ...
    def score(
        self, context: object, continuations: object, **options: Unpack[ScoringOptions]
    ) -> list[Score] | list[list[Score]]:
        """How likely each continuation is after a text, token ids or messages.

        The context is read once. A list of contexts gives a list of results for each. With
        `stride` or `window`, a continuation of any length is scored in rolling windows.
        """
        rules = scoring_rules(options)
        contexts, is_single = read_inputs("context", context, options)
        items = as_list("continuations", continuations)
        rows = self._score([(context, items) for context in contexts], rules)
        return rows[0] if is_single else rows

    def score_choices(
        self,
        questions: Iterable[tuple[Prompt | Messages, Iterable[Prompt]]],
        **options: Unpack[ScoringOptions],
    ) -> list[list[Score]]:
        """As `score`, for many pairs of a context and its own continuations, in one batch."""
        return self._score(read_questions(questions, options), scoring_rules(options))

    @overload
    def score_words(  # type: ignore[overload-overlap]
        self, text: str, *, correct_spaces: bool = False, **options: Unpack[WordOptions]
    ) -> WordScores: ...
    @overload
    def score_words(
        self, text: Iterable[str], *, correct_spaces: bool = False, **options: Unpack[WordOptions]
    ) -> list[WordScores]: ...
    def score_words(
        self, text: object, *, correct_spaces: bool = False, **options: Unpack[WordOptions]
    ) -> WordScores | list[WordScores]:
        """Each word's logprob and span, in a text of any length. A list gives a list.

        The first word follows `start_token`: by default BOS, or else EOS. `correct_spaces` gives
        the probability of the space before a word to the word that this space ends.
        """
        rules = scoring_rules(options, WordOptions)
        corrects = checks.boolean("correct_spaces", correct_spaces)
        texts, is_single = read_texts("text", text)
        results = self._run(
            lambda service, bar, _: WordScorer(service).score_all(texts, rules, corrects, bar),
            Progress(len(texts), "text", self._shows_progress),
        )
        return results[0] if is_single else results

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        texts: str,
        labels: Iterable[str],
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Classification: ...
    @overload
    def classify(
        self,
        texts: Iterable[str],
        labels: Iterable[str],
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Classification]: ...
    def classify(
        self,
        texts: object,
        labels: object,
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | str = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Classification | list[Classification]:
        """Each text's probabilities over the labels, which are scored after `prompt`.

        The prompt is a text or messages, with `{text}` and optionally `{labels}` in it. `normalize`
        divides a label's logprob by its length. `calibrate` divides out what the model says of a
        content-free text: "N/A", or the one given.
        """
        classifier = Classifier(labels, prompt, normalize, calibrate, chat_template_kwargs)
        items, is_single = read_texts("texts", texts)
        extra = [] if classifier.content_free is None else [classifier.content_free]
        questions = [classifier.question(text, self._card) for text in (*items, *extra)]
        with field_names({"truncate_prompt_tokens": None}):
            rows = self._score(questions, ScoringRules(Options(), tokenize_apart=True))
        if extra:
            classifier.calibrate(rows.pop())
        results = list(map(classifier.result, items, rows))
        return results[0] if is_single else results

    def embed(
        self,
        texts: str | Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] | None = None,
        add_special_tokens: bool | None = None,
    ) -> NDArray[np.float32]:
        """A text's vector, or [texts, dimensions] for a list of texts or of lists of token ids.

        Pooling and normalising are the model's own. `prompt_name` picks one of its prompts.
        """
        options = PoolingOptions(
            prompt_name=prompt_name,
            dimensions=dimensions,
            normalize=normalize,
            truncate_prompt_tokens=truncate_prompt_tokens,
            truncation_side=truncation_side,
            add_special_tokens=add_special_tokens,
        )
        items = [texts] if isinstance(texts, str) else as_list("texts", texts)
        rows = self._run(
            lambda service, bar, _: embed_all(service, items, options, bar),
            Progress(len(items), "text", self._shows_progress),
        )
        return np.squeeze(rows, 0) if isinstance(texts, str) else rows

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Ranked]:
        """The documents by their relevance to the query, best first.

        A cross-encoder's scores are from 0 to 1, or logits without `use_activation`. An embedding
        model's are cosines.
        """
        options = PoolingOptions(
            use_activation=use_activation, truncate_prompt_tokens=truncate_prompt_tokens
        )
        items = as_list("documents", documents)
        return self._run(
            lambda service, bar, _: rerank_all(service, query, items, top_n, options, bar),
            Progress(len(items), "document", self._shows_progress),
        )

    @overload
    def tokenize(  # type: ignore[overload-overlap]
        self, prompt: str | Messages, *, add_special_tokens: bool | None = None
    ) -> list[int]: ...
    @overload
    def tokenize(
        self, prompt: Iterable[str | Messages], *, add_special_tokens: bool | None = None
    ) -> list[list[int]]: ...
    def tokenize(
        self, prompt: object, *, add_special_tokens: bool | None = None
    ) -> list[int] | list[list[int]]:
        """The ids that a text or messages have as a prompt. A list gives a list of them."""
        inputs, is_single = read_inputs("prompt", prompt, {})
        rows = self._ids_of(inputs, add_special_tokens)
        return rows[0] if is_single else rows

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of token ids, with that of special tokens."""
        with field_names({"tokens": "ids"}):
            return self._session.run(lambda service: service.detokenize(as_list("ids", ids)))

    def distributions(
        self,
        prompt: Prompt | Messages,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary] logprobs. Row i is what follows token i of `tokenize(prompt)`."""
        ids = self._one_prompt("distributions", prompt, add_special_tokens)
        with in_library_terms():
            return self._session.run(lambda s: arrays.distributions(s, ids, 0, temperature))

    def hidden_states(
        self,
        prompt: Prompt | Messages,
        layers: int | Iterable[int] | None = None,
        *,
        add_special_tokens: bool | None = None,
    ) -> NDArray[np.float32]:
        """[layers, tokens, hidden], by default for all layers; [tokens, hidden] for one number.

        As in transformers, layer 0 is the embeddings, and the last (-1) follows the final norm.
        """
        ids = self._one_prompt("hidden_states", prompt, add_special_tokens)
        chosen = list(range(self._card.num_layers + 1))
        if layers is not None:
            chosen = as_list("layers", layers if isinstance(layers, Iterable) else [layers])
        with in_library_terms():
            states = self._session.run(lambda s: arrays.hidden_states(s, ids, chosen))
        return states if isinstance(layers, Iterable | None) else np.squeeze(states, 0)

    def close(self) -> None:
        """Stops all work and frees the model. Calls that still wait raise GenerationError."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._card.name!r}, max_model_len={self.max_model_len})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be copied or sent to another process; share it by threads")

    def _generate(
        self, inputs: list[PromptInput], is_single: bool, n: int | None, options: Mapping[str, Any]
    ) -> Completion | list[Completion]:
        asked = service_options(options, n)
        fallback = _fallback(inputs, asked)
        choices = self._run(
            lambda service, *report: generate_all(service, inputs, asked, fallback, *report),
            Progress(len(inputs), "prompt", self._shows_progress),
            options,
        )
        results = [completion_of(choice, self._tokenizer) for choice in choices]
        return results[0] if is_single and n is None else results

    def _one_prompt(self, name: str, prompt: object, add_special_tokens: bool | None) -> Ids:
        inputs, is_single = read_inputs("prompt", prompt, {})
        if not is_single:
            raise InvalidRequestError(f"{name} takes one prompt, not a list of them", "prompt")
        return tuple(self._ids_of(inputs, add_special_tokens)[0])

    def _ids_of(self, inputs: Sequence[PromptInput], add_special: bool | None) -> list[list[int]]:
        found: list[str] = []
        with in_library_terms():
            rows = self._session.run(lambda service: ids_of(service, inputs, add_special, found))
        _warn(found)
        return rows

    def _score(self, questions: Sequence[Question], rules: ScoringRules) -> list[list[Score]]:
        total = sum(len(continuations) for _, continuations in questions)
        return self._run(
            lambda service, *report: score_all(service, questions, rules, *report),
            Progress(total, "score", self._shows_progress),
        )

    def _run(
        self,
        work: Callable[[Service, Progress, list[str]], Coroutine[Any, Any, T]],
        progress: Progress,
        options: Mapping[str, Any] | None = None,
    ) -> T:
        """`work` advances the bar, and adds its warnings to the list."""
        found: list[str] = []
        with closing(progress), in_library_terms(options):
            result = self._session.run(lambda s: work(s, progress, found), progress.show)
        _warn(found)
        return result


def _warn(texts: Iterable[str]) -> None:
    """Each points at the line that called the library."""
    distinct = list(dict.fromkeys(texts))
    if len(distinct) > _MAX_WARNINGS:
        distinct[_MAX_WARNINGS:] = [f"there are {len(distinct) - _MAX_WARNINGS} more warnings"]
    level = 1
    while distinct and sys._getframe(level - 1).f_code.co_filename == __file__:
        level += 1
    for text in distinct:
        warnings.warn(text, TruetokenWarning, stacklevel=level)


def _fallback(inputs: Sequence[PromptInput], options: Options) -> Options:
    ends_by_itself = options.structured or all(isinstance(source, Chat) for source in inputs)
    return Options() if ends_by_itself else Options(max_tokens=_COMPLETION_TOKENS)
