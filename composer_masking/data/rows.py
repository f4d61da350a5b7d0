"""Read a record of any format into a row, and check what it holds. No tokenizer is needed yet."""

import os.path
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from composer_masking.config import IGNORE_INDEX
from composer_masking.data.formats import (
    CHATS,
    INSTRUCTION,
    LABELS,
    SIDES,
    columns_read,
    format_of,
    prompt_of_pair,
    with_usual_names,
)
from composer_masking.data.messages import (
    ASSISTANT,
    Message,
    from_json,
    is_message,
    plain_message,
    read_messages,
    read_text,
    read_tools,
)
from composer_masking.data.records import SAME_CELLS, Record
from composer_masking.data.settings import MAX_WEIGHT, Reading, require_source_name
from composer_masking.errors import MaskingError, NeedsSetting, quote, require_number
from composer_masking.plan.dataset_info import RowKind

_MAX_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Text:
    prompt: str
    answer: str | None = None
    #: Whether the row gave them as one text, which has to keep its tokens.
    is_one_text: bool = False


@dataclass(frozen=True)
class Document:
    """Plain text, all of which is trained."""

    text: str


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


Body = Text | Document | Chat | Tokens | Turns


@dataclass(frozen=True)
class Row:
    """A record whose format has been told and checked, and which is not yet tokenized."""

    kind: RowKind
    #: One, or a pair's two. Each comes with whether it is desirable, if the row says.
    bodies: list[tuple[Body, bool | None]]
    weight: float
    source: str | None
    #: What its format does not read. A reward gets them.
    other_columns: dict[str, Any]


def read_row(record: Record, reading: Reading) -> Row:
    values = {
        key: value
        for key, value in record.values.items()
        if value is not None and key not in reading.ignore_columns
    }
    values = with_usual_names(values, reading, is_from_csv=record.is_from_csv)
    try:
        format_key = format_of(values, reading)
    except MaskingError as error:
        if not record.is_from_csv:
            raise
        # A row of another width is then taken for the header, or all cells for one.
        cure = f"{error.cure}\nIf those are not its columns, {SAME_CELLS}"
        raise type(error)(error.problem, cure) from None
    bodies: list[tuple[Body, bool | None]]
    used: set[str]
    if format_key is None:
        key = next(key for key in ("prompt", *CHATS) if key in values)
        kind, bodies, used = RowKind.PROMPTS, [(_prompt(key, values, reading), None)], {key}
    else:
        used = columns_read(format_key, values)
        kind, bodies = _bodies(format_key, values, reading, record)
        used -= set() if isinstance(bodies[0][0], Chat) else {"tools"}
    for body, _ in bodies if reading.reading_version > 1 else ():
        _require_whole_answers(body)
    source = values.get("source")
    return Row(
        kind,
        bodies,
        require_number("weight", record.as_value(values.get("weight", 1)), 0, MAX_WEIGHT),
        None if source is None else require_source_name("source", source),
        {key: value for key, value in values.items() if key not in used},
    )


def _bodies(
    format_key: str, values: dict[str, Any], reading: Reading, record: Record
) -> tuple[RowKind, list[tuple[Body, bool | None]]]:
    if format_key in SIDES:
        sides = _pair(format_key, values, reading)
        return RowKind.PAIRS, list(zip(sides, (True, False), strict=True))
    if format_key == "text":
        if not reading.decoder_only_format:
            raise MaskingError(
                "it has only text, and a seq2seq model needs an input too",
                "give prompt and response",
            )
        return RowKind.ANSWERS, [(Document(read_text("text", values["text"])), None)]
    if format_key == "input_ids":
        return RowKind.ANSWERS, [(_tokens(values, reading, record.is_from_mds), None)]
    if format_key == "turns":
        turns = values["turns"]
        if not (isinstance(turns, list) and turns and all(isinstance(t, dict) for t in turns)):
            raise MaskingError(f"turns is {quote(turns)}", "give objects with input_ids and labels")
        return RowKind.ANSWERS, [(Turns([_turn(turn, reading) for turn in turns]), None)]

    key = next((key for key in LABELS if key in values), None)
    label = None if key is None else _label(key, record.as_value(values[key]))
    body: Body
    if format_key == "output":
        body = _instructed("output", values, reading, is_judged=key is not None)
    elif format_key in ("response", "completion"):
        body = _answered("prompt", format_key, values, reading, is_judged=key is not None)
    else:
        messages = read_messages(format_key, values[format_key], reading.ignore_columns)
        _require_an_answer(format_key, messages)
        # A label judges the last answer.
        last = max(at for at, message in enumerate(messages) if message.is_answer)
        messages = [*_untrained(messages[:last]), messages[last]] if key else messages
        body = _chat(messages, values)
    return RowKind.ANSWERS if key is None else RowKind.LABELLED, [(body, label)]


def _require_whole_answers(body: Body) -> None:
    for first, second in pairwise(body.messages if isinstance(body, Chat) else ()):
        weights = {1 if each.weight is None else each.weight for each in (first, second)}
        if first.is_answer and second.is_answer and len(weights) > 1:
            raise MaskingError(
                f"{first.field} and {second.field} are both the assistant's and weigh differently, "
                "but the chat template would end a turn between them",
                "join them, or give the row as input_ids and loss_mask",
            )


def _instructed(field: str, values: dict[str, Any], reading: Reading, *, is_judged: bool) -> Body:
    """Return the answer in the column ``field``, behind an Alpaca row's instruction."""
    if not reading.as_chat:
        return Text(_instruction(values), read_text(field, values[field]))
    parts = (read_text(key, values.get(key, "")) for key in INSTRUCTION)
    asked = {**values, "instruction": "\n\n".join(filter(None, parts))}
    return _answered("instruction", field, asked, reading, is_judged=is_judged)


def _instruction(values: dict[str, Any]) -> str:
    """Return alpaca's prompt, after any system text and earlier exchanges."""

    def ask(instruction: str, details: str = "") -> str:
        parts = {"Instruction": instruction, "Input": details}
        asked = "".join(f"### {heading}:\n{text}\n\n" for heading, text in parts.items() if text)
        return f"{asked}### Response:\n"

    earlier = "".join(f"{ask(question)}{answer}\n\n" for question, answer in _history(values))
    last = ask(*(read_text(key, values.get(key, "")) for key in INSTRUCTION))
    return _with_system_text(earlier + last, values)


def _history(values: dict[str, Any]) -> list[tuple[str, str]]:
    history = from_json("history", values.get("history") or [])
    if not (
        isinstance(history, list)
        and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    ):
        raise NeedsSetting(
            f"history is {quote(history)}",
            "give a list of [question, answer] pairs, or list history in the loader's "
            "ignore_columns",
        )
    return [(read_text("history", asked), read_text("history", said)) for asked, said in history]


def _with_system_text(prompt: str, values: dict[str, Any]) -> str:
    system = read_text("system", values.get("system", ""))
    return f"{system}\n\n{prompt}" if system else prompt


def _plain_prompt(prompt: Any, values: dict[str, Any]) -> str:
    if values.get("history") and _history(values):
        raise NeedsSetting(
            "it has history, for which a prompt of plain text has no place",
            "give the prompt as messages, or list history in the loader's ignore_columns",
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
        raise MaskingError(f"{field} has no assistant turn, so nothing to train on", "add one")


def _is_chat(value: Any) -> bool:
    return is_message(value[0] if isinstance(value, list) and value else value)


def _as_messages(field: str, role: str, value: Any, reading: Reading) -> list[Message]:
    if _is_chat(value):
        return read_messages(field, value, reading.ignore_columns)
    return [plain_message(field, role, read_text(field, value))]


def _prompt(key: str, values: dict[str, Any], reading: Reading) -> Body:
    if key == "prompt" and not _is_chat(values[key]):
        if reading.as_chat and read_text(key, values[key]):
            return _chat(_as_messages(key, "user", values[key], reading), values)
        return Text(_plain_prompt(values[key], values))
    messages = read_messages(key, values[key], reading.ignore_columns)
    if messages[-1].is_answer and (key == "prompt" or len(messages) == 1):
        raise MaskingError(f"{key} ends with the assistant's turn", "end it with the one before")
    return _chat(messages[: -1 if messages[-1].is_answer else None], values)


def _answered(
    asked_in: str, field: str, values: dict[str, Any], reading: Reading, *, is_judged: bool
) -> Body:
    """Return the answer in the column ``field``, behind the prompt in the column ``asked_in``."""
    if (prompt := values.get(asked_in)) is None:
        raise MaskingError(f"it has {field} but no prompt", "add one")
    if not (_is_chat(prompt) or _is_chat(values[field])):
        question, text = read_text(asked_in, prompt), read_text(field, values[field])
        if not reading.as_chat:
            return Text(_plain_prompt(prompt, values), text)
        if not (question and (text or is_judged)):
            return Text("", "")  # It is dropped, as it would be as text.
    answer = _as_messages(field, ASSISTANT, values[field], reading)
    _require_an_answer(field, answer)
    first = next(at for at, message in enumerate(answer) if message.is_answer)
    asked = _merged(_as_messages(asked_in, "user", prompt, reading), answer[:first], field)
    asked = [
        replace(message, weight=0.0)
        if is_judged or (message.is_answer and not message.weight)
        else message
        for message in asked
    ]
    return _chat(asked + answer[first:], values)


def _merged(prompt: list[Message], lead: list[Message], field: str) -> list[Message]:
    """Return the messages before an answer. Its own field's ``lead`` may repeat the prompt."""
    asked, leading = (
        [(message.values["role"], message.values["content"].strip()) for message in messages]
        for messages in (prompt, lead)
    )
    if any(leading[at : at + len(asked)] == asked for at in range(len(leading))):
        return lead
    sizes = range(min(len(asked), len(leading)), 0, -1)
    overlap = next((size for size in sizes if asked[-size:] == leading[:size]), 0)
    if lead and not overlap and asked[-1][0] == "user":
        raise NeedsSetting(
            f"prompt and {field} begin with different messages, so it is unclear what was asked",
            "make them agree, or list prompt in the loader's ignore_columns",
        )
    return prompt + lead[overlap:]


def _pair(chosen: str, values: dict[str, Any], reading: Reading) -> list[Body]:
    if SIDES[chosen] not in values:
        raise MaskingError(f"it has {chosen} but no {SIDES[chosen]}", "add it")
    sides = {key: values[key] for key in (chosen, SIDES[chosen])}
    asked_in = prompt_of_pair(chosen, values) or "prompt"
    if asked_in == "instruction":
        return [_instructed(key, values, reading, is_judged=True) for key in sides]
    if asked_in in CHATS:
        values = {**values, asked_in: from_json(asked_in, values[asked_in])}
    elif asked_in == "input" and isinstance(request := values["input"], dict):  # OpenAI's.
        asked_in = "input.messages"
        values = {"tools": request.get("tools"), **values, asked_in: request.get("messages")}
    prompt = values.get(asked_in)
    if prompt is None and all(isinstance(side, str) for side in sides.values()):
        # As in TRL, the prompt is what both sides begin with.
        common = os.path.commonprefix(list(sides.values())).removesuffix(" ")
        if common:
            asked = _plain_prompt(common, values)
            return [Text(asked, side[len(common) :], is_one_text=True) for side in sides.values()]
    if not all(map(_is_chat, sides.values())):
        return [_answered(asked_in, key, values, reading, is_judged=True) for key in sides]

    chats = {key: read_messages(key, sides[key], reading.ignore_columns) for key in sides}
    first, second = chats.values()
    pairs = zip(first[:-1], second[:-1], strict=False)
    length = len(list(takewhile(lambda pair: pair[0].values == pair[1].values, pairs)))
    if not length or (prompt is not None and first[0].is_answer):
        return [_answered(asked_in, key, values, reading, is_judged=True) for key in sides]
    asked_in_chat = first[:length]
    if prompt is not None:
        stated = _as_messages(asked_in, "user", prompt, reading)
        asked_in_chat = _merged(stated, asked_in_chat, chosen)
    for key, messages in chats.items():
        _require_an_answer(key, messages[length:])
    return [_chat(_untrained(asked_in_chat) + chat[length:], values) for chat in chats.values()]


def _label(key: str, label: Any) -> bool:
    if not isinstance(label, bool | int | float) or label not in (0, 1):
        raise NeedsSetting(
            f"{key} is {quote(label)}",
            f"use true for a desirable answer and false for an undesirable one, or list {key} in "
            "the loader's ignore_columns",
        )
    return bool(label)


def _tokens(values: dict[str, Any], reading: Reading, is_from_mds: bool) -> Body:
    inputs = _ids("input_ids", values["input_ids"], reading)
    if "labels" not in values and not ("loss_mask" in values and reading.decoder_only_format):
        raise MaskingError(
            "it has input_ids alone", "add labels or loss_mask to say what is trained"
        )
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
    for name, array, other, wanted in aligned:
        if not isinstance(array, list) or len(array) != len(wanted):
            state = f"has {len(array)} values" if isinstance(array, list) else f"is {quote(array)}"
            raise MaskingError(
                f"{name} {state} but {other} has {len(wanted)}", "give one per token"
            )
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
        raise MaskingError(f"{field} is {quote(given)}", "give a list of token ids")
    for at, token in enumerate(given):
        is_ignored = field == "labels" and token == IGNORE_INDEX
        if type(token) is not int or not (is_ignored or 0 <= token <= _MAX_TOKEN):
            also = f", or {IGNORE_INDEX} to leave it out" if field == "labels" else ""
            raise MaskingError(f"{field}[{at}] is {quote(token)}", f"give a token id{also}")
    return given
