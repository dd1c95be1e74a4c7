"""Assembles the HTTP application."""

from fastapi import FastAPI

from truetoken import __version__
from truetoken.api import errors, openapi
from truetoken.api.body import BodyReader
from truetoken.api.routes import ROUTERS
from truetoken.service import Service


def build_app(service: Service) -> FastAPI:
    reader = BodyReader(service.limits)
    routers = [router(service, reader) for router in ROUTERS]
    replies = errors.ErrorReplies(routers)
    app = FastAPI(
        title="truetoken",
        version=__version__,
        redoc_url=None,
        exception_handlers=dict.fromkeys(errors.HANDLED, replies.handle),
    )
    for router in routers:
        app.include_router(router)
    openapi.describe_bodies(app)
    return app
