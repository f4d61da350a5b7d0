"""`inspect` for a config of llm-foundry's, with its model, its algorithms and its own loaders."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmfoundry.data.finetuning import tasks
from llmfoundry.data.finetuning.dataloader import build_collate_fn
from llmfoundry.utils.builders import build_composer_model

from composer_masking.audit.inspect.findings import InspectReport, RowReport
from composer_masking.audit.inspect.inspection import Inspection
from composer_masking.audit.inspect.one_row import describe_row, find_row, spans_in
from composer_masking.audit.yamls.reading import loaders_in, remote_place
from composer_masking.data.finding import find_preprocessing
from composer_masking.data.records import Record
from composer_masking.data.settings import Source, read_settings
from composer_masking.errors import describe_error, errors_from
from composer_masking.hosts.composer.algorithms import collect_options
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.foundry import loading
from composer_masking.hosts.composer.foundry.devices import replace_gpu_settings
from composer_masking.hosts.composer.foundry.scanning import FoundryScan
from composer_masking.hosts.composer.foundry.validation import build_algorithms, validate
from composer_masking.models.driver import ModelDriver

# llm-foundry builds these without reading or making any weights.
_BUILT_ON_META = ("hf_causal_lm", "hf_t5", "mpt_causal_lm")


class _FoundryInspection(Inspection):
    scan_class = FoundryScan

    def build(
        self, where: str, loader: dict[str, Any], rows: int, scratch: Path, seed: int
    ) -> tuple[Any, Callable[[Any], Any]]:
        if loader["name"] == "masked_finetuning":
            with errors_from(where):
                return super().build(where, loader, rows, scratch, seed)
        spec = loading.build_loader(where, loader, self.tokenizer, rows, scratch, seed)
        return spec.dataloader, spec.batch_transforms


def inspect_config(config: dict[str, Any], **flags: Any) -> InspectReport:
    config = validate(config, "inspect")
    options, tokenizer = collect_options(build_algorithms(config)), loading.build_tokenizer(config)
    model = _build_without_weights(config["model"], tokenizer)
    return _FoundryInspection(config, tokenizer, *model, options, **flags).run()


def inspect_row(config: dict[str, Any], place: str, *, read_remote: bool) -> RowReport:
    config = validate(config, "inspect")
    where, source, record = find_row(_sources(config, read_remote), place)
    loader = loaders_in(config)[where]
    describe = _as_finetuning_reads_it if loader["name"] == "finetuning" else describe_row
    return describe(where, loader, source, record, loading.build_tokenizer(config))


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
