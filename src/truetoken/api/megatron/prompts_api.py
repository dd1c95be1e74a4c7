"""PUT /api, Megatron's own format: lists with an item for each prompt."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from truetoken.api.common.body import NOT_BOOLEAN, Body, Integer, Salt, Strings
from truetoken.api.common.logprobs import FLOOR
from truetoken.errors import InvalidRequestError
from truetoken.service import Call, Choice, Options, PromptInput, Service, checks, field_names
from truetoken.text.token_texts import TokenTexts
from truetoken.text.truncation import AddedSpecialTokens

_DEFAULTS = Options(max_tokens=64)
_FIELD_NAMES = {
    "max_tokens": "tokens_to_generate",
    "prompt": "prompts",
    "prompt_logprobs": "logprobs",
    "seed": "random_seed",
    "stop_token_ids": "stop_token",
}
_MAX_PROMPTS = 128


class MegatronApiRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompts": ["Once upon"], "tokens_to_generate": 8}]}
    )
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "max_len": (),
        "sentences": (),
        "beam_width": (),
        "length_penalty": (1, "1"),
        "top_p_decay": (0, "0"),
        "top_p_bound": (0, "0"),
        "prevent_newline_after_colon": (False,),
        "debug_fname": (),
        "no_log": (True, False),  # prompts are never logged
    }

    model: Any = Field(None, description="Not read.")
    prompts: Strings
    tokens_to_generate: Annotated[int | None, Field(ge=0), NOT_BOOLEAN] = Field(
        None, description="64; 0 scores the prompts."
    )
    logprobs: bool = Field(
        False, description="Of the prompt and the output. An encoder-decoder model refuses it."
    )
    temperature: Annotated[float | None, Field(gt=0, le=100), NOT_BOOLEAN] = Field(
        None, description="Above 0 and up to 100. Greedy is top_k: 1."
    )
    top_k: Annotated[int | None, Field(ge=0, le=1000), NOT_BOOLEAN] = Field(
        None, description="Up to 1,000; 0 is off. Give this or top_p."
    )
    top_p: Annotated[float | None, Field(ge=0, le=1), NOT_BOOLEAN] = Field(
        None, description="0 is off."
    )
    random_seed: Annotated[int | None, Field(ge=0), NOT_BOOLEAN] = Field(
        None, description="Repeats a sample exactly."
    )
    add_BOS: bool = Field(
        False, description="Starts each prompt with one BOS, or else EOS. An empty prompt needs it."
    )
    stop_on_eol: bool = Field(False, description="Ends after a line break.")
    stop_on_double_eol: bool = Field(False, description="Ends after two line breaks.")
    stop_token: Integer | None = Field(None, description="An id that ends the text, as EOS does.")
    truncate_prompt_tokens: Integer | None = Field(None, description="Keeps the last tokens.")
    cache_salt: Salt = None

    def options(self) -> Options:
        if self.tokens_to_generate == 0 and not self.logprobs:
            message = "tokens_to_generate 0 scores the prompts, and needs logprobs"
            raise InvalidRequestError(message, "logprobs")
        if self.top_k and self.top_p not in (None, 0, 1):
            raise InvalidRequestError("give top_k or top_p, not both", "top_p")
        stop = "\n" if self.stop_on_eol else "\n\n" if self.stop_on_double_eol else None
        return Options(
            max_tokens=self.tokens_to_generate,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=1.0 if self.top_p == 0 else self.top_p,
            seed=self.random_seed,
            stop=stop,
            stop_token_ids=None if self.stop_token is None else [self.stop_token],
            include_stop_str_in_output=True if stop else None,
            logprobs=0 if self.logprobs else None,
            prompt_logprobs=0 if self.logprobs else None,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
        )


async def start(service: Service, body: MegatronApiRequest) -> Call:
    options = body.options()
    with field_names(_FIELD_NAMES):
        inputs: Sequence[PromptInput] = list(checks.items("prompts", body.prompts, _MAX_PROMPTS))
        if not inputs:
            raise InvalidRequestError("prompts must not be empty", "prompts")
        if body.add_BOS:
            inputs = [await _with_bos(service, text, options) for text in body.prompts]
        return await service.start(inputs, options, _DEFAULTS)


async def _with_bos(service: Service, text: str, options: Options) -> Sequence[int]:
    """The text's ids after a BOS, or after an EOS if the model has no BOS."""
    tokenizer = service.tokenizer
    bos = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if bos is None or service.card.is_encoder_decoder:
        raise InvalidRequestError("add_BOS: this model has no token that starts a text", "add_BOS")
    most = options.truncate_prompt_tokens or 0
    ids = list((await service.tokenize(text, overflow="shorten" if most else "refuse")).ids)
    ids = ids if ids[:1] == [bos] else [bos, *ids]
    most = service.card.context_len - 1 if most == -1 else most
    return AddedSpecialTokens(before=1).cut(ids, most) if most > 0 else ids


def reply_body(
    body: MegatronApiRequest, choices: Sequence[Choice], token_texts: TokenTexts
) -> dict[str, Any]:
    """The reply's lists. An item covers prompt and output, whose first token has no logprob."""
    ids = [[*choice.prompt.ids, *(token.id for token in choice.tokens)] for choice in choices]
    lists: dict[str, Any] = {
        "text": [text + choice.text for text, choice in zip(body.prompts, choices, strict=True)],
        "tokens": ids,
        "segments": [[token_texts[i] for i in row] for row in ids],
    }
    if body.logprobs:
        lists["logprobs"] = list(map(_logprobs, choices))
    return lists


def _logprobs(choice: Choice) -> list[float]:
    scores = (*choice.prompt_scores, *(token.score for token in choice.tokens))
    return [max(score.logprob, FLOOR) for score in scores if score]
