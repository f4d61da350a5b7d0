"""Take each row of the data through its loader's own tokenizing, and note what happens to it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from composer_masking.audit.inspect.comparing import TextComparer
from composer_masking.audit.inspect.findings import FindingCounts
from composer_masking.data.finding import find_rows
from composer_masking.data.notes import ABOUT_COLUMNS, WARNINGS
from composer_masking.data.records import Record
from composer_masking.data.rows import Chat, Row, Text
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.tokenizing import RowTokenizer, TokenRow, first_prompt
from composer_masking.errors import quote
from composer_masking.plan.dataset_info import RowKind

LOOKS_LIKE_WEIGHTS = re.compile(r"weight|(?<!attention_)mask|^(train|loss)\b")
IN_ANY_TEXT = (
    "answers_cut rows_dropped turns_untrained text_dropped special_token_misplaced boundary_split "
    "column_ignored"
).split()
# A few copies are usual in any data.
_MANY_COPIES = 5
_OUR_NOTES = {"rows_too_long": "rows_dropped", "rows_empty": "rows_dropped"}


class RowScan:
    """Notes what happens to each row of the data. ``limit`` bounds the rows read of a stream.

    For an evaluation loader, ``trained`` has the ``prompts`` of the train loader's scan.
    """

    def __init__(
        self,
        cases: FindingCounts,
        comparer: TextComparer,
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
            RowTokenizer(self._comparer.tokenizer, settings.reading, given)
            for given in settings.sources
        ]
        found: Iterable[tuple[int, Record]] = (
            (at, record)
            for at, source in enumerate(settings.sources)
            for stretch in find_rows(source)
            for record in stretch
        )
        cases.looked_for.update(_OUR_NOTES.get(note, note) for note in WARNINGS)
        cases.looked_for.update(["column_unread", "unknown_key_trained", *IN_ANY_TEXT])
        for source, record in self._streamed() if settings.is_streamed else found:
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
        found = [excerpt for excerpt in excerpts if excerpt is not None][:most]
        self._cases.add(kind, len(found), where=where, example=next(iter(found), None))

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
