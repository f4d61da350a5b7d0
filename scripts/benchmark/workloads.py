"""The batches that the contenders get."""

import math
from pathlib import Path
from typing import Any

import torch
from llmfoundry.data.dataloader import build_dataloader

Row = dict[str, list[int]]
Batch = dict[str, torch.Tensor]


def foundry_batches(path: Path, tokenizer: Any, rows: int, width: int) -> list[Batch]:
    """In the file's order, so that neighbouring rows share a step."""
    config = {
        "name": "finetuning",
        "dataset": {
            "hf_name": "json",
            "hf_kwargs": {"data_files": str(path)},
            "split": "train",
            "max_seq_len": width,
            "decoder_only_format": True,
            "shuffle": False,
        },
        "drop_last": True,
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "pin_memory": False,
    }
    return [dict(each) for each in build_dataloader(config, tokenizer, rows).dataloader]


def unpadded(batch: Batch) -> list[Row]:
    real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
    keys = ("input_ids", "labels")
    return [{key: batch[key][row][real[row]].tolist() for key in keys} for row in range(len(real))]


def padded(rows: list[Row], width: int) -> Batch:
    def pad(lists: list[list[int]], filling: int) -> torch.Tensor:
        return torch.tensor([each + [filling] * (width - len(each)) for each in lists])

    return {
        "input_ids": pad([row["input_ids"] for row in rows], 0),
        "attention_mask": pad([[1] * len(row["labels"]) for row in rows], 0),
        "labels": pad([row["labels"] for row in rows], -100),
    }


def behind_a_preamble(batches: list[Batch], length: int) -> list[Batch]:
    """The last rows' text comes before every row, as a system prompt does, in a wider batch."""
    preamble = _text(batches)[-length:].tolist()
    additions = {"input_ids": preamble, "labels": [-100] * len(preamble)}
    width = 2 ** math.ceil(math.log2(length + batches[0]["labels"].shape[1]))
    return [
        padded([{key: additions[key] + row[key] for key in row} for row in unpadded(batch)], width)
        for batch in batches
    ]


def dense_batch(batches: list[Batch], rows: int, width: int) -> Batch:
    """The same text run together into full rows, as in pretraining."""
    tokens = _text(batches)
    input_ids = tokens.repeat(math.ceil(rows * width / len(tokens)))[: rows * width].view(rows, -1)
    return {"input_ids": input_ids, "labels": input_ids.clone()}


def synthetic_batches(count: int, rows: int, width: int) -> list[Batch]:
    """Random tokens, in log-normal lengths around a third of the width. Half are scored."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.empty(count, rows, 1).log_normal_(math.log(width / 3), 0.5, generator=generator)
    tokens = torch.randint(1, 8192, (count, rows, width), generator=generator)
    lengths, columns = lengths.clamp(2, width), torch.arange(width)
    real = columns < lengths
    labels = tokens.where(real & (columns >= lengths // 2), -100)
    return [
        {"input_ids": tokens[at] * real[at], "attention_mask": real[at], "labels": labels[at]}
        for at in range(count)
    ]


def _text(batches: list[Batch]) -> torch.Tensor:
    return torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in batches])
