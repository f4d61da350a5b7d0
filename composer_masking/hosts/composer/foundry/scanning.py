"""Take each row through one of llm-foundry's own loaders, and note what happens to it."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from llmfoundry.data.finetuning import tasks
from streaming import StreamingDataset

from composer_masking.audit.inspect.scanning import IN_ANY_TEXT, LOOKS_LIKE_WEIGHTS, RowScan
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.errors import MaskingError, describe_error
from composer_masking.hosts.composer.foundry.loading import source_of, stitched, target_rules

_THEIR_COLUMNS = {"turns", "input_ids", "labels", "prompt", "response", "completion", "messages"}


class FoundryScan(RowScan):
    """Also scans the loaders ``text``, whose rows have no answers, and ``finetuning``."""

    def scan(self, loader: Mapping[str, Any], max_new_tokens: int) -> list[str]:
        before = set(self._cases.looked_for)
        if loader["name"] == "text":
            self._scan_text()
        elif loader["name"] != "finetuning":
            return super().scan(loader, max_new_tokens)
        else:
            try:
                self._scan_finetuning(loader["dataset"])
            except MaskingError as error:
                self._cases.looked_for = before
                return [f"not every row was compared with its tokens: {describe_error(error)}"]
        return self._notes()

    def _scan_text(self) -> None:
        self._cases.looked_for.add("column_ignored")
        for index, (_, record) in enumerate(self._streamed()):
            self._columns(record.values.keys() - {"text", "tokens"}, record.where)
            if not self._cases.unplaced:
                return
            sample = self._dataset[index]
            tokens = sample["input_ids"] if isinstance(sample, Mapping) else sample.tolist()
            self._cases.place(record.where, [tokens])

    def _scan_finetuning(self, options: Mapping[str, Any]) -> None:
        self._cases.looked_for.update(IN_ANY_TEXT)
        if isinstance(self._dataset, StreamingDataset):
            for index, (_, record) in enumerate(self._streamed()):
                self._columns(record.values.keys() - _THEIR_COLUMNS, record.where)
                self._note_row(record.where, record.values, self._dataset[index], options)
            return
        source = source_of(options)
        preprocess = find_preprocessing(source)
        for record in itertools.chain.from_iterable(find_rows(source)):
            values = preprocess(record.values) if preprocess else record.values
            dropped = record.values.keys() - values.keys()
            self._columns(filter(LOOKS_LIKE_WEIGHTS.search, dropped), record.where)
            tokenized = tasks.tokenize_formatted_example(values, self._comparer.tokenizer)
            self._note_row(record.where, values, tokenized, options)

    def _columns(self, names: Iterable[str], where: str) -> None:
        for name in sorted(set(names) - self.other_columns.keys()):
            self.other_columns[name] = None
            if LOOKS_LIKE_WEIGHTS.search(name):
                self._cases.add("column_ignored", where=where, example=name)

    def _note_row(
        self, where: str, values: Mapping[str, Any], tokenized: Any, options: Mapping[str, Any]
    ) -> None:
        comparer, turns, limit = self._comparer, tokenized["turns"], options["max_seq_len"]
        is_causal, eos = options["decoder_only_format"], comparer.tokenizer.eos_token_id
        prompts, responses = target_rules(options)
        start = comparer.start_of(turns[0]["input_ids"])
        if not all(turn["input_ids"] and turn["labels"] for turn in turns):
            self._cases.add("rows_dropped", where=where, example=start)
            return
        inputs, labels = stitched(turns, options, eos)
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
