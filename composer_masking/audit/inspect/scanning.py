"""Take each row of the data through its loader's tokenizing, and compare its text and tokens."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from composer_masking.audit.inspect.findings import FindingCounts
from composer_masking.data.finding import find_rows
from composer_masking.data.notes import ABOUT_COLUMNS, WARNINGS
from composer_masking.data.records import Record
from composer_masking.data.rows import Chat, Row, Text
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.templates import Template
from composer_masking.data.tokenizing import RowTokenizer, TokenRow, first_prompt
from composer_masking.errors import MaskingError, quote
from composer_masking.plan.dataset_info import RowKind

LOOKS_LIKE_WEIGHTS = re.compile(r"weight|(?<!attention_)mask|^(train|loss)\b")
IN_ANY_TEXT = (
    "answers_cut rows_dropped turns_untrained text_dropped special_token_misplaced boundary_split "
    "column_ignored"
).split()
# A few copies are usual in any data.
_MANY_COPIES = 5
_OUR_NOTES = {"rows_too_long": "rows_dropped", "rows_empty": "rows_dropped"}
_EXCERPT = 60


class RowScan:
    """Notes what happens to each row of the data. ``limit`` bounds the rows read of a stream.

    For an evaluation loader, ``trained`` has the ``prompts`` of the train loader's scan.
    """

    def __init__(
        self,
        cases: FindingCounts,
        comparer: "TextComparer",
        dataset: Any,
        limit: int | None,
        trained: Mapping[int, str] | None = None,
    ) -> None:
        #: By the hash of each row's first prompt, where that was first seen.
        self.prompts: dict[int, str] = {}
        self._trained, self._copies = trained, Counter[int]()
        self.lengths: Counter[int] = Counter()
        self.other_columns: dict[str, None] = {}
        self._noted_columns: set[tuple[str, str]] = set()
        self._cases, self._comparer, self._dataset, self._limit = cases, comparer, dataset, limit

    def scan(self, loader: Mapping[str, Any], max_new_tokens: int) -> list[str]:
        """Scan the rows of a loader's config. Return any notes for the report."""
        if loader["name"] != "masked_finetuning":
            return [f"the rows of {loader['name']} were not compared with their tokens"]
        settings = read_settings(loader["dataset"], holdout=loader.get("holdout", False))
        self._scan_ours(settings, max_new_tokens)
        return self._notes()

    def _notes(self) -> list[str]:
        ignored = ", ".join(map(quote, self.other_columns))
        return [f"the loader does not read these columns: {ignored}"] if ignored else []

    def _scan_ours(self, settings: Settings, max_new_tokens: int) -> None:
        cases = self._cases
        tokenizers = [
            RowTokenizer(self._comparer.tokenizer, settings.reading, each)
            for each in settings.sources
        ]
        records: Iterable[tuple[int, Record]] = (
            (at, record)
            for at, source in enumerate(settings.sources)
            for stretch in find_rows(source)
            for record in stretch
        )
        cases.looked_for.update(_OUR_NOTES.get(note, note) for note in WARNINGS)
        cases.looked_for.update(["column_unread", "unknown_key_trained", *IN_ANY_TEXT])
        for source, record in self._streamed() if settings.is_streamed else records:
            row, whole = tokenizers[source].whole(record)
            if whole.is_held_out != settings.holdout:
                continue
            fitted = tokenizers[source].fitted(row, whole)
            self._note_ours(row, whole, fitted, tokenizers[source])
            if row.kind == RowKind.PROMPTS and settings.reading.decoder_only_format:
                for example in fitted.examples:
                    is_skipped = (
                        len(example.input_ids) + max_new_tokens > settings.reading.max_seq_len
                    )
                    cases.add("prompts_without_room", is_skipped, where=record.where)

    def _note_repeats(self, where: str, prompt: Any, content: Any, start: str | None) -> None:
        """Note a row that asks what a trained one does, or that is one of many copies."""
        asked, whole = hash(repr(prompt)), hash(repr(content))
        self.prompts.setdefault(asked, where)
        if self._trained is not None:
            example = f"it asks what {self._trained.get(asked)} does"
            self._cases.add("also_trained", asked in self._trained, where=where, example=example)
        self._copies[whole] += 1
        count = self._copies[whole]
        copies = count if count == _MANY_COPIES else count > _MANY_COPIES
        self._cases.add("rows_copied", copies, where=where, example=start)

    def _streamed(self) -> Iterator[tuple[int, Record]]:
        from composer_masking.data.streams import read_record  # It needs `streaming`.

        indices = range(self._dataset.num_samples)[: self._limit]
        return (read_record(self._dataset, index) for index in indices)

    def _found(
        self, kind: str, where: str, excerpts: Iterable[str | None], most: int | None = 1
    ) -> None:
        cases = [excerpt for excerpt in excerpts if excerpt is not None][:most]
        self._cases.add(kind, len(cases), where=where, example=next(iter(cases), None))

    def _note_ours(self, row: Row, whole: TokenRow, fitted: TokenRow, reader: RowTokenizer) -> None:
        comparer, where, is_causal = self._comparer, whole.where, reader.reading.decoder_only_format
        sequences = [example.input_ids for example in whole.examples]
        self._cases.place(where, sequences)
        start = comparer.start_of(sequences[0]) if sequences else None
        if sequences:
            self._note_repeats(where, first_prompt(row), whole.examples, start)
        self.lengths.update([fitted.needed_length] if whole.examples else [])
        for kind, detail in fitted.notes:
            if kind not in ABOUT_COLUMNS:
                kind = _OUR_NOTES.get(kind, kind)
                self._cases.add(kind, where=where, example=start, cure=detail or None)
            elif (kind, detail) not in self._noted_columns:
                self._noted_columns.add((kind, detail))
                if kind == "column_ignored":
                    self.other_columns[detail] = None
                    kind = kind if LOOKS_LIKE_WEIGHTS.search(detail) else "column_unread"
                self._cases.add(kind, where=where, example=detail)
        if row.kind == RowKind.PROMPTS or not whole.examples:
            return
        sequences += [] if is_causal else [example.labels for example in whole.examples]
        doubled = (comparer.misplaced_token(sequence, None) for sequence in sequences)
        self._found("special_token_misplaced", where, doubled)
        texts = [body for body, _ in row.bodies if isinstance(body, Text) and is_causal]
        splits = (comparer.split_boundary(text.prompt, text.answer or "") for text in texts)
        self._found("boundary_split", where, splits)
        answers = [body.answer or "" for body, _ in row.bodies if isinstance(body, Text)]
        for body, _ in row.bodies:
            turns = (
                [message for message in body.messages if message.is_answer]
                if isinstance(body, Chat)
                else []
            )
            turns = turns[-1:] if reader.reading.target_responses == "last" else turns
            answers += [turn.values["content"] for turn in turns if turn.weight != 0]
        labels = [label for example in whole.examples for label in example.labels]
        self._found(
            "text_dropped",
            where,
            (comparer.dropped_text(answer, labels) for answer in answers),
            None,
        )


class TextComparer:
    """Compares a row's text with its tokens, under one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        try:
            end_of_turn = Template(tokenizer, {}).ending().token
        except MaskingError:
            end_of_turn = None
        self._bos = tokenizer.bos_token_id
        ends = filter(None, [tokenizer.eos_token, end_of_turn])
        self._ends = {tokenizer.convert_tokens_to_ids(token) for token in ends}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token >= 0]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def misplaced_token(self, tokens: Sequence[int], text: str | None) -> str | None:
        """Return the text around a stray BOS or end token. One of each may surround ``text``."""
        marks = self._ends | {self._bos}
        places = [at for at, token in enumerate(tokens) if token in marks]
        for first, second in pairwise(places):
            is_blank = second - first < 4 and not self.decode(tokens[first + 1 : second]).strip()
            if tokens[first] == tokens[second] and is_blank:
                return self._around(tokens, second)
        if text is None or not places:
            return None
        written = self.encode(text)
        expected = [token for token in written if token in marks]
        last_word = self.encode(text.rstrip())[-1:]
        if places[0] == 0 and tokens[0] == self._bos and written[:1] != [self._bos]:
            places.pop(0)
        if places and places[-1] == len(tokens) - 1 and not self._ends.intersection(last_word):
            places.pop()
        for at, wanted in zip(places, [*expected, None], strict=False):
            if tokens[at] != wanted:
                return self._around(tokens, at)
        return None

    def split_boundary(self, prompt: str, answer: str) -> str | None:
        apart, joined = self.encode(prompt), self.encode(prompt + answer)
        if joined[: len(apart)] == apart:
            return None
        return f"{prompt[-_EXCERPT // 2 :]}|{answer[: _EXCERPT // 2]}"

    def dropped_text(self, answer: str, tokens: Sequence[int]) -> str | None:
        """Return any of the answer that the tokens lack, ignoring spaces, case and Unicode form."""
        kept = _squeezed(self.decode(tokens))
        forms = (answer, json.dumps(answer, ensure_ascii=False)[1:-1])
        if any(_squeezed(form) in kept for form in forms):
            return None
        lost = next((word for word in answer.split() if _squeezed(word) not in kept), answer)
        return answer[answer.index(lost) :][:_EXCERPT]

    def start_of(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens[:_EXCERPT])[:_EXCERPT]

    def end_of(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens[-_EXCERPT:])[-_EXCERPT:]

    def _around(self, tokens: Sequence[int], at: int) -> str:
        return self.decode(tokens[max(at - 6, 0) : at + 4])


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
