"""Shows tools, calls and results to a model whose template would not, in Hermes form."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from truetoken.chat.jinja import Template
from truetoken.chat.messages import SYSTEM_ROLES, Message, text_of
from truetoken.chat.tool_calls import CallFormat
from truetoken.text.markers import CALL, END_CALL, END_RESULT, PYTHON_TAG, RESULT

# Signs of the call formats that we cannot read.
_FOREIGN = ("[TOOL_CALLS]", "<function=", "<arg_key>", "<|channel|>", "tool▁call", "<|tool_call")
_INSTRUCTIONS = f"""\
You can call functions. Each line between these tags describes one:
<tools>
%s
</tools>
To call a function, write its name and arguments as JSON between tags, once for each call:
{CALL}
{{"name": <function name>, "arguments": <arguments as a JSON object>}}
{END_CALL}"""


class ToolDialect:
    """What one template does about tools."""

    def __init__(self, template: Template) -> None:
        source = template.source
        is_foreign = any(sign in source for sign in _FOREIGN)
        self.shows_tools = "tools" in template.variables and not is_foreign
        self.shows_calls = "tool_calls" in source and not is_foreign
        is_llama = "ipython" in source or PYTHON_TAG in source or '"parameters": ' in source
        is_llama = is_llama and self.shows_tools and CALL not in source
        self.format = CallFormat.LLAMA3 if is_llama else CallFormat.HERMES


def with_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[list[Message]]:
    """The chats to try. The tools go in the system message, unless the template refuses one."""
    text = _INSTRUCTIONS % "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [[first | {"content": f"{text_of(first)}\n\n{text}"}, *rest]]
    return [
        [{"role": "system", "content": text}, *messages],
        [first | {"content": f"{text}\n\n{text_of(first)}"}, *rest],
    ]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results one message of the user's."""
    written: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"{RESULT}\n{text_of(result)}\n{END_RESULT}" for result in group)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += map(_with_own_calls, group)
    return written


def _with_own_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    lines = [text] if (text := text_of(message)) else []
    for call in message["tool_calls"]:
        name, arguments = call["function"].get("name"), call["function"].get("arguments") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        name = json.dumps(name, ensure_ascii=False)
        lines += [CALL, f'{{"name": {name}, "arguments": {arguments}}}', END_CALL]
    return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": "\n".join(lines)}
