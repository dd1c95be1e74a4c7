"""The requests of the pooling routes."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from itertools import islice
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, SkipValidation

from truetoken.api.common.body import Body, Integer, Strings
from truetoken.errors import InvalidRequestError
from truetoken.service import checks
from truetoken.service.pooling_inputs import PoolingOptions

Texts = SkipValidation[str | list[str] | None]
_MAX_RANK_FIELDS = 256
_MAX_NAMED_FIELDS = 8  # of documents, in the warnings
_PAIRS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


def _example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class PoolingBody(Body):
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "messages": (),
        "priority": (0,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "max_chunks_per_doc": (1,),
    }

    model: str | None = None
    user: str | None = Field(None, description="Has no effect.")
    truncate_prompt_tokens: Integer | None = Field(
        None, description="Cuts each input to so many tokens; -1 keeps as many as fit."
    )
    truncate: bool | None = Field(
        None, description="True is truncate_prompt_tokens: -1. False refuses a long input."
    )
    truncation_side: Literal["left", "right"] | None = Field(None, description="By default, right.")
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")

    def options(self) -> PoolingOptions:
        values = {field.name: getattr(self, field.name, None) for field in fields(PoolingOptions)}
        if self.truncate and self.truncate_prompt_tokens is None:
            values["truncate_prompt_tokens"] = -1
        values["auto_truncate"] = self.truncate
        return PoolingOptions(**values)


class InputBody(PoolingBody):
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    add_special_tokens: bool | None = Field(None, description="By default, to texts alone.")

    def sources(self) -> list[Any]:
        is_list = isinstance(self.input, list)
        if is_list and (not self.input or isinstance(self.input[0], str | list)):
            return list(self.input)
        return [self.input]


class EmbeddingRequest(InputBody):
    model_config = _example(input=["The sky is blue."])

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, description="Keeps the first ones.")
    normalize: bool | None = Field(None, description="By default, as the model's files say.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")


class ClassifyRequest(InputBody):
    model_config = _example(input=["I loved it."])

    use_activation: bool | None = Field(None, description="False gives logits.")


class PairBody(PoolingBody):
    use_activation: bool | None = Field(None, description="False gives logits.")
    max_tokens_per_query: Integer | None = None
    max_tokens_per_doc: Integer | None = None


class ScoreRequest(PairBody):
    """One pair of fields. The first holds one text, or as many as the second."""

    model_config = _example(queries="What is blue?", documents=["The sky.", "A lemon."])

    queries: Texts = None
    documents: Texts = None
    items: Texts = None
    data_1: Texts = None
    data_2: Texts = None
    text_1: Texts = None
    text_2: Texts = None

    def pair_names(self) -> tuple[str, str]:
        given = {name for pair in _PAIRS for name in pair if getattr(self, name) is not None}
        for pair in _PAIRS:
            if given == set(pair):
                return pair
        choices = "; ".join(" and ".join(pair) for pair in _PAIRS)
        raise InvalidRequestError(f"give one of these pairs of fields: {choices}", "queries")

    def texts(self, name: str) -> list[Any]:
        value = getattr(self, name)
        return value if isinstance(value, list) else [value]


class RerankRequest(PairBody):
    """With `texts` in place of `documents`, the reply is TEI's bare array."""

    model_config = _example(query="What is blue?", documents=["The sky.", "A lemon."])

    query: str
    documents: SkipValidation[list[str | dict[str, Any]] | None] = None
    top_n: Integer | None = Field(None, description="0 gives all.")
    return_documents: bool = True
    rank_fields: Strings | None = Field(None, description="Of documents that are objects.")
    texts: SkipValidation[list[str] | None] = None
    raw_scores: bool = Field(False, description="The same as use_activation: false.")
    return_text: bool = False
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def options(self) -> PoolingOptions:
        values = vars(super().options()).copy()
        if self.raw_scores:
            values["use_activation"] = False
        if self.truncation_direction:
            values["truncation_side"] = self.truncation_direction.lower()
        return PoolingOptions(**values)

    def candidates(self, most: int) -> list[Any]:
        """The text of each. The service checks that they are texts. Adds to the warnings."""
        if (self.documents is None) == (self.texts is None):
            raise InvalidRequestError("give either documents or texts", "documents")
        listed = checks.items("rank_fields", self.rank_fields or ["text"], _MAX_RANK_FIELDS)
        names, objects = dict.fromkeys(listed), {}
        if self.texts is not None:
            given = list(checks.items("texts", self.texts, most))
        else:
            given = list(checks.items("documents", self.documents, most))
            objects = {at: item for at, item in enumerate(given) if isinstance(item, dict)}
        for at, item in objects.items():
            given[at] = _text_of(item, names)
        self._warn_of_unread(objects, names)
        if self.rank_fields and not objects:
            self.warnings.append("rank_fields was ignored, since no document is an object.")
        return given

    def _warn_of_unread(self, objects: Mapping[int, dict[str, Any]], read: Collection[str]) -> None:
        """Names each key once, where it first appears."""
        first: dict[str, int] = {}
        for at, item in objects.items():
            unread = (key for key, value in item.items() if key not in read and value is not None)
            for key in islice(unread, _MAX_NAMED_FIELDS + 1):
                first.setdefault(key, at)
        for key, at in islice(first.items(), _MAX_NAMED_FIELDS):
            place = f"documents[{at}].{key[:64]}"
            self.warnings.append(f"The field {place!r} was ignored, since rank_fields lacks it.")
        if len(first) > _MAX_NAMED_FIELDS:
            self.warnings.append("More fields of documents were ignored.")


def _text_of(document: dict[str, Any], names: Collection[str]) -> str:
    """Each name must be a key of the document, so the work is bounded by the document's size."""
    for name in names:
        if not isinstance(document.get(name), str):
            raise checks.refusal("documents", f"texts, or objects with {name!r:.80}", document)
    labelled = len(names) > 1
    return "\n".join(f"{name}: {document[name]}" if labelled else document[name] for name in names)
