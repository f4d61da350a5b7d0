"""YAML ``masked_finetuning``."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from composer import DataSpec
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_masking.counting import get_token_counts
from composer_masking.data.collating import Collator
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.summary import Summary
from composer_masking.data.welcome import Welcome
from composer_masking.errors import (
    MaskingError,
    counted,
    require_bool,
    require_count,
    yaml_key,
)
from composer_masking.plan.contents import NUM_SAMPLES, UNNAMED, Contents, Kind


@yaml_key("masked_finetuning")
def build_masked_finetuning_loader(
    tokenizer: Any,
    device_batch_size: int,
    dataset: Mapping[str, Any],
    num_workers: int = 0,
    drop_last: bool = False,
    pin_memory: bool = True,
    prefetch_factor: int | None = 2,
    persistent_workers: bool = True,
    timeout: float = 0,
) -> DataSpec:
    """Build the loader from the arguments of llm-foundry's ``finetuning``. All ranks must call.

    Its batches have ``input_ids``, ``attention_mask``, ``labels``, ``loss_mask`` and ``source_id``.
    """
    settings = read_settings(dataset)
    require_bool("drop_last", drop_last)
    require_count("num_workers", num_workers, 0)
    require_count("the device batch size", device_batch_size)
    if tokenizer is None:
        raise MaskingError("masked_finetuning needs a tokenizer; add one to the config")
    if dist.get_world_size() % settings.replication:
        raise MaskingError(
            f"replication is {settings.replication}, which does not divide "
            f"{counted(dist.get_world_size(), 'rank')}; change one of them"
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # As `finetuning` does, so exports are alike.

    batch_size = int(device_batch_size * (settings.packing_ratio or 1))
    rows, sampler = _open(settings, tokenizer, batch_size, drop_last)
    summary = rows.summary
    for message in summary.warnings() if dist.get_global_rank() == 0 else ():
        warnings.warn(message, stacklevel=2)
    if not (summary.rows and len(rows)):
        raise MaskingError("; ".join(["no row is left to train on", *summary.warnings()]))
    if settings.packing_ratio is None:
        ratio = settings.reading.max_seq_len * summary.rows / summary.tokens
        batch_size = max(math.floor(device_batch_size * ratio), device_batch_size)
        rows.batch_size = batch_size  # `streaming` reads it at the start of each epoch.
    if drop_last and len(sampler or rows) < batch_size:
        raise MaskingError(
            f"each rank has {counted(len(sampler or rows), 'row')}, fewer than its batch of "
            f"{batch_size}, and drop_last would drop them all; set drop_last: false, or lower the "
            "batch size"
        )

    weights = _source_weights(settings, summary)
    contents = _describe(settings, summary, tokenizer, weights)
    for_workers = {"prefetch_factor": prefetch_factor, "persistent_workers": persistent_workers}
    loader: Any = DataLoader(
        rows,
        batch_size,
        sampler=sampler,
        collate_fn=Collator(contents, weights),
        drop_last=drop_last,
        num_workers=num_workers,
        pin_memory=pin_memory and torch.cuda.is_available(),
        **({**for_workers, "timeout": timeout} if num_workers else {}),  # type: ignore[arg-type]
    )
    loader.contents = contents
    return DataSpec(
        loader,
        batch_transforms=Welcome(contents),
        get_num_samples_in_batch=_count_rows,
        get_num_tokens_in_batch=partial(get_token_counts, is_encoder_decoder=contents.has_decoder),
    )


def _open(settings: Settings, tokenizer: Any, batch_size: int, drop_last: bool) -> tuple[Any, Any]:
    # Imported late, as llm-foundry loads this module whenever it looks up any loader.
    from composer_masking.data.prepared import Mixture, OnceEach
    from composer_masking.data.streams import Streams

    if settings.is_streamed:
        return Streams(settings, tokenizer, batch_size), None
    rows = Mixture(settings, tokenizer)
    shards, shard = (
        each // settings.replication for each in (dist.get_world_size(), dist.get_global_rank())
    )
    seed = settings.shuffle_seed or 0
    return rows, OnceEach(rows, shards, shard, settings.shuffle, seed, drop_last)


def _count_rows(batch: Mapping[str, Any]) -> int:
    return int(batch[NUM_SAMPLES].sum())


def _source_weights(settings: Settings, summary: Summary) -> dict[str, float]:
    if settings.sources[0].name is not None:
        return {str(source.name): source.weight for source in settings.sources}
    # A stream that was not checked may yet hold rows without a name.
    return dict.fromkeys([*summary.sources, *([UNNAMED] if settings.is_streamed else [])], 1.0)


def _describe(
    settings: Settings, summary: Summary, tokenizer: Any, weights: Mapping[str, float]
) -> Contents:
    weighted = (f"the source {name!r}" for name, each in weights.items() if each not in (0, 1))
    first_row_weight = next(weighted, summary.weighted.get("row"))
    return Contents(
        kinds={Kind(kind): where for kind, where in summary.kinds.items()},
        max_seq_len=settings.reading.max_seq_len,
        has_decoder=not settings.reading.decoder_only_format,
        pad_token=tokenizer.pad_token_id or 0,
        tokenizer=tokenizer,
        pad_to_multiple_of=settings.pad_to_multiple_of,
        source_names=tuple(weights) if any(summary.sources.values()) else (),
        first_weight=first_row_weight or summary.weighted.get("target"),
        first_row_weight=first_row_weight,
        columns=tuple(summary.columns),
        end_token=summary.end_token,
    )
