"""vLLM's tokenizer routes, which lm-evaluation-harness also uses."""

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body, BodyReader, Objects
from truetoken.api.common.fields import ChatFields, TokenIds
from truetoken.api.common.replies import json_response, render_reply, warnings_of
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError
from truetoken.service import Chat, ServedModels, can_chat, can_tokenize

_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizeRequest(ChatFields):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Objects | None = None
    tools: Objects | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = Field(False, description="Adds token_strs, each token's text.")

    def source(self) -> str | Chat:
        if self.prompt is not None and self.messages is None:
            for name in ("tools", *ChatFields.model_fields):
                if getattr(self, name):
                    self.warnings.append(f"{name} was ignored: it needs messages, not a prompt.")
            return self.prompt
        if self.messages is not None and self.prompt is None:
            return self.chat(self.messages, self.tools)
        raise InvalidRequestError("give either prompt or messages", "prompt")


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Tokenizer")

    @routes.post("/tokenize", TokenizeRequest)
    async def tokenize(request: Request) -> Response:
        """The ids that a prompt or a chat would have."""
        body = await reader.read(request, TokenizeRequest)
        service = await models.resolve(body.model, can_chat if body.messages else can_tokenize)
        token_texts = service.completion_token_texts
        prompt = await service.tokenize(body.source(), add_special_tokens=body.add_special_tokens)
        ids = prompt.ids

        def render() -> Response:
            return json_response(
                {
                    "count": len(ids),
                    "max_model_len": service.card.context_len,
                    "tokens": ids,
                    "token_strs": [token_texts[i] for i in ids] if body.return_token_strs else None,
                    **warnings_of(body, prompt),
                }
            )

        return await render_reply(len(ids), render)

    @routes.post("/detokenize", DetokenizeRequest)
    async def detokenize(request: Request) -> Response:
        """The text of token ids, special tokens included."""
        body = await reader.read(request, DetokenizeRequest)
        service = await models.resolve(body.model, can_tokenize)
        return json_response({"prompt": await service.detokenize(body.tokens), **warnings_of(body)})

    @routes.get("/tokenizer_info", query=["model"])
    async def tokenizer_info(request: Request) -> Response:
        """The tokenizer's config, with special tokens as plain strings."""
        service = await models.resolve(request.query_params.get("model"))
        tokenizer = service.tokenizer
        # Configs say "no limit" with an integer that 64 bits cannot hold.
        config = {
            key: float(value) if isinstance(value, int) and value >= 2**63 else value
            for key, value in tokenizer.config.items()
        }
        special_tokens = dict.fromkeys(_SPECIAL_TOKEN_ROLES) | tokenizer.special_tokens
        return json_response({**config, **special_tokens, "chat_template": service.chat_template})

    return routes
