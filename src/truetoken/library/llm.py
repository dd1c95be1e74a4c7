"""`truetoken.LLM`."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NoReturn, Self, Unpack, overload

from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.errors import InvalidRequestError
from truetoken.library.arguments import (
    GenerationOptions,
    Messages,
    ScoringOptions,
    as_list,
    in_library_terms,
    read_chats,
    read_inputs,
    scoring_options,
    service_options,
)
from truetoken.library.batches import generate_all, score_all
from truetoken.library.progress import Progress
from truetoken.library.results import Completion, Score, completion_of, score_of
from truetoken.library.session import Session
from truetoken.service import Chat, Options, PromptInput, ServiceConfig, checks

Prompt = str | Sequence[int]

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
        dtype: Literal["float32", "bfloat16"] = "float32",
        quantization: Literal["int8"] | None = None,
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
        trust_special_tokens: bool = False,
        progress: bool | None = None,
    ) -> None:
        engine = checks.engine_config(locals())
        if chat_template is not None and "{" not in str(chat_template):
            message = "chat_template must be the Jinja source itself, not a file's name"
            raise InvalidRequestError(message, "chat_template")
        config = ServiceConfig(
            chat_template=chat_template,
            trust_special_tokens=checks.boolean("trust_special_tokens", trust_special_tokens),
        )
        with in_library_terms():
            self._session = Session(engine, config)
        weakref.finalize(self, self._session.close)  # also runs when the interpreter exits
        self._card, self._tokenizer = self._session.service.card, self._session.service.tokenizer
        self._shows_progress = progress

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
        with in_library_terms(options):
            parts = self._session.stream(inputs[0], asked, _fallback(inputs, asked))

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

        The context is read once. A list of contexts gives a list of results for each.
        """
        asked = scoring_options(options)
        contexts, is_single = read_inputs("context", context, options)
        items = as_list("continuations", continuations)
        with self._progress(len(contexts) * len(items), "score") as bar, in_library_terms():
            found = self._session.run(
                lambda service: score_all(
                    service, contexts if items else [], items, asked, bar.advance
                ),
                bar.show,
            )
        results = iter(found)
        rows = [[score_of(x, next(results), self._tokenizer) for x in items] for _ in contexts]
        return rows[0] if is_single else rows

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
        with self._progress(len(inputs), "prompt") as bar, in_library_terms(options):
            choices = self._session.run(
                lambda service: generate_all(service, inputs, asked, fallback, bar.advance),
                bar.show,
            )
        results = [completion_of(choice, self._tokenizer) for choice in choices]
        return results[0] if is_single and n is None else results

    def _progress(self, total: int, unit: str) -> "closing[Progress]":
        return closing(Progress(total, unit, self._shows_progress))


def _fallback(inputs: Sequence[PromptInput], options: Options) -> Options:
    ends_by_itself = options.structured or all(isinstance(source, Chat) for source in inputs)
    return Options() if ends_by_itself else Options(max_tokens=_COMPLETION_TOKENS)
