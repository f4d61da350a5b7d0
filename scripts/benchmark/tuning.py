"""Time a DPO step beside TRL's.

python scripts/benchmark/tuning.py pairs.jsonl --trl .venv-trl/bin/python
"""

import argparse
import copy
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import report
import workloads
from contenders import Foundry, Trl
from llmfoundry.utils.builders import build_tokenizer
from stopwatch import Step, race

from composer_masking import PreferenceTuning, SkipMaskedTokens, build_masked_finetuning_loader
from composer_masking.plan.dataset_info import FixedBatches, dataset_info_of


class Tuning:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tokenizer = args, build_tokenizer(args.model, {})
        config = {"pretrained_model_name_or_path": args.model, "pretrained": True}
        self.foundry = Foundry(config, self.tokenizer, args.microbatch_size, "fp32")
        self.frozen = copy.deepcopy(self.foundry.model)

    def steps(self, rows: int) -> list[Any]:
        """One DataSpec for each round, spread over the file."""
        dataset = {"data_files": str(self.args.file), "max_seq_len": self.args.width}
        spec = build_masked_finetuning_loader(self.tokenizer, rows, {**dataset, "shuffle": False})
        batches, rounds, steps = list(spec.dataloader), self.args.rounds, []
        for turn in range(rounds):
            steps.append(copy.copy(spec))
            batch = batches[int((turn + 0.5) * len(batches) / rounds)]
            steps[-1].dataloader = FixedBatches([batch], dataset_info_of(spec.dataloader))
        return steps

    def dpo(self, spec: Any, reference: str | None = None, *, size: int) -> Step:
        self.foundry.size = size
        algorithms = [PreferenceTuning("dpo", reference=self.frozen), SkipMaskedTokens()]
        return self.foundry.time(spec, algorithms, reference, sets_it=True)


def trl_dpo(trl: Trl, spec: Any, reference: str | None = None, *, size: int) -> Step:
    examples, rows = workloads.unpadded(spec.dataloader[0]), []
    for pair in zip(examples[::2], examples[1::2], strict=True):
        start = pair[0]["labels"].count(-100)
        chosen, rejected = (each["input_ids"][start:] for each in pair)
        prompt = pair[0]["input_ids"][:start]
        rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    return trl.ask(rows=rows, size=size, sampling="sequential", reference=reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("file", type=Path, help="JSONL with prompt, chosen and rejected")
    add("--trl", type=Path, required=True, metavar="PYTHON", help="an interpreter that has TRL")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--width", type=int, default=512, help="max_seq_len")
    add("--rows", type=int, default=8, help="pairs per step")
    add("--microbatch-size", type=int, default=2)
    add("--rounds", type=int, default=3, help="timed steps per contender")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ours, results = Tuning(args), {}
    with tempfile.TemporaryDirectory() as folder, Trl(args.trl, args.model, "fp32") as trl:
        trainers = {report.OURS: ours.dpo, "TRL": partial(trl_dpo, trl)}
        for warm_up in trainers.values():
            warm_up(ours.steps(1)[0], size=1)
        for size in sorted({1, args.microbatch_size}):
            contenders = {name: partial(each, size=size) for name, each in trainers.items()}
            # TRL's gradient is compared with ours, to show that both do the same work.
            steps = race(contenders, ours.steps(args.rows), f"{folder}/gradient.pt")
            results[f"DPO, microbatch size {size}"] = steps
    report.print_races(results)


if __name__ == "__main__":
    main()
