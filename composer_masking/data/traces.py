"""Rewrite what the APIs of Anthropic, Gemini and OpenAI's Responses log, as an OpenAI chat."""

from collections.abc import Iterator
from typing import Any

Values = dict[str, Any]

_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
# What an API notes beside an item or a message, and no template reads.
_BOOKKEEPING = ("type", "id", "status")


def with_messages(row: Values) -> Values:
    """Return a row of Gemini's or of the Responses API with ``messages`` and ``system``."""
    if "messages" in row:
        return row
    if _are_objects(row.get("contents")) and all("parts" in each for each in row["contents"]):
        rest = {key: value for key, value in row.items() if key != "contents"}
        for key in rest.keys() & {"systemInstruction", "system_instruction"}:
            system = rest.pop(key)
            rest["system"] = system.get("parts", system) if isinstance(system, dict) else system
        return {**rest, "messages": [{"role": "user", **each} for each in row["contents"]]}
    lists = [key for key in ("input", "output") if _are_items(row.get(key))]
    if not lists or row.keys() & {"prompt", "instruction", "conversations", "chosen"}:
        return row
    asked = row.get("input", [])
    items = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    if "output" in row and "output" not in lists:
        answer = row["output"]
        items = [*items, {"role": "assistant", "content": answer}]
    rest = {key: value for key, value in row.items() if key not in ("input", "output")}
    if "instructions" in rest:
        rest["system"] = rest.pop("instructions")
    return {**rest, "messages": items + (row["output"] if "output" in lists else [])}


def functions_in(tool: Values) -> list[Any]:
    """Return what one entry of ``tools`` declares, each with its ``parameters`` under that name."""
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")
    if declared is None and "function" in tool:
        return [tool["function"]]
    if declared is None and tool.get("type") == "function":  # The Responses API does not nest it.
        declared = [{key: value for key, value in tool.items() if key != "type"}]
    return [
        {"parameters" if key == "input_schema" else key: value for key, value in each.items()}
        if isinstance(each, dict)
        else each
        for each in (declared if isinstance(declared, list) else [tool])
    ]


def as_chat_messages(items: list[Values]) -> list[tuple[int, Values]]:
    """Return plain messages, each with the number of the item that it comes from.

    The Responses API lists the reasoning, the text and the calls of one turn as items of their own.
    """
    messages: list[tuple[int, Values]] = []
    is_open = False  # Whether the latest message is reasoning that waits for its answer.
    for at, item in enumerate(items):
        kind = item.get("type") if item.get("type") in _ITEMS else None
        for message in _from_item(kind, item) if kind else _from_parts(item):
            last = messages[-1][1] if messages else {}
            goes_on = is_open or kind == "function_call"
            if goes_on and last.get("role") == message.get("role") == "assistant":
                for key, value in message.items():
                    is_added = key in ("tool_calls", "reasoning_content") and key in last
                    last[key] = last[key] + value if is_added else value or last.get(key, value)
            else:
                messages.append((at, message))
            is_open = kind == "reasoning"
    return messages


def _from_item(kind: str, item: Values) -> Iterator[Values]:
    if kind == "function_call":
        call = {"id": item.get("call_id"), "function": item}
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
    elif kind == "function_call_output":
        yield _result(item.get("output"), item.get("call_id"))
    elif kind == "reasoning":
        if thought := item.get("content") or item.get("summary"):  # It may be only encrypted.
            yield {"role": "assistant", "content": "", "reasoning_content": _as_parts(thought)}
    else:
        yield from _from_parts({key: item[key] for key in item if key not in _BOOKKEEPING})


def _from_parts(message: Values) -> Iterator[Values]:
    """Yield a message's tool results, and then the rest of it, with its calls and its reasoning."""
    key = next((key for key in ("content", "parts") if key in message), "content")
    if not isinstance(parts := message.get(key), list):
        yield message
        return
    rest, calls, thoughts, has_results = [], [], [], False
    for part in parts:
        kind, named = (part.get("type"), part) if isinstance(part, dict) else (None, {})
        call = named.get("functionCall") or named.get("function_call")
        response = named.get("functionResponse") or named.get("function_response")
        if kind == "tool_use" or isinstance(call, dict):
            call = call or part
            arguments = call.get("input", call.get("args"))
            function = {"name": call.get("name"), "arguments": arguments}
            calls.append({"id": call.get("id"), "function": function})
        elif kind == "tool_result":
            has_results = True
            yield _result(part.get("content") or "", part.get("tool_use_id"))
        elif isinstance(response, dict):
            has_results = True
            yield _result(response.get("response"), response.get("id"), name=response.get("name"))
        elif kind in _REASONING_PARTS or named.get("thought") is True:
            texts = (
                part.get(name) for name in ("thinking", "reasoning", "text", "content", "value")
            )
            thoughts += _as_parts(next(filter(None, texts), []))
        else:
            rest.append(part)
    found = {"tool_calls": calls, "reasoning_content": thoughts}
    if rest or calls or thoughts or not has_results:
        yield {**message, key: rest, **{name: value for name, value in found.items() if value}}


def _result(content: Any, call_id: Any, **more: Any) -> Values:
    values = {"role": "tool", "content": content, "tool_call_id": call_id, **more}
    return {key: value for key, value in values.items() if value is not None}


def _as_parts(text: Any) -> list[Any]:
    return text if isinstance(text, list) else [text]


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)


def _are_items(value: Any) -> bool:
    return _are_objects(value) and all("role" in x or x.get("type") in _ITEMS for x in value)
