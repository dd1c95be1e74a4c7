"""From text, token ids or messages to running sequences. It knows no wire format."""

from truetoken.chat.messages import Chat, Message, MessageToolCall
from truetoken.config import Limits, ServiceConfig
from truetoken.errors import field_names
from truetoken.grammar.structured import Structured
from truetoken.service.call import Call, Choice, Usage
from truetoken.service.listing import (
    Listing,
    can_chat,
    can_fill_masks,
    can_generate,
    can_tokenize,
)
from truetoken.service.models import ServedModels
from truetoken.service.options import Options
from truetoken.service.preparation import PreparedCall
from truetoken.service.prompts import Prompt, PromptInput
from truetoken.service.service import Service

__all__ = [
    "Call",
    "Chat",
    "Choice",
    "Limits",
    "Listing",
    "Message",
    "MessageToolCall",
    "Options",
    "PreparedCall",
    "Prompt",
    "PromptInput",
    "ServedModels",
    "Service",
    "ServiceConfig",
    "Structured",
    "Usage",
    "can_chat",
    "can_fill_masks",
    "can_generate",
    "can_tokenize",
    "field_names",
]
