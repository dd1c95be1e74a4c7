"""Assembles the HTTP application. A front end adds its router to ROUTERS."""

from fastapi import FastAPI

from truetoken import __version__
from truetoken.api import errors, health, openapi, tokens
from truetoken.api.body import BodyReader
from truetoken.api.openai import chat, completions, models
from truetoken.service import Service

# Each takes the service and the body reader, and returns an APIRouter.
ROUTERS = (completions.router, chat.router, models.router, tokens.router, health.router)


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="truetoken",
        version=__version__,
        redoc_url=None,
        exception_handlers=dict.fromkeys(errors.HANDLED, errors.handle),
    )
    reader = BodyReader(service.limits)
    for router in ROUTERS:
        app.include_router(router(service, reader))
    openapi.describe_bodies(app)
    return app
