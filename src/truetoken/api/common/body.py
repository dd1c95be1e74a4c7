"""Reads a request's body into a typed model. The service checks the values' ranges."""

import asyncio
import difflib
import logging
import re
import reprlib
from collections.abc import Container, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError
from starlette.requests import Request

from truetoken.api.common.json_text import parse_json_body
from truetoken.chat.unknown_fields import unread_keys
from truetoken.errors import InvalidRequestError
from truetoken.service import Limits

logger = logging.getLogger(__name__)

SMALL_BODY_BYTES = 128 * 1024  # a body up to this size never waits for a large one
FIELD_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)  # any other key may be a stray prompt
_MAX_LOGGED_FIELDS = 256
_MAX_WARNINGS = 32  # about one body
_INDEX = re.compile(r"\[\d+\]")


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def at_most(limit: int) -> BeforeValidator:
    """Refuses a long list or object before any of its items is checked."""

    def check(value: object) -> object:
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > limit:
            raise ValueError(f"Input should have at most {limit} items")
        return value

    return BeforeValidator(check)


NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
Integer = Annotated[int, NOT_BOOLEAN]
Number = Annotated[float, NOT_BOOLEAN]
Strings = Annotated[list[str], Field(fail_fast=True)]
Salt = Annotated[str | None, Field(description="Only equal salts share cached prefixes.")]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class Body(BaseModel):
    """The base of every request body."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    # Known options that are refused by name, each with the values that ask for nothing.
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    _warnings: list[str] = PrivateAttr(default_factory=list)
    _kinds_of_warning: set[str] = PrivateAttr(default_factory=set)

    @property
    def warnings(self) -> list[str]:
        """The reply's warnings. The reader names unknown fields, and a front end may add more."""
        return self._warnings

    def warn(self, text: str) -> bool:
        """Adds a warning, once for all the items of a list. Returns whether more would fit."""
        warnings, kinds, kind = self._warnings, self._kinds_of_warning, _INDEX.sub("", text)
        if kind not in kinds and len(kinds) <= _MAX_WARNINGS:
            kinds.add(kind)
            warnings.append(
                text if len(kinds) <= _MAX_WARNINGS else "More unknown fields were ignored."
            )
        return len(kinds) <= _MAX_WARNINGS

    def name_others(
        self, given: Mapping[str, object], read: Container[str], where: str, *, because: str = ""
    ) -> None:
        """Warns of the fields of a nested object that are not among those `read`."""
        reason = f", since {because}" if because else ""
        for key in unread_keys(given, read):
            if not self.warn(f"The field {f'{where}.{key}'!r} was ignored{reason}."):
                return


B = TypeVar("B", bound=Body)


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._logged_fields: set[str] = set()
        # One at a time: parsing holds the GIL anyway, and takes many times the body's size.
        self._large_bodies = ThreadPoolExecutor(1, "truetoken-parse")

    async def read(self, request: Request, model: type[B]) -> B:
        """Reads the body as JSON, whatever its content type says."""
        content = await self.read_bytes(request)
        if len(content) <= SMALL_BODY_BYTES:
            return self.parse(content, model)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._large_bodies, self.parse, content, model)

    async def read_bytes(self, request: Request) -> bytes:
        """Reads the whole body. `LimitUploads` bounds its size and the time that it takes."""
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
        return bytes(content)

    def parse(self, content: bytes, model: type[B]) -> B:
        fields = {k: v for k, v in parse_json_body(content, self._limits).items() if v is not None}
        others = fields.keys() - model.model_fields.keys()
        for name in sorted(others & model.not_offered.keys()):
            if fields[name] not in model.not_offered[name]:
                raise InvalidRequestError(
                    f"{name} is not supported on this route", name, "unsupported_parameter"
                )
        self._log_once(others - model.not_offered.keys())
        try:
            body = model.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None
        for warning in _unknown_fields(body, fields):
            if not body.warn(warning):
                break
        return body

    def _log_once(self, unknown: set[str]) -> None:
        for name in islice(unknown, _MAX_LOGGED_FIELDS):
            short = name if FIELD_NAME.fullmatch(name) else "(not a plain name)"
            if short not in self._logged_fields and len(self._logged_fields) < _MAX_LOGGED_FIELDS:
                self._logged_fields.add(short)
                logger.warning("Ignoring the unknown request field %r", short)


def _unknown_fields(parsed: object, given: Any, place: str = "") -> Iterator[str]:
    """Yields a warning for each unknown field, in nested bodies too."""
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], Body):
        for index, (item, its_fields) in enumerate(zip(parsed, given, strict=False)):
            yield from _unknown_fields(item, its_fields, f"{place[:-1]}[{index}].")
    if isinstance(parsed, dict) and isinstance(next(iter(parsed.values()), None), Body):
        for key, item in parsed.items():
            yield from _unknown_fields(item, given.get(key), f"{place}{key[:64]}.")
    if not (isinstance(parsed, Body) and isinstance(given, dict)):
        return
    known = type(parsed).model_fields
    for name, value in given.items():
        if name in known:
            if isinstance(value, dict | list):
                yield from _unknown_fields(getattr(parsed, name), value, f"{place}{name}.")
        elif value is not None and name not in parsed.not_offered:
            close = difflib.get_close_matches(name[:64], known, 1, cutoff=0.8)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            yield f"The unknown field {place + name[:64]!r} was ignored.{hint}"


def _first_fault(error: ValidationError) -> InvalidRequestError:
    fault = error.errors(include_url=False, include_context=False)[0]
    field, *inner = fault["loc"] or ("the body",)
    place = str(field) + "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in inner
        if step != "[key]"
    )
    if fault["type"] == "missing":
        return InvalidRequestError(f"{place} is required", str(field))
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] in ("model_type", "model_attributes_type"):  # Pydantic names our class
        reason = "Input should be an object"
    return InvalidRequestError(f"{place}: {reason}, not {reprlib.repr(fault['input'])}", str(field))
