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

from transformers import set_seed

from composer_masking.audit.inspect.epoch import Epoch
from composer_masking.audit.inspect.estimate import Estimate
from composer_masking.audit.inspect.findings import KINDS, InspectReport, LoaderReport
from composer_masking.audit.inspect.scanning import RowScan, TextComparer
from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.audit.yamls.reading import (
    TRAIN_LOADER,
    for_one_reading,
    loaders_in,
    remote_place,
    require_local,
)
from composer_masking.batches import by_name
from composer_masking.config import (
    DEFAULT_SEED,
    NO_SKIPPING,
    LoaderOptions,
    SkipOptions,
    StepOptions,
    WeightingOptions,
)
from composer_masking.data.loader import build_loader, require_few_lost
from composer_masking.data.prepared import Mixture
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.usage import require_usable
from composer_masking.errors import MaskingError, MaskingWarning
from composer_masking.masks import MaskRule, get_token_labels
from composer_masking.models.driver import ModelDriver
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.plan.dataset_info import DatasetInfo, dataset_info_of, max_seq_len_of
from composer_masking.plan.examples import read_examples
from composer_masking.plan.ordering import advice

Progress = Callable[[int, int | None], None]  # Batches done, and how many there are if known.


@dataclass
class Inspection:
    """Walks the loaders of one config. A host may add loaders of its own, by overriding ``build``.

    Args:
        driver: That of the model without its weights, or else ``why_no_model``.
        options: None if the config lists none of this library's algorithms.
        samples, max_batches, world_size, read_remote: The command's flags.
    """

    config: dict[str, Any]
    tokenizer: Any
    driver: ModelDriver | None = None
    why_no_model: str = ""
    options: StepOptions | None = None
    samples: int = 3
    max_batches: int | None = None
    world_size: int = 1
    read_remote: bool = False
    progress: Progress = lambda done, total: None
    scan_class = RowScan

    def __post_init__(self) -> None:
        self._options = self.options or StepOptions()
        if self._options.skipping is NO_SKIPPING:  # The estimate is then for its defaults.
            self._options = replace(self._options, skipping=SkipOptions())
        self._trained: DatasetInfo | None = None
        self._prompts: dict[int, str] = {}  # As in the train loader's RowScan.

    def run(self) -> InspectReport:
        if self.config["global_train_batch_size"] % self.world_size:
            raise MaskingError(
                f"global_train_batch_size does not divide over {self.world_size} ranks",
                f"use a multiple of {self.world_size}",
            )
        loaders = loaders_in(self.config)
        train_loader = loaders.pop(TRAIN_LOADER)
        if not self.read_remote:
            require_local(train_loader)
        with tempfile.TemporaryDirectory() as scratch:
            report = InspectReport(**vars(self._walk(TRAIN_LOADER, train_loader, Path(scratch))))
            for where, loader in loaders.items():
                if remote_place(loader) and not self.read_remote:
                    report.notes.append(f"{where} was not read, as that needs --read-remote-data")
                else:
                    report.eval_loaders.append(self._walk(where, loader, Path(scratch)))
        return report

    def build(
        self, where: str, loader: dict[str, Any], rows: int, scratch: Path, seed: int
    ) -> tuple[Any, Callable[[Any], Any]]:
        """Return one rank's loader, and what its trainer does to each batch."""
        options = for_one_reading(where, loader, scratch)
        del options["name"]
        return build_loader(self.tokenizer, rows, LoaderOptions(**options), seed=seed), dict

    def _walk(self, where: str, loader: dict[str, Any], scratch: Path) -> LoaderReport:
        config, is_train = self.config, where == TRAIN_LOADER
        rows = config["global_train_batch_size"] // self.world_size
        size = config["device_train_microbatch_size"]
        if not is_train:
            rows = size = config["device_eval_batch_size"]
        set_seed(seed := config.get("seed", DEFAULT_SEED))
        whole = {**loader, "drop_last": False} if "drop_last" in loader else loader
        if loader["name"] == "masked_finetuning":  # Its refusal is reported as a finding.
            whole = {**whole, "dataset": {**loader["dataset"], "max_lost": 1}}
        built, transform = self.build(where, whole, rows, scratch, seed)
        comparer = TextComparer(self.tokenizer)  # The loader may have given it a template.
        drop_last = loader.get("drop_last", loader["name"] == "text")
        epoch = Epoch(built, self.world_size, drop_last, comparer)
        if dataset_info := dataset_info_of(built):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self._trained = dataset_info if is_train else self._trained
                settings = read_settings(loader["dataset"], f"{where}.dataset")
                self._note_refusal(epoch, dataset_info, settings, is_train)
            epoch.cases.add("setting_ignored", 0)
            for warning in (each.message for each in caught):
                if isinstance(warning, MaskingWarning):
                    epoch.cases.add(
                        "setting_ignored", example=warning.problem, cure=warning.cure or None
                    )
        estimate = Estimate(config, self._options, self.driver, rows if size == "auto" else size)
        rule, titles = self._rule(loader), []
        samples: list[list[Span]] = []
        subset = config.get(f"{'train' if is_train else 'eval'}_subset_num_batches", -1)
        length = _least(epoch.length, None if subset < 0 else subset * self.world_size)
        total = _least(length, self.max_batches)
        for raw in itertools.islice(epoch, total):
            batch = by_name(transform(raw), self._options.weighting.target_key)
            get_token_labels(batch)
            source = read_examples(batch, rule, WeightingOptions())
            epoch.add(source, documents_attend=self._documents_attend(batch))
            estimate.add(source, rule, max_seq_len_of(built))
            for row in range(min(self.samples * is_train - len(samples), len(source.examples))):
                samples.append(list(spans_of(source, row, comparer.decode)))
                titles.append(_title(batch, row, built))
            self.progress(epoch.batches, total)
        is_complete = epoch.batches != self.max_batches or epoch.batches == length
        if is_complete and (subset < 0 or epoch.batches == epoch.length):
            epoch.finish()
        if not (epoch.batches or epoch.cases.loses_every_row):
            raise MaskingError(f"{where} gave no batch", "give it data")

        limit = None if is_complete else epoch.data_rows
        dataset = getattr(built, "dataset", None)
        scan = self.scan_class(
            epoch.cases, comparer, dataset, limit, None if is_train else self._prompts
        )
        objective = self._options.objective
        sampled = objective.options.max_new_tokens if isinstance(objective, OnPolicy) else 0
        notes = scan.scan(loader, sampled) + (self._notes(epoch, estimate) if is_train else [])
        if is_train and is_complete and isinstance(dataset, Mixture) and built.sampler.shuffle:
            saving = (
                1 if dataset.groups_by_prefix else dataset.prefixes.saving(rows * self.world_size)
            )
            notes += filter(None, [advice(saving, f"{where}.dataset.group_by_prefix: true")])
        self._prompts = scan.prompts if is_train else self._prompts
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
            findings=list(epoch.cases.findings(loader["name"], self.options is not None)),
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

    def _notes(self, epoch: Epoch, estimate: Estimate) -> list[str]:
        notes = estimate.notes
        if self.why_no_model:
            notes.insert(
                0,
                f"the estimate assumes trimming alone, as no model was built: {self.why_no_model}",
            )
        if epoch.has_prompts:
            notes.append("these rows are prompts, and their targets are sampled in training")
        if self.world_size > len(epoch.ranks):
            notes.append("one process read this loader, so the ranks' last batches may differ")
        if self.world_size == 1 and "rows_repeated" in epoch.cases.looked_for and not epoch.is_ours:
            notes.append("on several ranks, rows may be repeated; give --world-size to count them")
        return notes

    def _note_refusal(
        self, epoch: Epoch, dataset_info: DatasetInfo, settings: Settings, is_train: bool
    ) -> None:
        try:
            dataset_info = replace(dataset_info, max_lost=settings.max_lost)
            has_decoder = self.driver.has_decoder if self.driver else None
            require_usable(dataset_info, self.options, has_decoder, self._trained, is_train)
            require_few_lost(dataset_info, settings)
            epoch.cases.add("needs_algorithm", 0)
        except MaskingError as error:
            epoch.cases.add("needs_algorithm", example=error.problem, cure=error.cure)

    def _documents_attend(self, batch: Mapping[str, Any]) -> bool:
        model = self.config["model"]
        if self._options.weighting.isolate_documents:
            return False
        if model["name"] == "mpt_causal_lm":
            return not (model.get("attn_config") or {}).get("attn_uses_sequence_id")
        is_flash = model.get("use_flash_attention_2") or "flash" in str(
            model.get("attn_implementation")
        )
        return not (is_flash and batch.get("position_ids") is not None)

    def _rule(self, loader: Mapping[str, Any]) -> MaskRule:
        # No model is run. A seq2seq batch says what it is, and so does a masking collator.
        weighting = self._options.weighting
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
