"""POST /v1/systemone, in the shapes of TypeSafe's System One."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body, BodyReader, Salt, at_most
from truetoken.api.common.errors import message_of, status_of
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError
from truetoken.measure.decisions import (
    MAX_CHOICES,
    MAX_LEVELS,
    MAX_QUESTIONS,
    Answer,
    Question,
    decide,
)
from truetoken.service import ServedModels

_DEFAULT_NAME = "jev-latest"  # what its clients send unless they are told a model
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def _as_text(value: object) -> object:
    return orjson.dumps(value).decode() if isinstance(value, dict | list) else value


Text = Annotated[str, BeforeValidator(_as_text, str | dict[str, Any] | list[Any])]


class NoulCriteria(Body):
    true: Text | None = None
    false: Text | None = None


class Noul(Body):
    type: Literal["noul"]
    instructions: Text | None = None
    criteria: NoulCriteria | None = None

    def question(self) -> Question:
        criteria = self.criteria or NoulCriteria()
        described = [criteria.true, criteria.false]
        return Question("predicate", self.instructions or "", [True, False], described)

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {"noul": answer.probabilities[0]}


class NamedChoice(Body):
    type: Literal["choice"]
    instructions: Text | None = None
    criteria: Annotated[
        dict[str, Text | None],
        Field(min_length=2, max_length=MAX_CHOICES, fail_fast=True),
        at_most(MAX_CHOICES),
    ]

    def question(self) -> Question:
        names, descriptions = list(self.criteria), list(self.criteria.values())
        return Question("choice", self.instructions or "", names, descriptions)

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {
            "choice": list(self.criteria)[answer.best],
            "probabilities": dict(zip(self.criteria, answer.probabilities, strict=True)),
            "confidence": answer.choice_confidence,
        }


class Scale(Body):
    type: Literal["score"]
    instructions: Text | None = None
    criteria: list[Text] = Field(min_length=2, max_length=MAX_LEVELS, fail_fast=True)

    def question(self) -> Question:
        return Question(
            "score", self.instructions or "", self.criteria, [None] * len(self.criteria)
        )

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {
            "score": answer.expected_level,
            "legend": {str(level): text for level, text in enumerate(self.criteria)},
            "probabilities": {str(level): p for level, p in enumerate(answer.probabilities)},
            "confidence": answer.score_confidence,
        }


class SystemOneRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "state": "I was charged twice.",
                    "questions": {"refund": {"type": "noul", "instructions": "Is money owed?"}},
                }
            ]
        }
    )

    model: str | None = None
    state: Text
    questions: Annotated[
        dict[
            Annotated[str, Field(min_length=1)],
            Annotated[Noul | NamedChoice | Scale, Field(discriminator="type")],
        ],
        Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True),
        at_most(MAX_QUESTIONS),
    ]
    cache_salt: Salt = None


class _InvalidBodyError(HTTPException):
    def __init__(self, error: InvalidRequestError) -> None:
        super().__init__(422, str(error))
        place = ["body", *filter(None, [error.param])]
        self.fault = {"loc": place, "msg": str(error), "type": error.code or "value_error"}


def error_body(error: Exception) -> dict[str, Any]:
    if isinstance(error, _InvalidBodyError):
        return {"detail": [error.fault]}
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"detail": {"error_type": kind, "message": message_of(error)}}


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Decisions", error_body=error_body, bad_input_status=422)

    @routes.post("/v1/systemone", SystemOneRequest)
    async def system_one(request: Request) -> Response:
        """Answers yes-or-no, choice and score questions about one state."""
        try:
            body = await reader.read(request, SystemOneRequest)
            is_default = body.model == _DEFAULT_NAME and not await models.has(_DEFAULT_NAME)
            service = await models.resolve(None if is_default else body.model)
            questions = [item.question() for item in body.questions.values()]
            answers, usage = await decide(service, body.state, questions, body.cache_salt)
        except InvalidRequestError as error:
            if status_of(error) != 400:
                raise
            raise _InvalidBodyError(error) from None
        reply = {
            "model": service.model_names[0],
            "answers": {
                name: {"type": item.type, **item.answer(answer)}
                for (name, item), answer in zip(body.questions.items(), answers, strict=True)
            },
            "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": 0},
        }
        # This protocol wants a prefix on every field that it does not define.
        return json_response(reply | ({"x_warnings": body.warnings} if body.warnings else {}))

    return routes
