"""Ollama's messages in OpenAI's shape, which the service checks."""

from collections.abc import Sequence
from typing import Any

from truetoken.api.common.tool_set import Json
from truetoken.chat.images import ImagePart
from truetoken.chat.json_fields import fault

_OWN_KEYS = ("images", "tool_name")
_MOST_IMAGES = 4096  # in one message; the server's own limit is on the whole chat


def chat_messages(messages: Sequence[Json]) -> list[Json]:
    """Calls often have no ids, and results neither ids nor names. Those are matched by order."""
    translated, unanswered = [], list[Json]()
    for number, given in enumerate(messages):
        message = {"content": ""} | {k: v for k, v in given.items() if v is not None}
        images, tool_name = (message.pop(key, None) for key in _OWN_KEYS)
        if isinstance(role := message.get("role"), str):
            message["role"] = role.lower()
        if images:
            message["content"] = with_images(
                message["content"], images, f"messages[{number}].images"
            )
        if isinstance(calls := message.get("tool_calls"), list) and calls:
            calls = [_call(call, f"call_{number}_{at}") for at, call in enumerate(calls)]
            message["tool_calls"], unanswered = calls, [c for c in calls if isinstance(c, dict)]
        if message.get("role") == "tool":
            if call := _answered(unanswered, message.get("tool_call_id"), tool_name):
                unanswered.remove(call)
                message["tool_call_id"] = call["id"]
            elif tool_name:
                message["name"] = tool_name
        translated.append(message)
    return translated


def with_images(text: object, images: object, where: str) -> list[Json]:
    """A content's parts. As in Ollama, the images come first."""
    if not isinstance(images, list):
        raise fault(where, "must be a list of images in base64")
    if len(images) > _MOST_IMAGES:
        raise fault(where, f"has more than {_MOST_IMAGES} items")
    parts = [ImagePart(image, f"{where}[{at}]") for at, image in enumerate(images)]
    return [*({"type": "image", "image": part} for part in parts), {"type": "text", "text": text}]


def _call(call: Any, spare_id: str) -> Any:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return call
    function = {key: value for key, value in function.items() if key != "index"}
    return call | {"id": call.get("id") or spare_id, "function": function}


def _answered(calls: list[Json], call_id: object, name: object) -> Json | None:
    calls = [call for call in calls if isinstance(call.get("function"), dict)]
    by_id = (call for call in calls if call["id"] == call_id)
    by_order = (call for call in calls if not name or call["function"].get("name") == name)
    return next(by_id, None) or next(by_order, None)
