"""`composer-masking inspect`: walk each loader's batches, then compare rows with tokens."""

import itertools
import math
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from composer.utils import reproducibility

from composer_masking.audit.foundry import loading
from composer_masking.audit.foundry.config import TRAIN_LOADER, loaders_in
from composer_masking.audit.foundry.validation import build_algorithms, validate
from composer_masking.audit.inspect.comparing import TextComparer
from composer_masking.audit.inspect.epoch import Epoch
from composer_masking.audit.inspect.estimate import Estimate, build_without_weights
from composer_masking.audit.inspect.findings import KINDS, InspectReport, LoaderReport, Setup
from composer_masking.audit.inspect.rows import RowScan
from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.batches import by_name
from composer_masking.config import DEFAULT_SEED, WeightingOptions
from composer_masking.data.loader import require_few_lost
from composer_masking.data.settings import Settings, read_settings
from composer_masking.errors import MaskingError, describe_error, quote
from composer_masking.hosts.composer.algorithms import (
    SkipMaskedTokens,
    StepAlgorithm,
    collect_options,
)
from composer_masking.hosts.composer.loader import (
    require_disjoint,
    require_same_format,
    require_usable,
    with_run_seed,
)
from composer_masking.masks import MaskRule, get_token_labels
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.plan.dataset_info import DatasetInfo, dataset_info_of, max_seq_len_of
from composer_masking.plan.examples import read_examples

Progress = Callable[[int, int | None], None]  # Batches done, and how many there are if known.


@dataclass(frozen=True)
class InspectRequest:
    samples: int = 3
    max_batches: int | None = None
    world_size: int = 1
    read_remote: bool = False


def run_inspection(
    config: dict[str, Any], request: InspectRequest, progress: Progress
) -> InspectReport:
    config = validate(config, "inspect")
    if config["global_train_batch_size"] % request.world_size:
        raise MaskingError(
            f"global_train_batch_size does not divide over {request.world_size} ranks"
        )
    loaders = loaders_in(config)
    if not request.read_remote:
        loading.require_local(loaders[TRAIN_LOADER])
    inspection = _Inspection(config, request, progress)
    with tempfile.TemporaryDirectory() as scratch:
        report = InspectReport(
            **vars(inspection.of(TRAIN_LOADER, loaders.pop(TRAIN_LOADER), Path(scratch)))
        )
        for where, loader in loaders.items():
            if loading.remote_place(loader) and not request.read_remote:
                report.notes.append(f"{where} was not read, as that needs --read-remote-data")
            else:
                report.eval_loaders.append(inspection.of(where, loader, Path(scratch)))
    return report


class _Inspection:
    """Walks the loaders of one config."""

    def __init__(self, config: dict[str, Any], request: InspectRequest, progress: Progress) -> None:
        self.config, self.request, self.progress = config, request, progress
        algorithms = [
            algorithm
            for algorithm in build_algorithms(config)
            if isinstance(algorithm, StepAlgorithm)
        ]
        self.listed = collect_options(algorithms) if algorithms else None
        # The estimate is for the defaults of `skip_masked_tokens`, if that is not listed.
        skips = any(isinstance(algorithm, SkipMaskedTokens) for algorithm in algorithms)
        self.options = collect_options(algorithms if skips else [*algorithms, SkipMaskedTokens()])
        self.tokenizer = loading.build_tokenizer(config)
        self.adapter, self.why_no_model = build_without_weights(config["model"], self.tokenizer)
        self.trained: DatasetInfo | None = None
        self.prompts: dict[int, str] = {}  # As in the train loader's RowScan.

    def of(self, where: str, loader: dict[str, Any], scratch: Path) -> LoaderReport:
        config, request, is_train = self.config, self.request, where == TRAIN_LOADER
        rows = config["global_train_batch_size"] // request.world_size
        size = config["device_train_microbatch_size"]
        if not is_train:
            rows = size = config["device_eval_batch_size"]
        reproducibility.seed_all(seed := config.get("seed", DEFAULT_SEED))
        whole = {**loader, "drop_last": False} if "drop_last" in loader else loader
        if loader["name"] == "masked_finetuning":  # Its refusal is reported as a finding.
            whole = {**whole, "dataset": {**loader["dataset"], "max_lost": 1}}
        with with_run_seed(seed):
            spec = loading.build_loader(where, whole, self.tokenizer, rows, scratch)
        comparer = TextComparer(self.tokenizer)  # The loader may have given it a template.
        drop_last = loader.get("drop_last", loader["name"] == "text")
        epoch = Epoch(spec.dataloader, request.world_size, drop_last, comparer)
        if dataset_info := dataset_info_of(spec.dataloader):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.trained = dataset_info if is_train else self.trained
                settings = read_settings(loader["dataset"], f"{where}.dataset")
                self._note_refusal(epoch, dataset_info, settings, is_train)
            epoch.cases.add("setting_ignored", 0)
            for warning in caught:
                problem, _, cure = str(warning.message).partition("; ")
                epoch.cases.add("setting_ignored", example=problem, cure=cure or None)
        estimate = Estimate(config, self.options, self.adapter, rows if size == "auto" else size)
        rule, titles = self._rule(loader), []
        samples: list[list[Span]] = []
        subset = config.get(f"{'train' if is_train else 'eval'}_subset_num_batches", -1)
        length = _least(epoch.length, None if subset < 0 else subset * request.world_size)
        total = _least(length, request.max_batches)
        for raw in itertools.islice(epoch, total):
            batch = by_name(spec.batch_transforms(raw), self.options.weighting.target_key)
            get_token_labels(batch)
            source = read_examples(batch, rule, WeightingOptions())
            epoch.add(source, documents_attend=self._documents_attend(batch))
            estimate.add(source, rule, max_seq_len_of(spec.dataloader))
            for row in range(min(request.samples * is_train - len(samples), len(source.examples))):
                samples.append(list(spans_of(source, row, comparer.decode)))
                titles.append(_title(batch, row, spec.dataloader))
            self.progress(epoch.batches, total)
        is_complete = epoch.batches != request.max_batches or epoch.batches == length
        if is_complete and (subset < 0 or epoch.batches == epoch.length):
            epoch.finish()
        if not (epoch.batches or epoch.cases.loses_every_row):
            raise MaskingError(f"{where} gave no batch", "give it data")

        limit = None if is_complete else epoch.data_rows
        dataset = getattr(spec.dataloader, "dataset", None)
        scan = RowScan(epoch.cases, comparer, dataset, limit, None if is_train else self.prompts)
        notes = [
            *self._scan(scan, loader, epoch),
            *(self._notes(epoch, estimate) if is_train else []),
        ]
        self.prompts = scan.prompts if is_train else self.prompts
        return self._report(
            where, loader, epoch, scan, estimate, is_complete, samples, titles, notes
        )

    def _report(
        self,
        where: str,
        loader: dict[str, Any],
        epoch: Epoch,
        scan: RowScan,
        estimate: Estimate,
        is_complete: bool,
        samples: list[list[Span]],
        titles: list[str],
        notes: list[str],
    ) -> LoaderReport:
        histograms, lengths = epoch.per_example, scan.lengths
        spread = {"min": 0, "median": 0.5, "p90": 0.9, "max": 1}
        return LoaderReport(
            loader=where,
            batches=epoch.batches,
            rows=histograms["slots"].total(),
            is_complete=is_complete,
            totals={
                key: sum(map(math.prod, histogram.items())) for key, histogram in histograms.items()
            },
            per_row={key: _quantiles(histogram, spread) for key, histogram in histograms.items()},
            skipping=estimate.positions,
            no_grad_positions=estimate.no_grad_positions,
            findings=list(epoch.cases.findings(Setup(loader["name"], self.listed is not None))),
            samples=samples,
            sample_titles=titles,
            data_rows=epoch.data_rows,
            max_seq_len=(loader.get("dataset") or {}).get("max_seq_len"),
            whole_at=_quantiles(lengths, {"95%": 0.95, "99%": 0.99, "100%": 1}) if lengths else {},
            lengths=[list(pair) for pair in sorted((lengths or histograms["real_tokens"]).items())],
            sources={name: dict(shares) for name, shares in epoch.sources.items()},
            looked_for=[kind for kind in KINDS if kind in epoch.cases.looked_for],
            notes=notes,
        )

    def _scan(self, scan: RowScan, loader: dict[str, Any], epoch: Epoch) -> list[str]:
        objective, before = self.options.policy_objective, set(epoch.cases.looked_for)
        if loader["name"] == "masked_finetuning":
            sampled = objective.options.max_new_tokens if isinstance(objective, OnPolicy) else 0
            scan.of_ours(
                read_settings(loader["dataset"], holdout=loader.get("holdout", False)), sampled
            )
        elif loader["name"] == "text":
            scan.of_text()
        elif loader["name"] != "finetuning":
            return [f"the rows of {loader['name']} were not compared with their tokens"]
        else:
            try:
                scan.of_finetuning(loader["dataset"])
            except MaskingError as error:
                epoch.cases.looked_for = before
                return [f"not every row was compared with its tokens: {describe_error(error)}"]
        ignored = ", ".join(map(quote, scan.other_columns))
        return [f"the loader does not read these columns: {ignored}"] if ignored else []

    def _notes(self, epoch: Epoch, estimate: Estimate) -> list[str]:
        notes = estimate.notes
        if self.why_no_model:
            notes.insert(
                0,
                f"the estimate assumes trimming alone, as no model was built: {self.why_no_model}",
            )
        if epoch.has_prompts:
            notes.append("these rows are prompts, and their targets are sampled in training")
        if self.request.world_size > len(epoch.ranks):
            notes.append("one process read this loader, so the ranks' last batches may differ")
        if (
            self.request.world_size == 1
            and "rows_repeated" in epoch.cases.looked_for
            and not epoch.is_ours
        ):
            notes.append("on several ranks, rows may be repeated; give --world-size to count them")
        return notes

    def _note_refusal(
        self, epoch: Epoch, dataset_info: DatasetInfo, settings: Settings, is_train: bool
    ) -> None:
        try:
            dataset_info = replace(dataset_info, max_lost=settings.max_lost)
            require_usable(dataset_info, self.listed, is_training=is_train)
            require_same_format(dataset_info, self.adapter.has_decoder if self.adapter else None)
            require_disjoint(self.trained, dataset_info)
            require_few_lost(dataset_info, settings)
            epoch.cases.add("needs_algorithm", 0)
        except MaskingError as error:
            epoch.cases.add("needs_algorithm", example=error.problem, cure=error.cure)

    def _documents_attend(self, batch: Mapping[str, Any]) -> bool:
        model = self.config["model"]
        if self.options.weighting.isolate_documents:
            return False
        if model["name"] == "mpt_causal_lm":
            return not (model.get("attn_config") or {}).get("attn_uses_sequence_id")
        is_flash = model.get("use_flash_attention_2") or "flash" in str(
            model.get("attn_implementation")
        )
        return not (is_flash and batch.get("position_ids") is not None)

    def _rule(self, loader: Mapping[str, Any]) -> MaskRule:
        # No model is run. A seq2seq batch says what it is, and so does a masking collator.
        weighting = self.options.weighting
        is_masked_lm = (loader.get("dataset") or {}).get("mlm_probability") is not None
        shifts = not is_masked_lm if weighting.shift_labels is None else weighting.shift_labels
        return MaskRule.of(weighting, shifts=shifts)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _title(batch: Mapping[str, Any], row: int, loader: Any) -> str:
    dataset_info = dataset_info_of(loader)
    names = dataset_info.source_names if dataset_info else ()
    parts = [names[batch["source_id"][row]]] if names else []
    if "desirable" in batch:
        parts.append("chosen" if batch["desirable"][row] else "rejected")
    return ", ".join(parts)


def _quantiles(histogram: Counter[int], shares: Mapping[str, float]) -> dict[str, int]:
    values = sorted(histogram) or [0]
    below = list(itertools.accumulate(histogram[value] for value in values))
    return {
        name: next(value for value, n in zip(values, below, strict=True) if n >= share * below[-1])
        for name, share in shares.items()
    }
