"""Tell a record's layout, and check what it holds. No tokenizer is needed yet."""

import os.path
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from composer_masking.data.messages import (
    ASSISTANT,
    Message,
    plain_message,
    read_messages,
    read_text,
    read_tools,
)
from composer_masking.data.records import Record
from composer_masking.data.settings import MAX_WEIGHT, Reading, require_source_name
from composer_masking.errors import MaskingError, quote, require_number
from composer_masking.masks import IGNORE_INDEX
from composer_masking.plan.contents import Kind

# The column that tells a layout, and the others that the layout reads.
_LAYOUTS = {
    "response": ("prompt", "label", "tools"),
    "completion": ("prompt", "label", "tools"),
    "output": ("instruction", "input"),
    "messages": ("tools", "system"),
    "conversations": ("tools", "system"),
    "input_ids": ("labels", "loss_mask", "attention_mask"),
    "turns": (),
    "chosen": ("prompt", "rejected", "tools"),
}
_MAX_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Text:
    prompt: str
    answer: str | None = None


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]
    weights: list[float]


@dataclass(frozen=True)
class Turns:
    """llm-foundry's own tokenized form: a prompt and an answer for each turn."""

    pairs: list[tuple[list[int], list[int]]]


Body = Text | Chat | Tokens | Turns


@dataclass(frozen=True)
class Row:
    kind: Kind
    #: One, or a pair's two. Each comes with whether it is desirable, if the row says.
    bodies: list[tuple[Body, bool | None]]
    weight: float
    source: str | None
    #: What its layout does not read. A reward gets them.
    other_columns: dict[str, Any]


def read_row(record: Record, reading: Reading) -> Row:
    values = {
        key: value
        for key, value in record.values.items()
        if value is not None and key not in reading.ignore_columns
    }
    layout = _layout_of(values, reading)
    bodies: list[tuple[Body, bool | None]]
    used: set[str]
    if layout is None:
        key = next(key for key in ("prompt", "messages", "conversations") if key in values)
        kind, bodies, used = Kind.PROMPTS, [(_prompt(key, values), None)], {key}
    elif layout == "chosen":
        kind, bodies = Kind.PAIRS, list(zip(_pair(values), (True, False), strict=True))
    elif "label" in _LAYOUTS[layout] and "label" in values:
        body = _answered(values.get("prompt"), layout, values, is_judged=True)
        kind, bodies = Kind.LABELLED, [(body, _label(values["label"]))]
    else:
        kind, bodies = Kind.ANSWERS, [(_body(layout, values, reading, record.is_from_mds), None)]
    if layout is not None:
        used = {layout, *_LAYOUTS[layout], "weight", "source"}
        used -= set() if isinstance(bodies[0][0], Chat) else {"tools"}
    source = values.get("source")
    return Row(
        kind,
        bodies,
        require_number("weight", values.get("weight", 1), 0, MAX_WEIGHT),
        None if source is None else require_source_name("source", source),
        {key: value for key, value in values.items() if key not in used},
    )


def _layout_of(values: dict[str, Any], reading: Reading) -> str | None:
    """None is a prompt alone."""
    if reading.prompts_only:
        if not {"prompt", "messages", "conversations"} & values.keys():
            raise MaskingError(f"it has only {quote(list(values))}; give it a prompt")
        return None
    found = [key for key in _LAYOUTS if key in values]
    if "instruction" not in values and "output" in found:
        found.remove("output")
    if len(found) > 1:
        raise MaskingError(
            f"it has both {found[0]} and {found[1]}, so it fits two layouts; remove one, or "
            "list it in the loader's ignore_columns"
        )
    if not found and ("prompt" not in values or "rejected" in values):
        raise MaskingError(
            f"it has only {quote(list(values))}, which is no known layout; give prompt and "
            "response, instruction and output, messages, input_ids and labels, or prompt, chosen "
            "and rejected"
        )
    return found[0] if found else None


def _body(layout: str, values: dict[str, Any], reading: Reading, is_from_mds: bool) -> Body:
    if layout in ("response", "completion"):
        return _answered(values.get("prompt"), layout, values, is_judged=False)
    if layout == "output":
        parts = {key: read_text(key, values.get(key, "")) for key in ("instruction", "input")}
        prompt = "".join(f"### {key.title()}:\n{text}\n\n" for key, text in parts.items() if text)
        return Text(f"{prompt}### Response:\n", read_text("output", values["output"]))
    if layout == "input_ids":
        return _tokens(values, reading, is_from_mds)
    if layout == "turns":
        turns = values["turns"]
        if not (isinstance(turns, list) and turns and all(isinstance(t, dict) for t in turns)):
            raise MaskingError(f"turns is {quote(turns)}; give objects with input_ids and labels")
        return Turns([_turn(turn, reading) for turn in turns])
    messages = _with_system(read_messages(layout, values[layout]), values)
    return _chat(layout, messages, values)


def _with_system(messages: list[Message], values: dict[str, Any]) -> list[Message]:
    system = read_text("system", values.get("system", ""))
    if not system or messages[0].values == {"role": "system", "content": system}:
        return messages
    return [plain_message("system", "system", system), *messages]


def _chat(field: str, messages: list[Message], values: dict[str, Any]) -> Chat:
    if not any(message.is_answer for message in messages):
        raise MaskingError(f"{field} has no assistant turn, so nothing to train on; add one")
    return Chat(messages, read_tools(values.get("tools")))


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "text" not in first


def _as_messages(field: str, role: str, value: Any) -> list[Message]:
    if _is_chat(value):
        return read_messages(field, value)
    return [plain_message(field, role, read_text(field, value))]


def _prompt(key: str, values: dict[str, Any]) -> Body:
    if key == "prompt" and not _is_chat(values[key]):
        return Text(read_text(key, values[key]))
    messages = _with_system(read_messages(key, values[key]), values)
    if messages[-1].is_answer and (key == "prompt" or len(messages) == 1):
        raise MaskingError(f"{key} ends with the assistant's turn; end it with the one before")
    return Chat(messages[: -1 if messages[-1].is_answer else None], read_tools(values.get("tools")))


def _answered(prompt: Any, field: str, values: dict[str, Any], *, is_judged: bool) -> Body:
    if prompt is None:
        raise MaskingError(f"it has {field} but no prompt; add one")
    if not (_is_chat(prompt) or _is_chat(values[field])):
        return Text(read_text("prompt", prompt), read_text(field, values[field]))
    history = [
        replace(
            each, weight=0.0 if is_judged or each.is_answer and not each.weight else each.weight
        )
        for each in _as_messages("prompt", "user", prompt)
    ]
    answer = _chat(field, _as_messages(field, ASSISTANT, values[field]), values)
    return replace(answer, messages=history + answer.messages)


def _pair(values: dict[str, Any]) -> list[Body]:
    if "rejected" not in values:
        raise MaskingError("it has chosen but no rejected; add it")
    prompt, sides = values.get("prompt"), {key: values[key] for key in ("chosen", "rejected")}
    first, second = sides.values()
    # As in TRL, both sides may begin with the prompt.
    repeats_prompt = _is_chat(first) and not read_messages("chosen", first)[0].is_answer
    if prompt is None or (repeats_prompt and _is_chat(second) and first[0] == second[0]):
        if not (type(first) is type(second) and isinstance(first, str | list)):
            raise MaskingError("it has no prompt; add one")
        pairs = zip(first[:-1], second[:-1], strict=False)
        length = len(os.path.commonprefix([[a == b for a, b in pairs], [True] * len(first)]))
        if isinstance(first, str):
            length = len(first[:length].removesuffix(" "))
        prompt, sides = first[:length] or None, {key: sides[key][length:] for key in sides}
    return [_answered(prompt, key, {**values, **sides}, is_judged=True) for key in sides]


def _label(label: Any) -> bool:
    if not isinstance(label, bool | int | float) or label not in (0, 1):
        raise MaskingError(
            f"label is {quote(label)}; use true for a desirable answer and false for an "
            "undesirable one, or list label in the loader's ignore_columns"
        )
    return bool(label)


def _tokens(values: dict[str, Any], reading: Reading, is_from_mds: bool) -> Body:
    inputs = _ids("input_ids", values["input_ids"], reading)
    if "labels" not in values and not ("loss_mask" in values and reading.decoder_only_format):
        raise MaskingError("it has input_ids alone; add labels or loss_mask to say what is trained")
    labels = _ids("labels", values["labels"], reading) if "labels" in values else inputs
    if (
        is_from_mds
        and "loss_mask" not in values
        and IGNORE_INDEX not in labels
        and labels != inputs
    ):
        return Turns([(inputs, labels)])  # llm-foundry's older form: a prompt and its answer.
    mask = values.get("loss_mask", 1)
    mask = [mask] * len(labels) if isinstance(mask, int | float) else mask
    real = values.get("attention_mask", [1] * len(inputs))
    aligned = [("loss_mask", mask, "labels", labels), ("attention_mask", real, "input_ids", inputs)]
    aligned += [("labels", labels, "input_ids", inputs)] if reading.decoder_only_format else []
    for name, given, other, wanted in aligned:
        if not isinstance(given, list) or len(given) != len(wanted):
            found = f"has {len(given)} values" if isinstance(given, list) else f"is {quote(given)}"
            raise MaskingError(f"{name} {found} but {other} has {len(wanted)}; give one per token")
    weights = [
        require_number(f"loss_mask[{at}]", int(each) if type(each) is bool else each, 0, MAX_WEIGHT)
        for at, each in enumerate(mask)
    ]

    def unpadded(column: list[Any]) -> list[Any]:
        return [each for each, is_real in zip(column, real, strict=True) if is_real]

    if not reading.decoder_only_format:
        return Tokens(unpadded(inputs), labels, weights)
    return Tokens(unpadded(inputs), unpadded(labels), unpadded(weights))


def _turn(turn: dict[str, Any], reading: Reading) -> tuple[list[int], list[int]]:
    prompt, answer = (
        _ids(f"turns.{key}", turn.get(key), reading) for key in ("input_ids", "labels")
    )
    return prompt, answer


def _ids(field: str, given: Any, reading: Reading) -> list[int]:
    if isinstance(given, bytes):
        given = np.frombuffer(given, dtype=reading.token_encoding_type).tolist()
    if not isinstance(given, list):
        raise MaskingError(f"{field} is {quote(given)}; give a list of token ids")
    for at, token in enumerate(given):
        is_ignored = field == "labels" and token == IGNORE_INDEX
        if type(token) is not int or not (is_ignored or 0 <= token <= _MAX_TOKEN):
            also = f", or {IGNORE_INDEX} to leave it out" if field == "labels" else ""
            raise MaskingError(f"{field}[{at}] is {quote(token)}; give a token id{also}")
    return given
