"""Take each row of the data through its loader's own tokenizing, and note what happens to it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llmfoundry.data.finetuning import collator, tasks
from streaming import StreamingDataset

from composer_masking.audit.foundry.loading import source_of
from composer_masking.audit.inspect.comparing import TextComparer
from composer_masking.audit.inspect.findings import FindingCounts
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.notes import ABOUT_COLUMNS, WARNINGS
from composer_masking.data.records import Record
from composer_masking.data.rows import Chat, Row, Text
from composer_masking.data.settings import Settings
from composer_masking.data.streams import read_record
from composer_masking.data.tokenizing import RowTokenizer, TokenRow, first_prompt
from composer_masking.plan.dataset_info import RowKind

_LOOKS_LIKE_WEIGHTS = re.compile(r"weight|(?<!attention_)mask|^(train|loss)\b")
_IN_ANY_TEXT = (
    "answers_cut rows_dropped turns_untrained text_dropped special_token_misplaced boundary_split "
    "column_ignored"
).split()
_THEIR_COLUMNS = {"turns", "input_ids", "labels", "prompt", "response", "completion", "messages"}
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

    def of_text(self) -> None:
        """Scan llm-foundry's ``text`` loader, whose rows have no answers."""
        self._cases.looked_for.add("column_ignored")
        for index, (_, record) in enumerate(self._streamed()):
            self._columns(record.values.keys() - {"text", "tokens"}, record.where)
            if not self._cases.unplaced:
                return
            sample = self._dataset[index]
            tokens = sample["input_ids"] if isinstance(sample, Mapping) else sample.tolist()
            self._cases.place(record.where, [tokens])

    def of_ours(self, settings: Settings, max_new_tokens: int) -> None:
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
        cases.looked_for.update(["column_unread", "unknown_key_trained", *_IN_ANY_TEXT])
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

    def of_finetuning(self, options: Mapping[str, Any]) -> None:
        self._cases.looked_for.update(_IN_ANY_TEXT)
        if isinstance(self._dataset, StreamingDataset):
            for index, (_, record) in enumerate(self._streamed()):
                self._columns(record.values.keys() - _THEIR_COLUMNS, record.where)
                self._note_theirs(record.where, record.values, self._dataset[index], options)
            return
        source = source_of(options)
        preprocess = find_preprocessing(source)
        for record in itertools.chain.from_iterable(find_rows(source)):
            values = preprocess(record.values) if preprocess else record.values
            dropped = record.values.keys() - values.keys()
            self._columns(filter(_LOOKS_LIKE_WEIGHTS.search, dropped), record.where)
            tokenized = tasks.tokenize_formatted_example(values, self._comparer.tokenizer)
            self._note_theirs(record.where, values, tokenized, options)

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
        indices = range(self._dataset.num_samples)[: self._limit]
        return (read_record(self._dataset, index) for index in indices)

    def _columns(self, names: Iterable[str], where: str) -> None:
        for name in sorted(set(names) - self.other_columns.keys()):
            self.other_columns[name] = None
            if _LOOKS_LIKE_WEIGHTS.search(name):
                self._cases.add("column_ignored", where=where, example=name)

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
                    kind = kind if _LOOKS_LIKE_WEIGHTS.search(detail) else "column_unread"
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

    def _note_theirs(
        self, where: str, values: Mapping[str, Any], tokenized: Any, options: Mapping[str, Any]
    ) -> None:
        comparer, turns, limit = self._comparer, tokenized["turns"], options["max_seq_len"]
        is_causal, eos = options["decoder_only_format"], comparer.tokenizer.eos_token_id
        prompts = str(options.get("target_prompts") or tasks.DEFAULT_TARGET_PROMPTS).lower()
        responses = str(options.get("target_responses") or tasks.DEFAULT_TARGET_RESPONSES).lower()
        start = comparer.start_of(turns[0]["input_ids"])
        if not all(turn["input_ids"] and turn["labels"] for turn in turns):
            self._cases.add("rows_dropped", where=where, example=start)
            return
        if is_causal:
            inputs, labels = collator.stitch_turns_decoder_only(turns, prompts, responses, eos)
        else:
            inputs, labels = collator.stitch_turns_encoder_decoder(turns, eos)
        asked = [each["content"] for each in values.get("messages", ()) if each["role"] == "user"]
        prompt = next(iter(asked), values.get("prompt"))
        prompt = prompt.strip() if isinstance(prompt, str) else list(turns[0]["input_ids"])
        self._note_repeats(where, prompt, (inputs, labels), start)
        self.lengths[max(len(inputs), len(labels))] += 1
        self._cases.place(where, [inputs])
        if not tasks.is_valid_ift_example(limit, prompts, responses, is_causal, tokenized):
            self._cases.add("rows_dropped", where=where, example=start)
            return
        if max(len(inputs), len(labels)) > limit:
            kind, tokens = (
                ("answers_cut", labels) if len(labels) > limit else ("prompts_cut", inputs)
            )
            self._cases.add(
                kind,
                where=where,
                example=comparer.end_of((inputs if is_causal else tokens)[:limit]),
            )
        untrained = turns[:-1] if responses == "last" else []
        self._found(
            "turns_untrained", where, (comparer.start_of(t["labels"]) for t in untrained), None
        )

        pieces, answers = _texts_of(values, comparer.tokenizer)
        written = ["".join(itertools.chain.from_iterable(pieces)) or None]
        if not is_causal:
            last = pieces[-1][1] if pieces else None
            written = [written[0] and written[0].removesuffix(last or ""), last]
        sides = zip([inputs] if is_causal else [inputs, labels], written, strict=True)
        self._found(
            "special_token_misplaced", where, itertools.starmap(comparer.misplaced_token, sides)
        )
        splits = itertools.starmap(comparer.split_boundary, pieces if is_causal else [])
        self._found("boundary_split", where, splits)
        pairs = zip(answers, (turn["labels"] for turn in turns), strict=False)
        self._found("text_dropped", where, itertools.starmap(comparer.dropped_text, pairs), None)


def _texts_of(values: Mapping[str, Any], tokenizer: Any) -> tuple[list[tuple[str, str]], list[str]]:
    """Return each turn's prompt and answer as `finetuning` tokenizes them, and the raw answers."""
    if "turns" in values or "input_ids" in values:
        return [], []
    if "prompt" in values:
        answer = values.get("response", values.get("completion", ""))
        return [(values["prompt"], answer)], [answer]
    contents = [
        message["content"] for message in values["messages"] if message["role"] == "assistant"
    ]
    answers = [
        content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        for content in contents
    ]
    return tasks._slice_chat_formatted_example(values, tokenizer), answers
