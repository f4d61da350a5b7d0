"""The batches that each contender gets, and what the planner makes of them."""

import itertools
import math
import statistics
import timeit
from pathlib import Path
from typing import Any

import torch
from llmfoundry.data.dataloader import build_dataloader
from transformers.trainer_pt_utils import LengthGroupedSampler

from composer_masking.masks import MaskRule
from composer_masking.plan.counts import Counts
from composer_masking.plan.examples import read_examples
from composer_masking.plan.labelling import Labelling
from composer_masking.plan.layouts.trimmed import Trimmed
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.plan.weighting import Weighting

Row = dict[str, list[int]]


def foundry_batches(
    path: Path, tokenizer: Any, rows: int, width: int, limit: int | None = None, **dataset: Any
) -> list[Any]:
    config = {
        "name": "finetuning",
        "dataset": {
            "hf_name": "json",
            "hf_kwargs": {"data_files": str(path)},
            "split": "train",
            "max_seq_len": width,
            "decoder_only_format": True,
            "shuffle": True,
            **dataset,
        },
        "drop_last": True,
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "pin_memory": False,
    }
    return list(itertools.islice(build_dataloader(config, tokenizer, rows).dataloader, limit))


def unpadded(batch: Any) -> list[Row]:
    real = batch["attention_mask"].bool()
    keys = ("input_ids", "attention_mask", "labels")
    return [{key: batch[key][row][real[row]].tolist() for key in keys} for row in range(len(real))]


def grouped_by_length(batches: list[Any], count: int) -> list[list[Row]]:
    """Steps as ``group_by_length`` forms them, taken evenly from its longest to its shortest."""
    rows = [row for batch in batches for row in unpadded(batch)]
    size, lengths = len(batches[0]["labels"]), [len(row["labels"]) for row in rows]
    generator = torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(size, lengths=lengths, generator=generator))
    steps = [order[start : start + size] for start in range(0, len(order), size)]
    steps.sort(key=lambda step: sum(lengths[row] for row in step))
    chosen = [steps[int((turn + 0.5) * len(steps) / count)] for turn in range(count)]
    return [[rows[row] for row in step] for step in chosen]


def dense_batch(batches: list[Any]) -> dict[str, torch.Tensor]:
    """The same text run together into full rows, as in pretraining."""
    tokens = torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in batches])
    shape = batches[0]["labels"].shape
    input_ids = tokens.repeat(math.ceil(shape.numel() / len(tokens)))[: shape.numel()].view(shape)
    return {"input_ids": input_ids, "labels": input_ids.clone()}


def plan_for(batch: Any, size: int) -> Plan:
    source = read_examples(batch, MaskRule(), Weighting(), Labelling())
    return make_plan([source], Trimmed(trims_left=True), size, gather_multiple=1)


def count_positions(batches: list[Any], size: int) -> dict[str, float]:
    """Over a whole data set: positions per real token in the body, and per target in the head."""
    plans = [plan_for(batch, size) for batch in batches]
    counts = Counts.total(plan.global_counts for plan in plans)
    return {
        "body": sum(plan.body_positions for plan in plans) / counts.tokens,
        "head": sum(plan.head_positions for plan in plans) / counts.targets,
    }


def planning_seconds(batch: Any, size: int) -> float:
    return statistics.median(timeit.repeat(lambda: plan_for(batch, size), number=1, repeat=21))


def ragged_batch(rows: int, width: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    real = torch.arange(width) < torch.randint(2, width, (rows, 1), generator=generator)
    return {"input_ids": real.long(), "attention_mask": real, "labels": torch.where(real, 1, -100)}
