"""What `train` refuses in a new run, because it would run to its end and be of no use."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.data.finetuning import tasks

from composer_masking.audit.yamls.reading import TRAIN_LOADER, remote_place
from composer_masking.config import IGNORE_INDEX
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.settings import MAX_LOST
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.foundry import loading

# Their decay is the share by which each step shrinks the weights, whatever the learning rate.
_UNSCALED_DECAY = ("decoupled_adamw", "decoupled_lionw", "clip_lion", "adalr_lion")
_MOST_DECAY = 1e-3
_SAMPLED_ROWS = 2000


def require_gentle_decay(optimizer: Mapping[str, Any]) -> None:
    name = optimizer.get("name")
    for group in (optimizer, *(optimizer.get("param_groups") or ())):
        if name in _UNSCALED_DECAY and (decay := group.get("weight_decay") or 0) > _MOST_DECAY:
            raise MaskingError(
                f"weight_decay is {decay:g}, and {name} does not scale it by the learning rate, so "
                f"each step would shrink every weight by {decay:.1%}",
                "set optimizer.name=adamw, where it means what it does in other trainers, or give "
                f"it as {decay * optimizer.get('lr', 1e-3):.3g}",
            )


def require_few_lost(config: Mapping[str, Any]) -> None:
    """Hold llm-foundry's loader to ``max_lost`` too, by a sample of its rows."""
    loader = config[TRAIN_LOADER]
    options = loader.get("dataset") or {}
    if loader["name"] != "finetuning" or not options.get("hf_name") or remote_place(loader):
        return
    limit, most = options["max_seq_len"], options.get("max_lost", MAX_LOST)
    try:
        rows = list(_lengths_and_targets(options, loading.build_tokenizer(dict(config))))
    except Exception:
        return  # The loader itself says what is wrong with the data, or reads it another way.
    lost = sum(lost for *_, lost in rows)
    if lost > most * (targets := sum(targets for _, targets, _ in rows)):
        raise MaskingError(
            f"{TRAIN_LOADER} loses {lost:,} of {targets:,} targets ({lost / targets:.0%}) at "
            f"max_seq_len {limit}, and max_lost is {most:g}",
            f"set max_seq_len to {max(rows)[0]} to keep them all, or raise "
            f"{TRAIN_LOADER}.dataset.max_lost",
        )


def _lengths_and_targets(
    options: Mapping[str, Any], tokenizer: Any
) -> Iterator[tuple[int, int, int]]:
    """Yield, for some rows, the length that each needs, its targets, and how many it loses."""
    source, limit = loading.source_of(options), int(options["max_seq_len"])
    preprocess, stretches = find_preprocessing(source) or dict, find_rows(source)
    every = max(sum(each.stop - each.start for each in stretches) // _SAMPLED_ROWS, 1)
    for record in itertools.islice(itertools.chain.from_iterable(stretches), 0, None, every):
        row: Any = tasks.tokenize_formatted_example(preprocess(record.values), tokenizer)
        _, labels = loading.stitched(row["turns"], options, tokenizer.eos_token_id)
        is_target = [label != IGNORE_INDEX for label in labels]
        yield len(labels), sum(is_target), sum(is_target[limit:])
