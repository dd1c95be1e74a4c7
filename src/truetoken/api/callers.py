"""Tells a route which API key made its request, so that what it stores stays with that key."""

from starlette.requests import Request

CALLER = "truetoken.caller"  # the entry of the ASGI scope, set once the key is checked


def caller_of(request: Request) -> str:
    """An id of the key that is no secret. It is empty on a server without keys."""
    return str(request.scope.get(CALLER, ""))
