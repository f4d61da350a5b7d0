"""Tell a record's format, and check what it holds. No tokenizer is needed yet."""

import os.path
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from composer_masking.config import IGNORE_INDEX
from composer_masking.data.messages import (
    ASSISTANT,
    Message,
    from_json,
    plain_message,
    read_messages,
    read_text,
    read_tools,
)
from composer_masking.data.records import Record
from composer_masking.data.settings import MAX_WEIGHT, Reading, require_source_name
from composer_masking.errors import MaskingError, quote, require_number
from composer_masking.plan.dataset_info import RowKind

_CONTEXT = ("system", "history", "tools")
_INSTRUCTION = ("instruction", "input")
# TRL's name for a KTO row's judgement, and LLaMA-Factory's.
_LABELS = ("label", "kto_tag")
# The column that tells a layout, and the others that the layout reads.
_LAYOUTS = {
    "response": ("prompt", *_LABELS, *_CONTEXT),
    "completion": ("prompt", *_LABELS, *_CONTEXT),
    "output": (*_INSTRUCTION, *_LABELS, *_CONTEXT),
    "messages": (*_LABELS, *_CONTEXT),
    "conversations": (*_LABELS, *_CONTEXT),
    "input_ids": ("labels", "loss_mask", "attention_mask"),
    "turns": (),
    "chosen": ("prompt", "rejected", *_CONTEXT),
}
# Other trainers read these, so a row that leaves one unread is not the row that was meant.
_MEANINGFUL = (
    *_LABELS,
    *"system history rejected rejected_response tool_responses chat_template_kwargs "
    "completion_mask assistant_masks".split(),
)
_MAX_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Text:
    prompt: str
    answer: str | None = None
    #: Whether the row gave them as one text, which has to keep its tokens.
    is_one_text: bool = False


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None

    def with_message(self, at: int, message: Message) -> "Chat":
        return replace(self, messages=[*self.messages[:at], message, *self.messages[at + 1 :]])

    def with_values(self, at: int, **values: Any) -> "Chat":
        return self.with_message(at, self.messages[at].with_values(**values))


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
    """A record whose format has been told and checked, and which is not yet tokenized."""

    kind: RowKind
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
        kind, bodies, used = RowKind.PROMPTS, [(_prompt(key, values, reading), None)], {key}
    else:
        used = {layout, *_LAYOUTS[layout], "weight", "source"}
        if layout == "chosen" and "prompt" not in values and "instruction" in values:
            used.update(_INSTRUCTION)
        _refuse_unread(values, used, layout)
        kind, bodies = _bodies(layout, values, reading, record)
        used -= set() if isinstance(bodies[0][0], Chat) else {"tools"}
    source = values.get("source")
    return Row(
        kind,
        bodies,
        require_number("weight", record.as_value(values.get("weight", 1)), 0, MAX_WEIGHT),
        None if source is None else require_source_name("source", source),
        {key: value for key, value in values.items() if key not in used},
    )


def _refuse_unread(values: dict[str, Any], used: set[str], layout: str) -> None:
    for key in _MEANINGFUL:
        if key not in used and values.get(key, "") not in ("", [], {}):
            raise MaskingError(
                f"it has {key}, which would change its meaning but is not read beside {layout}; "
                "rewrite the row without it, or list it in the loader's ignore_columns"
            )


def _layout_of(values: dict[str, Any], reading: Reading) -> str | None:
    # None is a prompt alone.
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


def _bodies(
    layout: str, values: dict[str, Any], reading: Reading, record: Record
) -> tuple[RowKind, list[tuple[Body, bool | None]]]:
    if layout == "chosen":
        return RowKind.PAIRS, list(zip(_pair(values, reading), (True, False), strict=True))
    if layout == "input_ids":
        return RowKind.ANSWERS, [(_tokens(values, reading, record.is_from_mds), None)]
    if layout == "turns":
        turns = values["turns"]
        if not (isinstance(turns, list) and turns and all(isinstance(t, dict) for t in turns)):
            raise MaskingError(f"turns is {quote(turns)}; give objects with input_ids and labels")
        return RowKind.ANSWERS, [(Turns([_turn(turn, reading) for turn in turns]), None)]

    key = next((key for key in _LABELS if key in values), None)
    label = None if key is None else _label(key, record.as_value(values[key]))
    body: Body
    if layout == "output":
        body = Text(_instruction(values), read_text("output", values["output"]))
    elif layout in ("response", "completion"):
        body = _answered(values.get("prompt"), layout, values, reading, is_judged=key is not None)
    else:
        messages = read_messages(layout, values[layout], reading.ignore_columns)
        _require_an_answer(layout, messages)
        # A label judges the last answer.
        last = max(at for at, message in enumerate(messages) if message.is_answer)
        messages = [*_untrained(messages[:last]), messages[last]] if key else messages
        body = _chat(messages, values)
    return RowKind.ANSWERS if key is None else RowKind.LABELLED, [(body, label)]


def _instruction(values: dict[str, Any]) -> str:
    """Return alpaca's prompt, after any system text and earlier exchanges."""

    def ask(instruction: str, details: str = "") -> str:
        parts = {"Instruction": instruction, "Input": details}
        asked = "".join(f"### {heading}:\n{text}\n\n" for heading, text in parts.items() if text)
        return f"{asked}### Response:\n"

    earlier = "".join(f"{ask(question)}{answer}\n\n" for question, answer in _history(values))
    last = ask(*(read_text(key, values.get(key, "")) for key in _INSTRUCTION))
    return _with_system_text(earlier + last, values)


def _history(values: dict[str, Any]) -> list[tuple[str, str]]:
    history = from_json("history", values.get("history") or [])
    if not (
        isinstance(history, list)
        and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    ):
        raise MaskingError(
            f"history is {quote(history)}; give a list of [question, answer] pairs, or list "
            "history in the loader's ignore_columns"
        )
    return [(read_text("history", asked), read_text("history", said)) for asked, said in history]


def _with_system_text(prompt: str, values: dict[str, Any]) -> str:
    system = read_text("system", values.get("system", ""))
    return f"{system}\n\n{prompt}" if system else prompt


def _plain_prompt(prompt: Any, values: dict[str, Any]) -> str:
    if values.get("history") and _history(values):
        raise MaskingError(
            "it has history, for which a prompt of plain text has no place; give the prompt as "
            "messages, or list history in the loader's ignore_columns"
        )
    return _with_system_text(read_text("prompt", prompt), values)


def _chat(messages: list[Message], values: dict[str, Any]) -> Chat:
    """Return the messages as a chat, with the row's ``system``, ``history`` and ``tools``."""
    earlier = [
        plain_message(f"history[{at}]", role, text)
        for at, exchange in enumerate(_history(values))
        for role, text in zip(("user", ASSISTANT), exchange, strict=True)
    ]
    start = int(messages[0].values["role"] in ("system", "developer"))
    messages = [*messages[:start], *_untrained(earlier), *messages[start:]]
    system = read_text("system", values.get("system", ""))
    if system and messages[0].values != {"role": "system", "content": system}:
        messages = [plain_message("system", "system", system), *messages]
    return Chat(messages, read_tools(values.get("tools")))


def _untrained(messages: list[Message]) -> list[Message]:
    return [replace(message, weight=0.0) for message in messages]


def _require_an_answer(field: str, messages: list[Message]) -> None:
    if not any(message.is_answer for message in messages):
        raise MaskingError(f"{field} has no assistant turn, so nothing to train on; add one")


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "text" not in first


def _as_messages(field: str, role: str, value: Any, reading: Reading) -> list[Message]:
    if _is_chat(value):
        return read_messages(field, value, reading.ignore_columns)
    return [plain_message(field, role, read_text(field, value))]


def _prompt(key: str, values: dict[str, Any], reading: Reading) -> Body:
    if key == "prompt" and not _is_chat(values[key]):
        return Text(_plain_prompt(values[key], values))
    messages = read_messages(key, values[key], reading.ignore_columns)
    if messages[-1].is_answer and (key == "prompt" or len(messages) == 1):
        raise MaskingError(f"{key} ends with the assistant's turn; end it with the one before")
    return _chat(messages[: -1 if messages[-1].is_answer else None], values)


def _answered(
    prompt: Any, field: str, values: dict[str, Any], reading: Reading, *, is_judged: bool
) -> Body:
    if prompt is None:
        raise MaskingError(f"it has {field} but no prompt; add one")
    if not (_is_chat(prompt) or _is_chat(values[field])):
        return Text(_plain_prompt(prompt, values), read_text(field, values[field]))
    answer = _as_messages(field, ASSISTANT, values[field], reading)
    _require_an_answer(field, answer)
    first = next(at for at, message in enumerate(answer) if message.is_answer)
    asked = _merged(_as_messages("prompt", "user", prompt, reading), answer[:first], field)
    asked = [
        replace(message, weight=0.0)
        if is_judged or (message.is_answer and not message.weight)
        else message
        for message in asked
    ]
    return _chat(asked + answer[first:], values)


def _merged(prompt: list[Message], lead: list[Message], field: str) -> list[Message]:
    """Return the messages before an answer. Its own field's ``lead`` may repeat the prompt."""
    ours, theirs = (
        [(message.values["role"], message.values["content"].strip()) for message in messages]
        for messages in (prompt, lead)
    )
    if any(theirs[at : at + len(ours)] == ours for at in range(len(theirs))):
        return lead
    sizes = range(min(len(ours), len(theirs)), 0, -1)
    overlap = next((size for size in sizes if ours[-size:] == theirs[:size]), 0)
    if lead and not overlap and ours[-1][0] == "user":
        raise MaskingError(
            f"prompt and {field} begin with different messages, so it is unclear what was asked; "
            "make them agree, or list prompt in the loader's ignore_columns"
        )
    return prompt + lead[overlap:]


def _pair(values: dict[str, Any], reading: Reading) -> list[Body]:
    if "rejected" not in values:
        raise MaskingError("it has chosen but no rejected; add it")
    prompt, sides = values.get("prompt"), {key: values[key] for key in ("chosen", "rejected")}
    if prompt is None and "instruction" in values:
        return [Text(_instruction(values), read_text(key, sides[key])) for key in sides]
    if prompt is None and all(isinstance(side, str) for side in sides.values()):
        # As in TRL, the prompt is what both sides begin with.
        common = os.path.commonprefix(list(sides.values())).removesuffix(" ")
        if common:
            asked = _plain_prompt(common, values)
            return [Text(asked, side[len(common) :], is_one_text=True) for side in sides.values()]
    if not all(map(_is_chat, sides.values())):
        return [_answered(prompt, key, values, reading, is_judged=True) for key in sides]

    chats = {key: read_messages(key, sides[key], reading.ignore_columns) for key in sides}
    first, second = chats.values()
    pairs = zip(first[:-1], second[:-1], strict=False)
    length = len(list(takewhile(lambda pair: pair[0].values == pair[1].values, pairs)))
    if not length or (prompt is not None and first[0].is_answer):
        return [_answered(prompt, key, values, reading, is_judged=True) for key in sides]
    asked_in_chat = first[:length]
    if prompt is not None:
        given = _as_messages("prompt", "user", prompt, reading)
        asked_in_chat = _merged(given, asked_in_chat, "chosen")
    for key, messages in chats.items():
        _require_an_answer(key, messages[length:])
    return [_chat(_untrained(asked_in_chat) + chat[length:], values) for chat in chats.values()]


def _label(key: str, label: Any) -> bool:
    if not isinstance(label, bool | int | float) or label not in (0, 1):
        raise MaskingError(
            f"{key} is {quote(label)}; use true for a desirable answer and false for an "
            f"undesirable one, or list {key} in the loader's ignore_columns"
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
        require_number(
            f"loss_mask[{at}]", int(weight) if type(weight) is bool else weight, 0, MAX_WEIGHT
        )
        for at, weight in enumerate(mask)
    ]

    def unpadded(column: list[Any]) -> list[Any]:
        return [value for value, is_real in zip(column, real, strict=True) if is_real]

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
