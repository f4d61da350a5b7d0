"""Time masked_finetuning's preparation beside finetuning's, each in a fresh process and cache.

python scripts/benchmark/loaders.py rows.jsonl
"""

import argparse
import itertools
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate


def prepare(name: str, path: str, model: str) -> tuple[float, int]:
    """The seconds that building the loader takes, and the most memory that it adds."""
    import torch
    from llmfoundry.data.dataloader import build_dataloader
    from llmfoundry.utils.builders import build_tokenizer
    from stopwatch import Stopwatch

    dataset = {"hf_name": "json", "hf_kwargs": {"data_files": path}, "split": "train"}
    dataset |= {"max_seq_len": 2048, "decoder_only_format": True, "shuffle": True}
    loader = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}
    tokenizer = build_tokenizer(model, {})
    before, watch = (Stopwatch(torch.nn.Module(), None) for _ in range(2))
    before.start()
    before.stop()
    watch.start()
    build_dataloader({"name": name, "dataset": dataset, **loader}, tokenizer, 8)
    watch.stop()
    return watch.step.seconds, watch.step.peak_bytes - before.step.peak_bytes


def measure(name: str, source: Path, num_rows: int, model: str) -> list:
    with tempfile.TemporaryDirectory() as folder:
        path, lines = Path(folder, "rows.jsonl"), source.read_text().splitlines()
        rows = itertools.islice(itertools.cycle(map(json.loads, lines)), num_rows)
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        os.environ.update(HF_DATASETS_CACHE=folder, CUDA_VISIBLE_DEVICES="")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, added = pool.submit(prepare, name, str(path), model).result()
    return [name, f"{num_rows:,}", f"{seconds:.1f}", f"{added / 2**20:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="a JSONL that both read; its rows are repeated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--times", type=int, default=10, help="also prepare this many times more")
    args = parser.parse_args()
    runs = [("finetuning", args.rows), ("masked_finetuning", args.rows)]
    runs += [("masked_finetuning", args.times * args.rows)] if args.times > 1 else []
    rows = [measure(name, args.file, count, args.model) for name, count in runs]
    print(tabulate(rows, ["Loader", "Rows", "Seconds", "MiB added at the peak"], tablefmt="github"))


if __name__ == "__main__":
    main()
