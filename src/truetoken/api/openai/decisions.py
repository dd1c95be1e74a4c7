"""POST /v1/decisions, in OpenAI's shapes."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictBool,
    StrictStr,
    field_validator,
    model_validator,
)
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body, BodyReader
from truetoken.api.common.replies import json_response, warnings_of
from truetoken.api.common.router import Router
from truetoken.chat.content import ContentPart, read_content
from truetoken.chat.images import IMAGE_KEYS, IMAGE_KINDS, ImagePart
from truetoken.errors import InvalidRequestError, field_names
from truetoken.measure.decisions import (
    MAX_CHOICES,
    MAX_LEVELS,
    MAX_QUESTIONS,
    Answer,
    Question,
    decide,
)
from truetoken.service import ServedModels

# Of the items and their parts. An id, a status and annotations say nothing about the text.
_READ_KEYS = frozenset(
    {"type", "role", "content", "name", "call_id", "arguments", "input", "output"}
    | {"text", "refusal", "data", "id", "status", "annotations"}
)


def _part_text(part: ContentPart) -> str:
    if part.kind == "input_json" and "data" in part.fields:
        return orjson.dumps(part.fields["data"]).decode()
    if part.text is None:
        raise ValueError("each part must be text or JSON, or in the input an image")
    return part.text


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    return "\n".join(map(_part_text, read_content(content, "content")))


def _item_text(item: Any) -> str:
    match item:
        case {"role": str(role), "content": str() | list() as content}:
            return f"{role}: {_joined(content)}"
        case {"type": "function_call", "name": str(name), "arguments": str(text)}:
            return f"call {item.get('call_id')} of {name}: {text}"
        case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
            return f"call {item.get('call_id')} of {name}: {text}"
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "output": str() | list() as output,
        }:
            return f"result of {item.get('call_id')}: {_joined(output)}"
    raise ValueError("each item must be a message, a call or a call's output")


def _with_marks(value: object, where: str, images: list[ImagePart]) -> object:
    """A copy of items or parts in which each image is the text of its mark, and joins `images`."""

    def marked(item: Any, place: str) -> Any:
        if not isinstance(item, dict):
            return item
        if item.get("type") in IMAGE_KINDS:
            images.append(image := ImagePart.of(item, place))
            image.is_asked_about = True
            others = {key: item[key] for key in item.keys() - IMAGE_KEYS}
            return others | {"type": "text", "text": image.mark}
        inner = item.keys() & {"content", "output"}
        return item | {key: _with_marks(item[key], f"{place}.{key}", images) for key in inner}

    if not isinstance(value, list):
        return value
    return [marked(item, f"{where}[{number}]") for number, item in enumerate(value)]


def _transcript(items: object) -> object:
    """The questions are about this conversation; the model takes no part in it."""
    return "\n\n".join(map(_item_text, items)) if isinstance(items, list) else items


def _objects(value: object, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The items or parts of a value that has been read, and the parts of those items."""
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict):
            yield item, where
            for key in ("content", "output"):
                yield from _objects(item.get(key), f"{where}.{key}")


class _Asked(Body):
    instructions: Annotated[str, BeforeValidator(_joined, str | list[dict[str, Any]])]
    name: str | None = None


class PredicateQuestion(_Asked):
    type: Literal["predicate"]

    def question(self) -> Question:
        return Question("predicate", self.instructions, [True, False], [None, None])

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {"probability": answer.probabilities[0]}


class ChoiceOption(Body):
    value: StrictStr | StrictBool
    description: str | None = None


class ChoiceQuestion(_Asked):
    type: Literal["choice"]
    choices: list[ChoiceOption] = Field(min_length=2, max_length=MAX_CHOICES, fail_fast=True)

    @field_validator("choices")
    @classmethod
    def _are_distinct(cls, choices: list[ChoiceOption]) -> list[ChoiceOption]:
        if len({choice.value for choice in choices}) < len(choices):
            raise ValueError("the values must differ")
        return choices

    def question(self) -> Question:
        names = [choice.value for choice in self.choices]
        return Question("choice", self.instructions, names, [c.description for c in self.choices])

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {
            "choice": self.choices[answer.best].value,
            "confidence": answer.choice_confidence,
            "probabilities": [
                {"value": choice.value, "probability": p}
                for choice, p in zip(self.choices, answer.probabilities, strict=True)
            ],
        }


class ScoreLevel(Body):
    label: str
    description: str | None = None


class ScoreQuestion(_Asked):
    type: Literal["score"]
    levels: list[ScoreLevel] = Field(min_length=2, max_length=MAX_LEVELS, fail_fast=True)

    def question(self) -> Question:
        names = [level.label for level in self.levels]
        return Question("score", self.instructions, names, [x.description for x in self.levels])

    def answer(self, answer: Answer) -> dict[str, Any]:
        return {
            "score": answer.expected_level,
            "confidence": answer.score_confidence,
            "probabilities": [
                {"value": value, "label": level.label, "probability": answer.probabilities[value]}
                for value, level in enumerate(self.levels)
            ],
        }


class DecisionRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "input": "I was charged twice.",
                    "questions": [{"type": "predicate", "instructions": "Is money owed?"}],
                }
            ]
        }
    )
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "prompt_cache_options": ({}, {"mode": "implicit"})
    }

    model: str | None = None
    input: Annotated[str, BeforeValidator(_transcript, str | list[dict[str, Any]])]
    questions: list[
        Annotated[PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]
    ] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    prompt_cache_key: str | None = Field(None, description="Only equal keys share the cache.")
    cache_salt: str | None = Field(None, description="Another name of prompt_cache_key.")
    safety_identifier: str | None = Field(None, description="A label; it changes nothing.")

    _images: list[ImagePart] = PrivateAttr()  # `input` has their marks

    @property
    def images(self) -> list[ImagePart]:
        return self._images

    @model_validator(mode="wrap")
    @classmethod
    def _read_items(cls, fields: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        images = list[ImagePart]()
        if "input" in fields:
            fields = fields | {"input": _with_marks(fields["input"], "input", images)}
        body = read(fields)
        body._images = images
        places = [(fields["input"], "input")]
        places += [(item["instructions"], "questions.instructions") for item in fields["questions"]]
        for value, where in places:
            for item, place in _objects(value, where):
                body.name_others(item, _READ_KEYS, place)
        return body

    def salt(self) -> str | None:
        if self.cache_salt is None:
            return self.prompt_cache_key or None
        if self.prompt_cache_key not in (None, "", self.cache_salt):
            message = "cache_salt is another name of prompt_cache_key here; give one"
            raise InvalidRequestError(message, "cache_salt")
        return self.cache_salt


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Decisions")

    @routes.post("/v1/decisions", DecisionRequest)
    async def create_decision(request: Request) -> Response:
        """Answers predicate, choice and score questions about one input."""
        body = await reader.read(request, DecisionRequest)
        service = await models.resolve(body.model)
        questions = [item.question() for item in body.questions]
        salt_field = "prompt_cache_key" if body.cache_salt is None else "cache_salt"
        with field_names({"state": "input", "cache_salt": salt_field}):
            answers, usage = await decide(service, body.input, questions, body.salt(), body.images)
        cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        reply = {
            "model": service.model_names[0],
            "answers": [
                {"type": item.type, "name": item.name, **item.answer(answer)}
                for item, answer in zip(body.questions, answers, strict=True)
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens,
            },
        }
        return json_response(reply | warnings_of(body))

    return routes
