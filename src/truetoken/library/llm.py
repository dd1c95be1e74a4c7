"""`truetoken.LLM`: the library's signatures. The modules beside this one do the work."""

import datetime
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.errors import LoadError, field_names
from truetoken.library.arrays import TokenizedCall, as_written
from truetoken.library.calls import Inputs, Lazy, LibraryCall
from truetoken.library.classification import Classification, classify_each
from truetoken.library.comparison import Comparison, compare_models
from truetoken.library.embeddings import Ranked, embed_texts, rank_documents
from truetoken.library.generation import complete, stream_parts
from truetoken.library.inputs import (
    Messages,
    TextOrIds,
    TextOrImage,
    as_chat,
    as_list,
    as_prompt,
    as_template,
    read_list,
    read_sources,
    read_texts,
    read_texts_or_images,
)
from truetoken.library.options import (
    GenerationOptions,
    ScoringOptions,
    TokenOptions,
    constraint_name,
    scoring_rules,
)
from truetoken.library.results import Completion, Score, Token
from truetoken.library.scoring import fill_masks, score_by_word, score_each_masked, score_questions
from truetoken.library.session import Session
from truetoken.library.settings import read_settings
from truetoken.library.words import WordScores
from truetoken.measure.arrays import TopK
from truetoken.measure.label_prompts import choosers_for
from truetoken.service import PromptInput, Service, checks
from truetoken.service.pooling_inputs import PoolingOptions

_Array = NDArray[np.float32]
_Spans = Sequence[tuple[int, int] | str]
_TAKE_LISTS = (
    *("generate", "chat", "score", "score_choices", "score_words", "score_masked", "fill_mask"),
    *("classify", "embed", "tokenize", "distributions", "top_k", "hidden_states"),
)


class LLM:
    """A model in this process. Any number of threads may call it, and their work is batched.

    The arguments are `truetoken serve`'s flags of the same names. `max_cache_tokens` bounds the
    default cache. `progress` shows a bar on long calls, by default in a terminal or a notebook.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        dtype: Literal["float32", "bfloat16", "int8"] = "float32",
        quantization: Literal["int8"] | None = None,
        weight_packing: bool = True,
        backend: Literal["auto", "native", "torch"] = "auto",
        device: str = "cpu",
        enforce_eager: bool | None = None,
        trust_remote_code: bool = False,
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = EngineConfig.max_num_seqs,
        max_num_batched_tokens: int | None = None,
        kv_cache_memory: int | str | None = None,
        kv_cache_dir: str | os.PathLike[str] | None = None,
        kv_cache_disk: int | str | None = None,
        max_cache_tokens: int | None = None,
        speculation: bool = True,
        draft_model: str | os.PathLike[str] | None = None,
        replicas: int | None = None,
        ray_address: str | None = None,
        chat_template: str | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_date: datetime.date | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        trust_special_tokens: bool = False,
        override_generation_config: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        with field_names({}, flags=False):
            self._engine, config, cluster = read_settings(arguments)
            self._session = Session(self._engine, config, cluster)
        weakref.finalize(self, self._session.close)  # also runs when the interpreter exits
        self._card, self._shows_progress = self._session.service().card, progress
        self._adapter: object = None  # the session's key for it
        self._base: LLM | None = None  # an adapter keeps its base from being collected

    def with_adapter(self, adapter: str | os.PathLike[str]) -> "LLM":
        """This model with a LoRA adapter: a folder or a Hugging Face name.

        The two share the weights, the cache and each batch. Closing this one closes both.
        """
        if not isinstance(adapter, str | os.PathLike):
            raise checks.refusal("adapter", "a folder or a name", adapter)
        if self._base:
            raise LoadError(f"{self._card.name} is an adapter too; call its base's with_adapter")
        with self._call().terms():
            key = self._session.add_adapter(os.fspath(adapter))
        adapted = object.__new__(type(self))
        card = self._session.service(key).card
        vars(adapted).update(vars(self), _adapter=key, _card=card, _base=self)
        weakref.finalize(adapted, self._session.remove_adapter, key)
        return adapted

    @property
    def max_model_len(self) -> int:
        """The most tokens of prompt and output together."""
        return self._card.context_len

    @property
    def fingerprint(self) -> str:
        """The server's `system_fingerprint`: it names everything that may change the bits."""
        return self._card.fingerprint

    @property
    def kind(self) -> Literal["decoder", "encoder-decoder", "masked", "encoder"]:
        """A masked model is an encoder that can also fill masks."""
        if self._card.generates:
            return "encoder-decoder" if self._card.is_encoder_decoder else "decoder"
        return "encoder" if self._card.mask_id is None else "masked"

    @property
    def takes_images(self) -> bool:
        """Whether messages, and the inputs of `classify`, may hold images."""
        return self._card.image_processor is not None

    @property
    def why_no_images(self) -> str:
        """Why a model that was made for images takes none here; otherwise empty."""
        return self._card.why_no_images

    @property
    def special_tokens(self) -> dict[str, str]:
        """Their texts by their roles, such as `bos_token` and `mask_token`."""
        tokenizer = self._service.tokenizer
        mask = {"mask_token": tokenizer.mask_token} if tokenizer.mask_token else {}
        return tokenizer.special_tokens | mask

    @property
    def chat_template(self) -> str | None:
        """The Jinja source."""
        return self._service.chat_template

    # A text is a sequence of texts too, so the overloads overlap; the first that fits is right.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: TextOrIds, *, n: None = None, **options: Unpack[GenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: TextOrIds | Iterable[TextOrIds],
        *,
        n: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]: ...
    def generate(
        self, prompt: object, *, n: int | None = None, **options: Unpack[GenerationOptions]
    ) -> Completion | list[Completion]:
        """Continues a text or token ids. A list of prompts, or `n`, gives a list of results.

        `seed` and `max_tokens` may have a value for each prompt.
        """
        read = partial(as_prompt, "prompt", options=options)
        return self._complete(read_sources("prompt", prompt), read, n, options)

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
        read = partial(as_chat, options=options)
        return self._complete(read_sources("messages", messages), read, n, options)

    def stream(
        self, prompt: TextOrIds | Messages, **options: Unpack[GenerationOptions]
    ) -> Generator[Completion, None, None]:
        """Yields parts that add up to what `generate`, or for messages `chat`, would return.

        Closing the stream, or dropping it, stops the work.
        """
        call = self._call(structured=constraint_name(options))
        return stream_parts(call, self._service, prompt, options, owner=self)

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        context: TextOrIds | Messages,
        continuations: Iterable[TextOrIds],
        **options: Unpack[ScoringOptions],
    ) -> list[Score]: ...
    @overload
    def score(
        self,
        context: Iterable[TextOrIds | Messages],
        continuations: Iterable[TextOrIds],
        **options: Unpack[ScoringOptions],
    ) -> list[list[Score]]: ...
    def score(
        self, context: object, continuations: object, **options: Unpack[ScoringOptions]
    ) -> Any:
        """How likely each continuation is after a text, token ids or messages.

        The context is read once. A list of contexts gives a list of results for each. With
        `stride` or `window`, a continuation of any length is scored in rolling windows.
        """
        contexts, items = read_sources("context", context), as_list("continuations", continuations)
        pairs = ((each, items) for each in contexts.items)
        return self._score(
            contexts._replace(items=pairs if contexts.lazy else list(pairs)), options
        )

    def score_choices(
        self,
        questions: Iterable[tuple[TextOrIds | Messages, Iterable[TextOrIds]]],
        **options: Unpack[ScoringOptions],
    ) -> list[list[Score]]:
        """As `score`, for many pairs of a context and its own continuations, in one batch."""
        results: list[list[Score]] = self._score(read_list("questions", questions), options)
        return results

    @overload
    def score_words(  # type: ignore[overload-overlap]
        self,
        text: str,
        *,
        context: TextOrIds | Messages | Iterable[TextOrIds | Messages] | None = None,
        spans: _Spans | Iterable[_Spans | None] | None = None,
        correct_spaces: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> WordScores: ...
    @overload
    def score_words(
        self,
        text: Iterable[str],
        *,
        context: TextOrIds | Messages | Iterable[TextOrIds | Messages] | None = None,
        spans: _Spans | Iterable[_Spans | None] | None = None,
        correct_spaces: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> list[WordScores]: ...
    def score_words(
        self,
        text: object,
        *,
        context: TextOrIds | Messages | Iterable[TextOrIds | Messages] | None = None,
        spans: _Spans | Iterable[_Spans | None] | None = None,
        correct_spaces: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> Any:
        """Each word's logprob and place, in a text of any length. A list gives a list.

        A word is what stands between whitespace, or one of `spans`: pairs of offsets, or pieces of
        the text. A `context` is read and not scored. With a list of texts, `spans` has an item for
        each, and so may `context`. `correct_spaces` gives the probability of the space before a
        word to the word that this space ends.
        """
        rules, texts = scoring_rules(options, is_itemized=True), read_texts("text", text)
        own: dict[str, Any] = {"context": context, "spans": spans, "correct_spaces": correct_spaces}
        return score_by_word(self._call(), self._service, texts, rules, options, **own)

    @overload
    def score_masked(  # type: ignore[overload-overlap]
        self, texts: str, *, within_word: bool = False, **options: Unpack[TokenOptions]
    ) -> Score: ...
    @overload
    def score_masked(
        self, texts: Iterable[str], *, within_word: bool = False, **options: Unpack[TokenOptions]
    ) -> list[Score]: ...
    def score_masked(
        self, texts: object, *, within_word: bool = False, **options: Unpack[TokenOptions]
    ) -> Any:
        """A masked model's pseudo-log-likelihood of a text, as `.logprob`. A list gives a list.

        Each token is masked alone. `within_word` also masks the later tokens of its word.
        """
        rules = scoring_rules(options, TokenOptions, within_word=within_word)
        return score_each_masked(self._call(), self._service, read_texts("texts", texts), rules)

    @overload
    def fill_mask(  # type: ignore[overload-overlap]
        self, text: str, *, top_k: int | None = None, candidates: Iterable[str] | None = None
    ) -> list[list[Token]]: ...
    @overload
    def fill_mask(
        self,
        text: Iterable[str],
        *,
        top_k: int | None = None,
        candidates: Iterable[str] | None = None,
    ) -> list[list[list[Token]]]: ...
    def fill_mask(
        self, text: object, *, top_k: int | None = None, candidates: Iterable[str] | None = None
    ) -> Any:
        """For each mask in a text, the 5 or `top_k` likeliest tokens. A list gives a list.

        With `candidates`, words of one token each, it gives those, in their order.
        """
        return fill_masks(self._call(), self._service, read_texts("text", text), top_k, candidates)

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        texts: TextOrImage,
        labels: Iterable[str],
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | float | str | None = None,
        separate_labels: bool = True,
        start_token: str | int | bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Classification: ...
    @overload
    def classify(
        self,
        texts: Iterable[TextOrImage],
        labels: Iterable[str],
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | float | str | None = None,
        separate_labels: bool = True,
        start_token: str | int | bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Classification]: ...
    def classify(
        self,
        texts: object,
        labels: Iterable[str],
        *,
        prompt: str | Messages | None = None,
        normalize: Literal["tokens", "characters"] | None = None,
        calibrate: bool | float | str | None = None,
        separate_labels: bool = True,
        start_token: str | int | bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Each text's or image's probabilities over the labels, which are scored after a prompt.

        Your own `prompt` is a text or messages, with `{text}` and optionally `{labels}` in it.
        `normalize` divides a label's logprob by its length. `calibrate` divides out what the model
        says of "N/A" or of the text given; a number from 0 to 1 takes out that share. Left out, it
        is 0.5 for the default prompt, and 0 for your own.

        An image is a path, a file or its bytes, or Pillow's. If the model takes images, so is a
        text that names an image's file, unless your prompt has `{text}`. A prompt for images has
        `{image}` in place of that, and they are calibrated by a blank image.
        """
        names = as_list("labels", labels)
        choosers = choosers_for(
            names,
            as_template("prompt", prompt),
            normalize=normalize,
            calibrate=calibrate,
            separate_labels=separate_labels,
            template_kwargs=chat_template_kwargs,
        )
        inputs = read_texts_or_images("texts", texts)
        return classify_each(self._call(), self._service, inputs, names, choosers, start_token)

    def compare(
        self,
        other: "LLM",
        texts: str | Iterable[str],
        *,
        window: int | None = None,
        stride: int | None = None,
        start_token: str | int | bool | None = None,
        differences: int = 10,
        separator: str = "\n\n",
    ) -> Comparison:
        """How far another model's predictions are from this one's, over a text of any length.

        Several texts are joined by `separator`. `differences` is how many of the largest to keep.
        """
        if not isinstance(other, LLM):
            raise checks.refusal("other", "an LLM", other)
        models = (self._service, self._engine), (other._service, other._engine)
        rules = {"window": window, "stride": stride, "start_token": start_token}
        return compare_models(
            self._call(), models, texts, separator, num_differences=differences, **rules
        )

    def embed(
        self,
        texts: str | Iterable[TextOrIds],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] | None = None,
        add_special_tokens: bool | None = None,
    ) -> _Array:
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
        call, inputs = self._call(input="texts"), read_texts("texts", texts)
        vectors: _Array = embed_texts(call, self._service, inputs, options)
        return vectors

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
        return rank_documents(self._call(), self._service, query, items, top_n, options)

    @overload
    def tokenize(  # type: ignore[overload-overlap]
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        add_generation_prompt: bool | None = None,
    ) -> list[int]: ...
    @overload
    def tokenize(
        self,
        prompt: Iterable[str | Messages],
        *,
        add_special_tokens: bool | None = None,
        add_generation_prompt: bool | None = None,
    ) -> list[list[int]]: ...
    def tokenize(
        self,
        prompt: object,
        *,
        add_special_tokens: bool | None = None,
        add_generation_prompt: bool | None = None,
    ) -> Any:
        """The ids that a text or messages have as a prompt. A list gives a list of them.

        By default, messages open the assistant's turn unless they end with one.
        """
        return self._tokenized(prompt, add_special_tokens, add_generation_prompt).ids()

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of token ids, with that of special tokens."""
        with self._call(tokens="ids").terms():
            return self._session.run(self._service.detokenize(as_list("ids", ids)))

    def render_chat(
        self,
        messages: str | Messages,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that the chat template writes for these messages."""
        given = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        with self._call().terms():
            return self._service.prompt_reader.render(as_written(as_chat(messages, given)))

    @overload
    def distributions(  # type: ignore[overload-overlap]
        self,
        prompt: TextOrIds | Messages,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> _Array: ...
    @overload
    def distributions(
        self,
        prompt: Iterable[TextOrIds | Messages],
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[_Array]: ...
    def distributions(
        self,
        prompt: object,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> Any:
        """[tokens, vocabulary] logprobs. Row i is what follows token i of `tokenize(prompt)`."""
        return self._tokenized(prompt, add_special_tokens).distributions(temperature)

    @overload
    def top_k(  # type: ignore[overload-overlap]
        self,
        prompt: TextOrIds | Messages,
        k: int,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> TopK: ...
    @overload
    def top_k(
        self,
        prompt: Iterable[TextOrIds | Messages],
        k: int,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[TopK]: ...
    def top_k(
        self,
        prompt: object,
        k: int,
        *,
        temperature: float | None = None,
        add_special_tokens: bool | None = None,
    ) -> Any:
        """The k best of each row of `distributions`, as `.ids` and `.logprobs`."""
        return self._tokenized(prompt, add_special_tokens).top_k(k, temperature)

    @overload
    def hidden_states(  # type: ignore[overload-overlap]
        self,
        prompt: TextOrIds | Messages,
        layers: int | Iterable[int] | None = None,
        *,
        add_special_tokens: bool | None = None,
    ) -> _Array: ...
    @overload
    def hidden_states(
        self,
        prompt: Iterable[TextOrIds | Messages],
        layers: int | Iterable[int] | None = None,
        *,
        add_special_tokens: bool | None = None,
    ) -> list[_Array]: ...
    def hidden_states(
        self,
        prompt: object,
        layers: int | Iterable[int] | None = None,
        *,
        add_special_tokens: bool | None = None,
    ) -> Any:
        """[layers, tokens, hidden], by default for all layers; [tokens, hidden] for one number.

        As in transformers, layer 0 is the embeddings, and the last (-1) follows the final norm.
        """
        return self._tokenized(prompt, add_special_tokens).hidden_states(layers)

    def iterate(
        self,
        call: Callable[..., Any],
        inputs: Iterable[Any],
        /,
        *arguments: Any,
        return_errors: bool = False,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """Yields the result of each input, in order, from an iterator of any length.

        `call` is one of this model's methods that take a list: `iterate(llm.classify, texts,
        labels)`. With `return_errors`, an input that fails yields its error, and the rest go on.
        Closing the generator, or dropping it, stops the work.
        """
        if getattr(call, "__self__", None) is not self or call.__name__ not in _TAKE_LISTS:
            raise checks.refusal("call", "a method of this model that takes a list", call)
        results = call(Lazy(inputs, return_errors), *arguments, **options)

        def while_model_lives(_: LLM) -> Generator[Any, None, None]:
            yield from results

        return while_model_lives(self)

    def close(self) -> None:
        """Stops all work and frees the model. Calls that still wait raise GenerationError."""
        if self._base:
            self._session.remove_adapter(self._adapter)
        else:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._card.name!r}, max_model_len={self.max_model_len})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be copied or sent to another process; share it by threads")

    @property
    def _service(self) -> Service:
        return self._session.service(self._adapter)

    def _call(self, **names: str | None) -> LibraryCall:
        return LibraryCall(self._session, self._shows_progress, names)

    def _complete(
        self,
        inputs: Inputs,
        read: Callable[[Any], PromptInput],
        n: int | None,
        options: Mapping[str, Any],
    ) -> Completion | list[Completion]:
        call = self._call(structured=constraint_name(options))
        results: Completion | list[Completion] = complete(
            call, self._service, inputs, read, n, options
        )
        return results

    def _score(self, questions: Inputs, options: Mapping[str, Any]) -> Any:
        rules = scoring_rules(options)
        return score_questions(self._call(), self._service, questions, rules, options)

    def _tokenized(
        self, prompts: object, add_special_tokens: bool | None, opens_turn: bool | None = None
    ) -> TokenizedCall:
        given = {"add_special_tokens": add_special_tokens, "add_generation_prompt": opens_turn}
        return TokenizedCall(self._call(), self._service, prompts, given)
