"""Messages and tools, from OpenAI's or ShareGPT's spelling into the one that templates read."""

import itertools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from composer_masking.data.records import require_sound
from composer_masking.data.settings import MAX_WEIGHT
from composer_masking.data.traces import as_chat_messages, functions_in
from composer_masking.errors import MaskingError, NeedsSetting, hint, quote, require_number

ASSISTANT = "assistant"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    "human": "user",
    "gpt": ASSISTANT,
    "model": ASSISTANT,
    "function_call": ASSISTANT,
    "observation": "tool",
    "function": "tool",
}
_KNOWN_KEYS = {*"role content tool_calls tool_call_id tool_plan name".split(), *REASONING_KEYS}
# How OpenAI, ms-swift, axolotl, slime and torchtune say what a message weighs.
_WEIGHT_KEYS = ("weight", "loss_scale", "loss_weight")
_TRAINS_WHEN = {
    **dict.fromkeys(["loss", "train", "training", "loss_mask", "step_loss_mask"], True),
    "masked": False,
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTIAL_MASK_KEYS = ("train_detail", "training_detail")


@dataclass(frozen=True)
class Message:
    """One message of a chat, in the spelling that templates read."""

    field: str  # Where it is in the row, such as messages[2].
    values: dict[str, Any]  # What the template gets.
    weight: float | None = None  # None leaves it to the role.
    #: For a tool's result that the row holds under another message's ``tool_responses``, its entry.
    response: dict[str, Any] | None = None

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


def read_messages(field: str, given: Any, ignored: Collection[str] = ()) -> list[Message]:
    """Read a chat's messages, leaving their ``ignored`` keys unread."""
    given = from_json(field, given)
    given = [given] if isinstance(given, dict) and given.keys() & {"role", "from"} else given
    if not isinstance(given, list) or not given:
        raise MaskingError(f"{field} is {quote(given)}", "give a list of messages")
    numbers = itertools.count(1)
    messages, ignored = [], {*ignored} - {*_KNOWN_KEYS, "from", "value", "weight"}
    for at, item in enumerate(given):
        if not isinstance(item, dict):
            raise MaskingError(
                f"{field}[{at}] is {quote(item)}", "give an object with role and content"
            )
    items = [
        {key: item[key] for key in item if item[key] is not None and key not in ignored}
        for item in given
    ]
    for at, values in as_chat_messages(items):
        messages += _read_with_responses(f"{field}[{at}]", values, numbers)
    if not messages:
        raise MaskingError(f"{field} has only encrypted reasoning", "give a list of messages")
    # ShareGPT has no ids. Results come in the order of the calls.
    unanswered: list[str] = []
    for message in messages:
        if message.is_answer:
            unanswered = [call["id"] for call in message.values.get("tool_calls", ())]
        elif message.values["role"] == "tool" and unanswered:
            message.values.setdefault("tool_call_id", unanswered.pop(0))
    return messages


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    tools = from_json("tools", given or [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise MaskingError(f"tools is {quote(given)}", "give a list of objects")
    functions = [function for tool in tools for function in functions_in(tool)]
    for at, function in enumerate(functions):
        _require_name(f"tools[{at}]", function)
    return [{"type": "function", "function": function} for function in functions] or None


def read_text(field: str, given: Any) -> str:
    """Return the text of a string, of a text part, or of a list of those."""
    if (text := _text_of_part(given)) is not None:
        return text
    if not isinstance(given, list):
        raise MaskingError(f"{field} is {quote(given)}", "give text, in quotes")
    texts = list(map(_text_of_part, given))
    if None in texts:
        at = texts.index(None)
        raise MaskingError(f"{field}[{at}] is {quote(given[at])}", "only text parts are read")
    return "".join(filter(None, texts))


def is_message(value: Any) -> bool:
    """Tell what is meant for a message from a part of a text."""
    if not isinstance(value, dict):
        return False
    return bool(value.keys() & {"role", "from"}) or _text_of_part(value) is None


def _text_of_part(part: Any) -> str | None:
    if isinstance(part, dict):
        # An image or a call may have a value too, so there the type decides.
        keys = ("text", "value", "content") if part.get("type") in _TEXT_PARTS else ("text",)
        part = next((part[key] for key in keys if part.get(key) is not None), None)
    return part if isinstance(part, str) else None


def with_tool_responses(messages: list[Message]) -> list[dict[str, Any]]:
    """Put the results of tool calls back beside those, for a template that reads them there."""
    listed: list[dict[str, Any]] = []
    for message in messages:
        if message.response is None or not (listed and "tool_calls" in listed[-1]):
            listed.append(message.values)
            continue
        response, content = message.response, message.values["content"]
        if content != _as_result(response["response"]):
            response = {**response, "response": content}  # A mark has taken its place.
        earlier = listed[-1].get("tool_responses", [])
        listed[-1] = {**listed[-1], "tool_responses": [*earlier, response]}
    return listed


def _read_with_responses(
    field: str, values: dict[str, Any], numbers: Iterator[int]
) -> list[Message]:
    # Gemma keeps the calls, their results and the answer that follows them in one message.
    responses = from_json(f"{field}.tool_responses", values.pop("tool_responses", None) or [])
    if not responses:
        return [_read_message(field, values, numbers)]
    if not (
        isinstance(responses, list)
        and all(isinstance(response, dict) and "response" in response for response in responses)
    ):
        raise MaskingError(
            f"{field}.tool_responses is {quote(responses)}", "give objects with name and response"
        )
    results = []
    for at, response in enumerate(responses):
        result = {"role": "tool", "content": _as_result(response["response"])}
        result.update({"name": response["name"]} if "name" in response else {})
        results.append(Message(f"{field}.tool_responses[{at}]", result, response=response))
    whole = _read_message(field, {"content": "", **values}, numbers)
    answer = {"role": whole.values["role"], "content": whole.values["content"]}
    calls = [whole.with_values(content="")] if "tool_calls" in whole.values else []
    answers = [replace(whole, values=answer) if calls else whole] if answer["content"] else []
    return [*calls, *results, *answers]


def _read_message(field: str, values: dict[str, Any], numbers: Iterator[int]) -> Message:
    role_key, text_key = ("from", "value") if "from" in values else ("role", "content")
    text_key = "parts" if "parts" in values and text_key not in values else text_key  # Gemini's.
    spelt = values.pop(role_key, None)
    role = str(spelt).strip().lower()
    if role not in _ROLES:
        raise MaskingError(f"{field}.{role_key} is {quote(spelt)}", hint(role, _ROLES))
    content, weight = values.pop(text_key, None), _pop_weight(field, values)

    calls = values.pop("tool_calls", None) or values.pop("function_call", None)
    if role == "function_call":
        calls, content = content, None
    if calls:
        if _ROLES[role] != ASSISTANT:
            raise MaskingError(f"{field} has tool_calls, which only the assistant makes")
        calls = from_json(f"{field}.tool_calls", calls)
        values["tool_calls"] = [
            _read_call(f"{field}.tool_calls[{at}]", call, next(numbers))
            for at, call in enumerate(calls if isinstance(calls, list) else [calls])
        ]
        content = "" if content is None else content
    if content is None:
        raise MaskingError(f"{field} has no {text_key}", "give it text")
    if _ROLES[role] == "tool" and not _is_text(content):
        content = _as_result(content)
    texts = {
        key: read_text(f"{field}.{key}", values[key]) for key in REASONING_KEYS & values.keys()
    }
    content = read_text(f"{field}.{text_key}", content)
    return Message(field, {"role": _ROLES[role], "content": content, **values, **texts}, weight)


def _pop_weight(field: str, values: dict[str, Any]) -> float | None:
    """Return the product of a message's weight keys, or None if it has none."""
    for key in _PARTIAL_MASK_KEYS:
        if values.get(key):
            raise NeedsSetting(
                f"{field}.{key} would train a part of the message, which is not supported",
                "give the row as input_ids and loss_mask, or list the key in the loader's "
                "ignore_columns",
            )
    factors = [
        require_number(f"{field}.{key}", values.pop(key), 0, MAX_WEIGHT)
        for key in _WEIGHT_KEYS
        if key in values
    ]
    for key in [key for key in _TRAINS_WHEN if key in values]:
        if (flag := values.pop(key)) not in (True, False):
            raise NeedsSetting(
                f"{field}.{key} is {quote(flag)}",
                "use true or false, or list the key in the loader's ignore_columns",
            )
        factors.append(float(flag == _TRAINS_WHEN[key]))
    return math.prod(factors) if factors else None


def _as_result(content: Any) -> str:
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def _read_call(field: str, call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else call
    _require_name(field, function)
    arguments = function.get("arguments") or {}
    for _ in range(2):  # A logger often encodes the API's text once more.
        arguments = from_json(f"{field}.arguments", arguments)
    if not isinstance(arguments, dict):
        raise MaskingError(f"{field}.arguments is {quote(arguments)}", "give a JSON object")
    return {
        "id": call.get("id") or f"call_{number}",
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _require_name(field: str, function: Any) -> None:
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise MaskingError(f"{field} is {quote(function)}", "give an object with a name")


def _is_text(content: Any) -> bool:
    parts = content if isinstance(content, list) else ()
    is_part = [isinstance(part, dict) and _text_of_part(part) is not None for part in parts]
    return isinstance(content, str) or (bool(parts) and all(is_part))


def from_json(field: str, value: Any) -> Any:
    """Return the object that a JSON text spells, as many data sets store objects that way."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise MaskingError(
            f"{field} is {quote(value)}, which is not valid JSON", "mend it"
        ) from None
    return require_sound(field, {field: parsed})[field]
