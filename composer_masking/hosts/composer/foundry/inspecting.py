"""`inspect` for a config of llm-foundry's, with its model, its algorithms and its own loaders."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from llmfoundry.data.finetuning import tasks
from llmfoundry.data.finetuning.dataloader import build_collate_fn
from llmfoundry.utils.builders import build_composer_model
from streaming import StreamingDataset

from composer_masking.audit.inspect.findings import RowReport
from composer_masking.audit.inspect.inspection import Inspection
from composer_masking.audit.inspect.one_row import describe_row, find_row, spans_in
from composer_masking.audit.inspect.scanning import IN_ANY_TEXT, LOOKS_LIKE_WEIGHTS, RowScan
from composer_masking.audit.yamls.devices import replace_gpu_settings
from composer_masking.audit.yamls.reading import loaders_in, remote_place
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.records import Record
from composer_masking.data.settings import Source, read_settings
from composer_masking.errors import MaskingError, describe_error, errors_from
from composer_masking.hosts.composer.algorithms import collect_options
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.foundry import loading
from composer_masking.hosts.composer.foundry.loading import source_of, stitched, target_rules
from composer_masking.hosts.composer.foundry.validation import build_algorithms, validate
from composer_masking.models.driver import ModelDriver

# llm-foundry builds these without reading or making any weights.
_BUILT_ON_META = ("hf_causal_lm", "hf_t5", "mpt_causal_lm")
_THEIR_COLUMNS = {"turns", "input_ids", "labels", "prompt", "response", "completion", "messages"}


class _FoundryScan(RowScan):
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


class _FoundryInspection(Inspection):
    scan_class = _FoundryScan

    def build(
        self, where: str, loader: dict[str, Any], rows: int, scratch: Path, seed: int
    ) -> tuple[Any, Callable[[Any], Any]]:
        if loader["name"] == "masked_finetuning":
            with errors_from(where):
                return super().build(where, loader, rows, scratch, seed)
        spec = loading.build_loader(where, loader, self.tokenizer, rows, scratch, seed)
        return spec.dataloader, spec.batch_transforms


def inspect_config(config: dict[str, Any], row: str | None = None, **flags: Any) -> Any:
    """Return the InspectReport of a config, or the RowReport of the row at this place."""
    config = validate(config, "inspect")
    if row is not None:
        where, source, record = find_row(_sources(config, flags["read_remote"]), row)
        loader = loaders_in(config)[where]
        describe = _as_finetuning_reads_it if loader["name"] == "finetuning" else describe_row
        return describe(where, loader, source, record, loading.build_tokenizer(config))
    options, tokenizer = collect_options(build_algorithms(config)), loading.build_tokenizer(config)
    model = _build_without_weights(config["model"], tokenizer)
    return _FoundryInspection(config, tokenizer, *model, options, **flags).run()


def _sources(config: dict[str, Any], read_remote: bool) -> Iterator[tuple[str, Source]]:
    for where, loader in loaders_in(config).items():
        if remote_place(loader) and not read_remote:
            continue
        if loader["name"] == "masked_finetuning":
            yield from ((where, source) for source in read_settings(loader["dataset"]).sources)
        elif loader["name"] == "finetuning":
            yield where, loading.source_of(loader["dataset"])


def _as_finetuning_reads_it(
    where: str, loader: dict[str, Any], source: Source, record: Record, tokenizer: Any
) -> RowReport:
    dataset = {**loader["dataset"], "packing_ratio": None, "max_leftover_bins_to_keep": None}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    preprocess = find_preprocessing(source) or dict
    with errors_from(record.where):
        tokens = tasks.tokenize_formatted_example(preprocess(record.values), tokenizer)
        collate, _ = build_collate_fn({**loader, "dataset": dataset}, tokenizer, 1)
    rules = collate.target_prompts, collate.target_responses, dataset["decoder_only_format"]
    if not tasks.is_valid_ift_example(dataset["max_seq_len"], *rules, tokens):
        why = "it is too long, or its prompt or its answer is empty"
        return RowReport(record.where, where, False, [], [], [why])
    return RowReport(record.where, where, False, [spans_in(collate([tokens]), tokenizer)], [""], [])


def _build_without_weights(model: dict[str, Any], tokenizer: Any) -> tuple[ModelDriver | None, str]:
    """Return the driver of the config's model, or None and why it cannot be built."""
    model, name = copy.deepcopy(model), model["name"]
    if name not in _BUILT_ON_META:
        return None, "it is not one of llm-foundry's"
    list(replace_gpu_settings(model, on_gpu=False))
    for key in ("name", "master_weights_dtype", "pretrained_lora_id_or_path"):
        model.pop(key, None)
    model["init_device"] = "meta"
    if name != "mpt_causal_lm":
        model.update(pretrained=False, trust_remote_code=False)
    try:
        return driver_for(build_composer_model(name, model, tokenizer)), ""
    except Exception as error:
        return None, describe_error(error)
