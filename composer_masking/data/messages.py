"""Messages and tools, from OpenAI's or ShareGPT's spelling into the one that templates read."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from composer_masking.data.records import require_sound
from composer_masking.data.settings import MAX_WEIGHT
from composer_masking.errors import MaskingError, hint, quote, require_number

ASSISTANT = "assistant"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    "human": "user",
    "gpt": ASSISTANT,
    "function_call": ASSISTANT,
    "observation": "tool",
    "function": "tool",
}
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", *REASONING_KEYS}


@dataclass(frozen=True)
class Message:
    field: str  # Where it is in the row, such as messages[2].
    values: dict[str, Any]  # What the template gets.
    weight: float | None = None  # None leaves it to the role.

    @property
    def is_answer(self) -> bool:
        return self.values["role"] == ASSISTANT

    @property
    def texts(self) -> dict[str, str]:
        return {key: self.values[key] for key in ("content", *REASONING_KEYS) if key in self.values}

    @property
    def unknown_keys(self) -> set[str]:
        return self.values.keys() - _KNOWN_KEYS

    def with_values(self, **values: Any) -> "Message":
        return replace(self, values={**self.values, **values})


def plain_message(field: str, role: str, content: str) -> Message:
    return Message(field, {"role": role, "content": content})


def read_messages(field: str, given: Any) -> list[Message]:
    given = _from_json(field, given)
    if not isinstance(given, list) or not given:
        raise MaskingError(f"{field} is {quote(given)}; give a list of messages")
    numbers = itertools.count(1)
    messages = [_read_message(f"{field}[{at}]", each, numbers) for at, each in enumerate(given)]
    # ShareGPT has no ids. Results come in the order of the calls.
    unanswered: list[str] = []
    for message in messages:
        if message.is_answer:
            unanswered = [call["id"] for call in message.values.get("tool_calls", ())]
        elif message.values["role"] == "tool" and unanswered:
            message.values.setdefault("tool_call_id", unanswered.pop(0))
    return messages


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    tools = _from_json("tools", given or [])
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise MaskingError(f"tools is {quote(given)}; give a list of objects")
    functions = [each.get("function", each) for each in tools]
    for at, function in enumerate(functions):
        _require_name(f"tools[{at}]", function)
    return [{"type": "function", "function": each} for each in functions] or None


def read_text(field: str, given: Any) -> str:
    """Text, or a list of text parts."""
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise MaskingError(f"{field} is {quote(given)}; give text, in quotes")
    texts = [each.get("text") if isinstance(each, dict) else each for each in given]
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise MaskingError(f"{field}[{at}] is {quote(given[at])}; only text parts are read")
    return "".join(texts)  # type: ignore[arg-type]


def _read_message(field: str, given: Any, numbers: Iterator[int]) -> Message:
    if not isinstance(given, dict):
        raise MaskingError(f"{field} is {quote(given)}; give an object with role and content")
    values = {key: value for key, value in given.items() if value is not None}
    role_key, text_key = ("from", "value") if "from" in values else ("role", "content")
    spelt = values.pop(role_key, None)
    role = str(spelt).strip().lower()
    if role not in _ROLES:
        raise MaskingError(f"{field}.{role_key} is {quote(spelt)}; {hint(role, _ROLES)}")
    content, weight = values.pop(text_key, None), values.pop("weight", None)
    if weight is not None:
        weight = require_number(f"{field}.weight", weight, 0, MAX_WEIGHT)

    calls = values.pop("tool_calls", None) or values.pop("function_call", None)
    if role == "function_call":
        calls, content = content, None
    if calls:
        if _ROLES[role] != ASSISTANT:
            raise MaskingError(f"{field} has tool_calls, which only the assistant makes")
        calls = _from_json(f"{field}.tool_calls", calls)
        values["tool_calls"] = [
            _read_call(f"{field}.tool_calls[{at}]", call, next(numbers))
            for at, call in enumerate(calls if isinstance(calls, list) else [calls])
        ]
        content = "" if content is None else content
    if content is None:
        raise MaskingError(f"{field} has no {text_key}; give it text")
    if _ROLES[role] == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    texts = {
        key: read_text(f"{field}.{key}", values[key]) for key in REASONING_KEYS & values.keys()
    }
    content = read_text(f"{field}.{text_key}", content)
    return Message(field, {"role": _ROLES[role], "content": content, **values, **texts}, weight)


def _read_call(field: str, call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else call
    _require_name(field, function)
    arguments = _from_json(f"{field}.arguments", function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise MaskingError(f"{field}.arguments is {quote(arguments)}; give a JSON object")
    return {
        "id": call.get("id") or f"call_{number}",
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _require_name(field: str, function: Any) -> None:
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise MaskingError(f"{field} is {quote(function)}; give an object with a name")


def _is_text(content: Any) -> bool:
    parts = content if isinstance(content, list) else ()
    has_parts = parts and all(isinstance(each, dict) and "text" in each for each in parts)
    return isinstance(content, str) or bool(has_parts)


def _from_json(field: str, value: Any) -> Any:
    """Many data sets keep an object as its JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise MaskingError(f"{field} is {quote(value)}, which is not valid JSON; mend it") from None
    return require_sound(field, {field: parsed})[field]
