"""The playground: its page at `/`, its files under `/playground/`, and what it asks at start."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.service import ServedModels, can_generate

_FOLDER = Path(__file__).parents[1] / "web"
# Not left to `mimetypes`: it reads the system's tables, and browsers refuse a mistyped module.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # the thumbnails of a chat's images
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can become markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # an upgrade must not mix old modules with new ones
    "Vary": "Accept",
}
_GREETING = "Ollama is running"  # what Ollama's clients look for at `/`
_OLLAMA_PORT = ":11434"


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router()

    @routes.get("/")
    async def page(request: Request) -> Response:
        if _expects_ollama(request, models):
            return PlainTextResponse(_GREETING, headers=_HEADERS)
        return FileResponse(_FOLDER / "index.html", media_type="text/html", headers=_HEADERS)

    @routes.get("/playground/{name}")
    def file(request: Request) -> Response:
        # The name is compared with the folder's entries, and never becomes part of a path.
        for path in _FOLDER.iterdir():
            if path.name == request.path_params["name"] and path.suffix in _MEDIA_TYPES:
                return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)
        raise HTTPException(404)

    # Outside /playground/, so that the API key guards it.
    @routes.get("/v1/playground")
    async def describe_models(_: Request) -> Response:
        loaded = {resident.listing.names[0] for resident in models.residents()}
        data = [
            {
                "name": model.names[0],
                "context_len": model.context_len,
                "has_chat_template": model.chat_template is not None,
                "takes_images": model.takes_images,
                "is_encoder_decoder": model.is_encoder_decoder,
                "max_logprobs": models.limits.max_logprobs,
                "is_loaded": model.names[0] in loaded,
            }
            for model in filter(can_generate, await models.listings())
        ]
        return json_response({"data": data})

    return routes


def _expects_ollama(request: Request, models: ServedModels) -> bool:
    """A client that accepts anything gets the page, unless the server is in Ollama's place."""
    accepted = request.headers.get("accept", "*/*")
    is_in_its_place = models.loads_on_demand or request.headers.get("host", "").endswith(
        _OLLAMA_PORT
    )
    return "html" not in accepted and (is_in_its_place or "*/*" not in accepted)
