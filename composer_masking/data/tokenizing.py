"""From a record to its examples, fitted to ``max_seq_len``: tokens, labels and their weights."""

import hashlib
import json
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from composer_masking.config import IGNORE_INDEX
from composer_masking.data.chats import ChatTokenizer, WindowTokenizer, with_weights
from composer_masking.data.finding import Renaming, find_preprocessing
from composer_masking.data.notes import Note
from composer_masking.data.records import Record, require_sound
from composer_masking.data.rows import Body, Chat, Document, Row, Text, Tokens, Turns, read_row
from composer_masking.data.settings import Reading, Source
from composer_masking.data.splitting import split_chat, split_document, without_oldest_turns
from composer_masking.errors import MaskingError, NeedsSetting, describe_error
from composer_masking.plan.dataset_info import UNNAMED, WEIGHT_COLUMNS, RowKind


@dataclass
class TokenRow:
    """A row's examples, or none if it was dropped. Their weights are the messages' alone."""

    where: str
    kind: RowKind
    source: str | None
    weight: float
    examples: list[Tokens] = field(default_factory=list)
    desirable: list[bool] = field(default_factory=list)
    #: For a reward: the prompt's text, and the row's other columns as JSON.
    prompt: str = ""
    columns: str = "{}"
    end_token: int | None = None  # What ends an answer to it, if it is a chat.
    notes: list[Note] = field(default_factory=list)
    #: The least ``max_seq_len`` that would keep all its targets.
    needed_length: int = 0
    #: How many targets it has, and how many more it would have at that length.
    targets: int = 0
    lost: int = 0
    is_held_out: bool = False
    is_split: bool = False

    def pieces(self) -> list["TokenRow"]:
        """Return what a loader deals out. A split row's examples may go to different steps."""
        if self.is_split:
            return [replace(self, examples=[example]) for example in self.examples]
        return [self] if self.examples else []

    def as_stored(self) -> dict[str, Any]:
        return {
            "kind": self.kind.value,
            "source": UNNAMED if self.source is None else self.source,
            "weight": self.weight,
            "examples": [vars(example) for example in self.examples],
            "desirable": self.desirable,
            "where": self.where,
            "prompt": self.prompt,
            "columns": self.columns,
        }


def fit(row: TokenRow, reading: Reading, ending: list[int]) -> TokenRow:
    """Cut or drop the row, as ``too_long`` says. A cut encoder input keeps its ``ending``."""
    limit, is_causal = reading.max_seq_len, reading.decoder_only_format

    def last_target(example: Tokens) -> int:
        places = range(len(example.labels) - 1, -1, -1)
        scored = (at for at in places if example.weights[at] and example.labels[at] >= 0)
        return next(scored, -1)

    def needed(example: Tokens) -> int:
        if row.kind == RowKind.PROMPTS:
            return len(example.input_ids) + is_causal  # Room for one sampled token.
        return max(last_target(example) + 1, 0 if is_causal else len(example.input_ids))

    def cut(example: Tokens) -> Tokens:
        inputs = example.input_ids
        if not is_causal and len(inputs) > limit and inputs[-len(ending) :] == ending:
            inputs = inputs[: max(limit - len(ending), 0)] + ending
        return Tokens(inputs[:limit], example.labels[:limit], example.weights[:limit])

    whole = row.examples
    row = replace(row, needed_length=max(map(needed, whole)), notes=list(row.notes))
    row.examples = [cut(example) for example in whole]
    if row.needed_length <= limit:
        return row
    if reading.too_long == "error":
        raise MaskingError(
            f"{row.where}: it needs {row.needed_length:,} tokens, and max_seq_len is {limit:,}",
            "raise that, or set too_long to truncate, split or drop",
        )
    kept = [example for example in row.examples if last_target(example) >= is_causal]
    is_lost = not kept or (row.kind == RowKind.PAIRS and len(kept) < 2)
    if reading.too_long != "truncate" or is_lost:
        row.examples, kind = [], "rows_too_long"
    else:
        is_answer_cut = any(last_target(example) >= limit for example in whole)
        row.examples, kind = kept, "answers_cut" if is_answer_cut else "prompts_cut"
    row.notes.append((kind, ""))
    return row


class RowTokenizer:
    """Turns the records of one source into examples."""

    def __init__(self, tokenizer: Any, reading: Reading, source: Source) -> None:
        self.tokenizer, self.reading, self.source = tokenizer, reading, source
        self.chats = ChatTokenizer(tokenizer, reading.chat_template_kwargs)
        self.preprocess = find_preprocessing(source)
        bare, dressed = self.encode("a"), tokenizer("a")["input_ids"]
        at = next((at for at in range(len(dressed)) if dressed[at : at + len(bare)] == bare), 0)
        #: What the tokenizer puts around a text of its own accord.
        self._opening, self._ending = dressed[:at], dressed[at + len(bare) :]
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        spellings = {*special, *tokenizer.all_special_tokens}
        self._special = re.compile("|".join(map(re.escape, sorted(spellings))) or "(?!)")

    def __call__(self, record: Record) -> TokenRow:
        return self.fitted(*self.whole(record))

    def whole(self, record: Record) -> tuple[Row, TokenRow]:
        """Tokenize a record, whatever its length."""
        with record.named_in_errors():
            row, dropped_columns = self.read(record)
            whole = self._tokenize(record.where, row, dropped_columns)
        whole.targets = self._count_targets(whole)
        if self.reading.validation_fraction:
            whole.is_held_out = self.draw(record, row) < self.reading.validation_fraction
        return row, whole

    def fitted(self, row: Row, whole: TokenRow) -> TokenRow:
        """Return what ``max_seq_len`` and ``too_long`` leave of a whole row."""
        if not whole.examples:
            return whole
        fitted = fit(whole, self.reading, self._ending)
        if fitted.needed_length <= self.reading.max_seq_len:
            return fitted
        if self.reading.too_long == "split":
            with Record(whole.where, {}).named_in_errors():
                pieces = replace(whole, examples=self._split(row, whole))
            if pieces.examples:
                needed_length, fitted = fitted.needed_length, fit(pieces, self.reading, [])
                fitted.needed_length, fitted.is_split = needed_length, row.kind == RowKind.ANSWERS
        fitted.targets = self._count_targets(fitted)
        fitted.lost = max(whole.targets - fitted.targets, 0)
        if fitted.lost and fitted.is_split:
            fitted.notes.append(("answers_too_long", ""))
        return fitted

    def draw(self, record: Record, row: Row) -> float:
        """Return a row's number in [0, 1). It is held out if that is below the fraction.

        Only the seed and the row's first prompt decide it, so all answers to one question, and all
        turns of one chat, stay on one side.
        """
        content: Any = first_prompt(row)
        if self.reading.reading_version == 1:
            texts = [list(_texts(body)) or vars(body) for body, _ in row.bodies]
            content = record.values if self.preprocess else texts
        elif self.preprocess and not isinstance(self.preprocess, Renaming):
            # A function may word its prompt anew each time, around a text of the record.
            parts = [text for text in _strings(record.values) if text.strip() in str(content)]
            content = max(parts, key=len, default="").strip() or record.values
        text = json.dumps([self.reading.validation_seed, content], sort_keys=True, default=repr)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48

    def read(self, record: Record) -> tuple[Row, list[str]]:
        """Return a record's row, and the weight columns that the preprocessing function dropped."""
        values = self.preprocessed(record)
        dropped = [key for key in WEIGHT_COLUMNS if key in record.values and key not in values]
        dropped = [key for key in dropped if key not in self.reading.ignore_columns]
        reading, prompt = self.reading, values.get("prompt")
        if reading.as_chat and isinstance(prompt, str) and self.chats.template.has_written(prompt):
            reading = replace(reading, as_chat=False)
        return read_row(record._replace(values=values), reading), dropped

    def preprocessed(self, record: Record) -> dict[str, Any]:
        if self.preprocess is None:
            return record.values
        try:
            values = dict(self.preprocess(dict(record.values)))
        except MaskingError:
            raise
        except Exception as error:
            raise NeedsSetting(f"preprocessing_fn failed: {describe_error(error)!r}") from error
        return require_sound("what preprocessing_fn returns", values)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _count_targets(self, row: TokenRow) -> int:
        first = int(self.reading.decoder_only_format)
        return sum(
            weight != 0 and label >= 0
            for example in (row.examples if row.weight else ())
            for weight, label in zip(example.weights[first:], example.labels[first:], strict=True)
        )

    def _split(self, row: Row, whole: TokenRow) -> list[Tokens]:
        """Return the examples of a row that is too long, or none if it cannot be split."""
        reading, body = self.reading, row.bodies[0][0]
        if isinstance(body, Document):
            return list(split_document(whole.examples[0], self._opening, reading.max_seq_len))
        chats = [chat for chat, _ in row.bodies if isinstance(chat, Chat)]
        if len(chats) < len(row.bodies) or row.kind == RowKind.PROMPTS:
            return []

        def fits(chat: Chat) -> bool:
            return self._windows.needed_length(chat, reading) <= reading.max_seq_len

        if row.kind != RowKind.ANSWERS:
            sides = without_oldest_turns(chats, fits)
            return [example for side in sides for example in self._examples(side, row.kind, [])]
        windows = split_chat(with_weights(chats[0], reading, []), fits)
        return [each for chat in windows for each in self._windows.trained_examples(chat, reading)]

    @cached_property
    def _windows(self) -> WindowTokenizer:
        return WindowTokenizer(self.tokenizer, self.reading.chat_template_kwargs)

    def _tokenize(self, where: str, row: Row, dropped_columns: list[str]) -> TokenRow:
        source = row.source if self.source.name is None else self.source.name
        result = TokenRow(where, row.kind, source, row.weight)
        notes = result.notes
        if any(self._special.search(text) for body, _ in row.bodies for text in _texts(body)):
            notes.append(("special_token_in_text", ""))
        if row.kind == RowKind.PROMPTS:
            result.columns = json.dumps(row.other_columns, default=str)
            result.prompt, example = self._prompt(row.bodies[0][0], notes)
            groups = [[example] if example.input_ids else []]
        else:
            notes += [("column_ignored", key) for key in (*row.other_columns, *dropped_columns)]
            bodies = self._split_between_tokens([body for body, _ in row.bodies])
            groups = [self._examples(body, row.kind, notes) for body in bodies]
        if isinstance(row.bodies[0][0], Chat):
            result.end_token = self.chats.end_token(row.bodies[0][0])
        if row.kind == RowKind.PAIRS:
            notes[:] = dict.fromkeys(notes)  # Both sides may have made each.
        if row.kind != RowKind.ANSWERS and max(map(len, groups)) > 1:
            raise MaskingError(
                "its answer has several turns, which cannot be scored as one sequence with this "
                "template or model",
                "keep the last turn as the answer, and the rest as the prompt",
            )
        if not all(groups):
            notes.append(("rows_empty", ""))
            return result
        notes += _faults_of(row)
        result.examples = [example for group in groups for example in group]
        result.desirable = [
            is_desirable for _, is_desirable in row.bodies if is_desirable is not None
        ]
        return result

    def _prompt(self, body: Body, notes: list[Note]) -> tuple[str, Tokens]:
        if isinstance(body, Chat):
            text = self.chats.prompt(body, notes)
            tokens = self.encode(text)
        else:
            assert isinstance(body, Text)
            text, tokens = body.prompt, self._as_prompt(self.encode(body.prompt))
        width = len(tokens) if self.reading.decoder_only_format else 1
        return text, Tokens(tokens, [IGNORE_INDEX] * width, [0.0] * width)

    def _as_prompt(self, tokens: list[int]) -> list[int]:
        """Tokenize a prompt, without a second BOS and without an EOS before a causal answer."""
        opening, ending = self._opening, self._ending
        tokens = tokens if tokens[: len(opening)] == opening else opening + tokens
        if self.reading.decoder_only_format:
            return tokens + [token for token in ending if token not in self._eos]
        return tokens if tokens[len(tokens) - len(ending) :] == ending else tokens + ending

    def _split_between_tokens(self, bodies: list[Body]) -> list[Body]:
        # Two sides without a prompt share some text, which may end inside a token.
        texts = [body for body in bodies if isinstance(body, Text) and body.is_one_text]
        if not texts:
            return bodies
        sides = [self.encode(text.prompt + (text.answer or "")) for text in texts]
        length = len(commonprefix([self.encode(texts[0].prompt), *sides]))
        prompt = self._as_prompt(sides[0][:length])
        return [Turns([(prompt, self._with_eos(side[length:]))]) for side in sides]

    def _examples(self, body: Body, kind: RowKind, notes: list[Note]) -> list[Tokens]:
        reading = self.reading
        if kind != RowKind.ANSWERS:
            reading = replace(reading, target_prompts="none", target_responses="all")
        if isinstance(body, Tokens):
            return [body] if body.input_ids and body.labels else []
        if isinstance(body, Chat):
            return self.chats.examples(body, reading, notes)
        if isinstance(body, Document):
            tokens, opening = self.encode(body.text), self._opening
            tokens = self._with_eos(
                tokens if tokens[: len(opening)] == opening else opening + tokens
            )
            weights = [0.0] + [1.0] * (len(tokens) - 1)
            return [Tokens(tokens, tokens, weights)] if body.text.strip() else []
        if isinstance(body, Text):
            texts = [body.prompt, body.answer]
            prompt, answer = self.tokenizer(
                texts, add_special_tokens=False, verbose=False
            ).input_ids
            if self._opening and answer[: len(self._opening)] == self._opening:
                answer = answer[len(self._opening) :]
            # As in `finetuning`, an empty answer is kept only if the tokenizer ends it.
            is_kept = answer or self._ending or kind != RowKind.ANSWERS
            body = Turns([(self._as_prompt(prompt), self._with_eos(answer) if is_kept else [])])
        if not all(prompt and answer for prompt, answer in body.pairs):
            return []
        return self._stitch(body, reading, notes)

    def _with_eos(self, answer: list[int]) -> list[int]:
        return answer if answer[-1:] == self._eos else answer + self._eos

    def _stitch(self, turns: Turns, reading: Reading, notes: list[Note]) -> list[Tokens]:
        tokens: list[int] = []
        examples, weights = [], []
        for number, (prompt, answer) in enumerate(turns.pairs, start=1):
            is_last = number == len(turns.pairs)
            answer = self._with_eos(answer) if is_last else answer
            weight = float(is_last or reading.target_responses == "all")
            notes += [] if weight else [("turns_untrained", "")]
            if weight and not reading.decoder_only_format:
                examples.append(Tokens(tokens + prompt, answer, [weight] * len(answer)))
            tokens += prompt + answer
            weights += [float(len(prompt) >= reading.shortest_trained_prompt)] * len(prompt)
            weights += [weight] * len(answer)
        return [Tokens(tokens, tokens, weights)] if reading.decoder_only_format else examples


def first_prompt(row: Row) -> str | list[int]:
    """Return what a row begins by asking, without any system message, or else its whole text."""
    body = row.bodies[0][0]
    if isinstance(body, Chat):
        asked = (each for each in body.messages if each.values["role"] == "user")
        return next(asked, body.messages[-1]).values["content"].strip()
    if isinstance(body, Turns):
        return body.pairs[0][0]
    if isinstance(body, Tokens):
        is_trained = (
            weight and label >= 0 for weight, label in zip(body.weights, body.labels, strict=True)
        )
        length = len(list(takewhile(operator.not_, is_trained)))
        return body.input_ids[:length] if length > 1 else body.input_ids
    return (body.text if isinstance(body, Document) else body.prompt).strip()


def _faults_of(row: Row) -> Iterator[Note]:
    """Yield what is wrong with a row that can be trained all the same."""
    sides = [list(_texts(body)) for body, _ in row.bodies]
    if row.kind == RowKind.PAIRS and [*map(str.strip, sides[0])] == [*map(str.strip, sides[1])]:
        yield "sides_equal", ""
    answers = [body.answer for body, _ in row.bodies if isinstance(body, Text)]
    answers += [
        "".join(message.texts.values())
        for body, _ in row.bodies
        for message in (body.messages if isinstance(body, Chat) else ())
        if message.is_answer and message.weight != 0 and "tool_calls" not in message.values
    ]
    if any(answer is not None and not answer.strip() for answer in answers):
        yield "answers_empty", ""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _texts(body: Body) -> Iterator[str]:
    if isinstance(body, Text):
        yield from (body.prompt, body.answer or "")
    elif isinstance(body, Document):
        yield body.text
    elif isinstance(body, Chat):
        for message in body.messages:
            yield from message.texts.values()
            yield str([call["function"] for call in message.values.get("tool_calls", ())])
        yield str(body.tools or "")
