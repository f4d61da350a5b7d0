"""Tell a record's format by its columns, or say how to map columns that fit none."""

import json
import re
from collections.abc import Mapping
from typing import Any

from composer_masking.data.messages import from_json, is_message, read_messages
from composer_masking.data.settings import Reading
from composer_masking.data.traces import with_messages
from composer_masking.errors import MaskingError, NeedsSetting, quote

CHATS = ("messages", "conversations")
INSTRUCTION = ("instruction", "input")
# TRL's name for a KTO row's judgement, and LLaMA-Factory's.
LABELS = ("label", "kto_tag")
#: The column that tells a pair, and that of its other side.
SIDES = {"chosen": "rejected", "preferred_output": "non_preferred_output"}

_CONTEXT = ("system", "history", "tools")
# The column that tells a format, and the others that the format reads.
_FORMATS = {
    "response": ("prompt", *LABELS, *_CONTEXT),
    "completion": ("prompt", *LABELS, *_CONTEXT),
    "output": (*INSTRUCTION, *LABELS, *_CONTEXT),
    **dict.fromkeys(CHATS, (*LABELS, *_CONTEXT)),
    "input_ids": ("labels", "loss_mask", "attention_mask"),
    "turns": (),
    **{side: (other, *_CONTEXT) for side, other in SIDES.items()},
    "text": (),
}
_KNOWN = {*_FORMATS, *(key for keys in _FORMATS.values() for key in keys), "weight", "source"}
# Other trainers read these, so a row that leaves one unread is not the row that was meant.
_MEANINGFUL = (
    *LABELS,
    *SIDES.values(),
    *"system history rejected_response tool_responses chat_template_kwargs completion_mask "
    "assistant_masks".split(),
)
_NAMES_OF_PROMPTS = "prompt instruction question query problem input inputs user".split()
_NAMES_OF_ANSWERS = (
    "response completion answer output outputs solution target targets assistant".split()
)


def with_usual_names(
    values: dict[str, Any], reading: Reading, *, is_from_csv: bool
) -> dict[str, Any]:
    """Return the columns without the capitals and spaces that a table's header may have."""
    if is_from_csv:
        values = _renamed(values, str.strip)
    is_told = values.keys() & {*_FORMATS, "prompt"}
    if not is_told or (is_from_csv and reading.reading_version > 1):
        values = _renamed(values, lambda key: key.strip().lower())
    values = {key: value for key, value in values.items() if key not in reading.ignore_columns}
    return _as_a_pair(with_messages(values), reading)


def _as_a_pair(values: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Return a pair of whole chats as ``chosen`` and ``rejected``."""
    chosen = "chosen_messages" if "chosen_messages" in values else "messages"
    others = [key for key in ("rejected_messages", "rejected_response") if values.get(key)]
    if reading.prompts_only or "chosen" in values or chosen not in values or len(others) != 1:
        return values
    rest = dict(values)
    won, lost = from_json(chosen, rest.pop(chosen)), rest.pop(others[0])
    if others == ["rejected_response"]:  # It stands in for the last answer.
        if not (isinstance(won, list) and read_messages(chosen, won[-1:])[-1].is_answer):
            raise MaskingError(
                f"it has rejected_response, but {chosen} does not end with the chosen one",
                "end it with the assistant's turn",
            )
        is_a_chat = isinstance(lost, list) and all(map(is_message, lost))
        lost = won[:-1] + (lost if is_a_chat else [{"role": "assistant", "content": lost}])
    return {**rest, "chosen": won, "rejected": from_json(others[0], lost)}


def _renamed(values: dict[str, Any], rename: Any) -> dict[str, Any]:
    names = {key: rename(key) if rename(key) in _KNOWN else key for key in values}
    is_ambiguous = len(set(names.values())) < len(names)
    return values if is_ambiguous else {names[key]: value for key, value in values.items()}


def format_of(values: dict[str, Any], reading: Reading) -> str | None:
    """Return the column that tells the row's format, or None for a prompt alone."""
    if reading.prompts_only:
        if not {"prompt", *CHATS} & values.keys():
            raise MaskingError(f"it has only {_listed(values)}", "give it a prompt")
        return None
    present = [key for key in _FORMATS if key in values and key != "text"]
    if "instruction" not in values and "output" in present:
        present.remove("output")
    if len(present) == 2 and present[0] in CHATS and present[1] in SIDES and "prompt" not in values:
        last = read_messages(present[0], values[present[0]], reading.ignore_columns)[-1]
        present = present if last.is_answer else present[1:]
    if len(present) > 1:
        raise NeedsSetting(
            f"it has both {present[0]} and {present[1]}, so it fits two layouts",
            "remove one, or list it in the loader's ignore_columns",
        )
    if present in (["response"], ["completion"]) and "prompt" not in values:
        raise NeedsSetting(f"it has {present[0]} but no prompt", _how_to_map(values, "add one"))
    if present:
        return present[0]
    if "prompt" in values and "rejected" not in values:
        return None
    if "text" in values:
        return "text"
    cure = (
        "give prompt and response, instruction and output, messages, text, input_ids and labels, "
        "or prompt, chosen and rejected"
    )
    raise NeedsSetting(
        f"it has only {_listed(values)}, which is no known layout",
        _how_to_map(values, cure) + _how_to_convert(values),
    )


def columns_read(format_key: str, values: dict[str, Any]) -> set[str]:
    """Return the columns that a format reads, and refuse the row if another would matter."""
    used = {format_key, *_FORMATS[format_key], "weight", "source"}
    if format_key in SIDES and (asked := prompt_of_pair(format_key, values)):
        used.update(INSTRUCTION if asked == "instruction" else [asked])
    for key in _MEANINGFUL:
        if key not in used and values.get(key, "") not in ("", [], {}):
            raise NeedsSetting(
                f"it has {key}, which would change its meaning but is not read beside {format_key}",
                "rewrite the row without it, or list it in the loader's ignore_columns",
            )
    return used


def prompt_of_pair(side: str, values: dict[str, Any]) -> str | None:
    """Return the column that holds a pair's prompt, or None if its sides begin with that."""
    if key := next((key for key in ("prompt", "instruction", *CHATS) if key in values), None):
        return key
    if isinstance(values.get("input"), dict):
        return "input"
    sides = [values.get(key) for key in (side, SIDES[side])]
    for key in ("question", "input"):
        are_texts = all(isinstance(text, str) for text in (values.get(key), *sides))
        if are_texts and not all(values[key] in str(text) for text in sides):
            return key
    return None


def candidates_in(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the columns that could each stand for those of a known format.

    >>> candidates_in({"id": 7, "Answer": "4", "question": "2 + 2?"})
    {'prompt': ['question'], 'response': ['Answer']}
    >>> candidates_in({"question": "2 + 2?", "response_j": "4", "response_k": "5"})
    {'prompt': ['question'], 'response': ['response_j', 'response_k']}
    """
    lists = {key: value for key, value in values.items() if isinstance(value, list) and value}
    if chats := [key for key in lists if all(map(is_message, lists[key]))]:
        return {"messages": chats}
    texts = [key for key, value in values.items() if isinstance(value, str)]
    if len(texts) < 2:
        return {"text": texts} if texts else {}

    def is_named(key: str, names: list[str]) -> bool:
        return bool({*re.findall("[a-z]+", key.lower())} & {*names}) and not _is_an_id(key)

    asked = [key for key in texts if is_named(key, _NAMES_OF_PROMPTS)]
    answered = [key for key in texts if is_named(key, _NAMES_OF_ANSWERS) and key not in asked]
    others = [key for key in texts if key not in (*asked, *answered) and not _is_an_id(key)]
    return {"prompt": asked or others or texts, "response": answered or others or texts}


def _is_an_id(key: str) -> bool:
    return key.strip().lower().endswith("id")


def _how_to_map(values: dict[str, Any], otherwise: str) -> str:
    if not (columns := candidates_in(values)):
        return otherwise
    lines = "".join(
        f"\n    {name}: {json.dumps(keys[0])}"
        if len(keys) == 1
        else f"\n    {name}: ???  # Choose among {_listed(dict.fromkeys(keys))}."
        for name, keys in columns.items()
    )
    return f"{otherwise}. Or map its columns, beside data_files:\n  preprocessing_fn:{lines}"


def _how_to_convert(values: dict[str, Any]) -> str:
    taken = "".join(f"\n      # row[{quote(key)}]" for key in list(values)[:12])
    return (
        "\nOr convert each row, with `preprocessing_fn: my_rows:convert` there, and in my_rows.py:"
        f'\n  def convert(row):{taken}\n      return {{"prompt": ..., "response": ...}}'
    )


def _listed(values: dict[str, Any], most: int = 20) -> str:
    names = [*map(quote, list(values)[:most]), *["..."] * (len(values) > most)]
    return f"[{', '.join(names)}]" if names else "empty columns"
