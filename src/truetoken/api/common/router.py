"""A protocol's routes, with what /openapi.json says of each."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from truetoken.api.common.body import Body

Endpoint = Callable[[Request], Awaitable[Response] | Response]
ErrorBody = Callable[[Exception], object]
Described = type[Body] | dict[str, Any]  # a request's body, as its class or its JSON schema
E = TypeVar("E", bound=Endpoint)


class RouteSpec(NamedTuple):
    """A route that /openapi.json lists. Its endpoint's docstring describes it."""

    method: str
    route: Route
    body: Described | None
    query: Sequence[str]


class Router:
    def __init__(
        self,
        tag: str = "",
        *,
        prefix: str = "",
        error_body: ErrorBody | None = None,
        bad_input_status: int = 400,
    ) -> None:
        """Routes are listed under `tag`, or without one are not listed.

        `error_body` takes the place of OpenAI's. It serves every error on the router's paths and
        under its `prefix`, also those that come before a route runs (401, 404, 405).
        """
        self.tag, self.prefix = tag, prefix
        self.error_body, self.bad_input_status = error_body, bad_input_status
        self.routes: list[Route] = []
        self.operations: list[RouteSpec] = []

    def get(self, path: str, *, query: Sequence[str] = ()) -> Callable[[E], E]:
        """Adds a route that also answers HEAD. `query` names its optional parameters."""
        return self.route("GET", path, query=query)

    def post(self, path: str, body: Described | None = None) -> Callable[[E], E]:
        return self.route("POST", path, body)

    def route(
        self, method: str, path: str, body: Described | None = None, *, query: Sequence[str] = ()
    ) -> Callable[[E], E]:
        def add(endpoint: E) -> E:
            self.add_unlisted([method], path, endpoint)
            if self.tag:
                self.operations.append(RouteSpec(method, self.routes[-1], body, query))
            return endpoint

        return add

    def add_unlisted(self, methods: list[str], path: str, endpoint: Endpoint) -> None:
        self.routes.append(Route(self.prefix + path, endpoint, methods=methods))

    def has(self, path: str) -> bool:
        return any(route.path_regex.match(path) for route in self.routes)
