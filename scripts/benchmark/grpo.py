"""Time a whole GRPO step, sampling included, beside TRL's GRPOTrainer without vLLM.

python scripts/benchmark/grpo.py gsm8k.jsonl --trl .venv-trl/bin/python --preamble 1000
"""

import argparse
import json
import tempfile
import warnings
from functools import partial
from pathlib import Path

import report
from contenders import Trl
from stopwatch import Step, race
from tuning import Tuning

from composer_masking import PolicyOptimization, SkipMaskedTokens, build_masked_finetuning_loader


class Ours(Tuning):
    def step(self, prompts: list[str], _: None, *, samples: int, new_tokens: int) -> Step:
        objective = PolicyOptimization(
            "grpo",
            lambda completions: list(map(len, completions)),
            reference=self.frozen,
            samples_per_prompt=samples,
            max_new_tokens=new_tokens,
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "prompts.jsonl")
            path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
            dataset = {"data_files": str(path), "max_seq_len": 512 + self.args.preamble}
            spec = build_masked_finetuning_loader(self.tokenizer, len(prompts), dataset)
        return self.foundry.time(spec, [objective, SkipMaskedTokens()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("file", type=Path, help="JSONL with prompt and response")
    add("--trl", type=Path, required=True, metavar="PYTHON", help="an interpreter that has TRL")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--preamble", type=int, default=0, metavar="TOKENS", help="of solved rows, before each")
    add("--prompts", type=int, default=2, help="per step")
    add("--samples", type=int, default=8, help="per prompt")
    add("--new-tokens", type=int, default=64)
    add("--microbatch-size", type=int, default=2)
    add("--trl-sizes", type=int, nargs="+", default=[2], help="TRL's microbatch sizes")
    add("--rounds", type=int, default=3, help="timed steps per contender")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [json.loads(line) for line in args.file.read_text(encoding="utf-8").splitlines()]
    ours = Ours(args)
    solved = "".join(f"{row['prompt']}{row['response']}\n\n" for row in rows[-40:])
    preamble = ours.tokenizer.decode(ours.tokenizer.encode(solved)[: args.preamble])
    prompts = [preamble + "\n\n" * bool(preamble) + row["prompt"] for row in rows]
    steps = [prompts[at * args.prompts : (at + 1) * args.prompts] for at in range(args.rounds)]
    with Trl(args.trl, args.model, "fp32") as trl:

        def theirs(prompts: list[str], _: None, **settings: int) -> Step:
            return trl.ask(method="grpo_step", prompts=prompts, **settings)

        contenders = {report.OURS: ours.step}
        contenders |= {f"TRL, size {size}": partial(theirs, size=size) for size in args.trl_sizes}
        for warm_up in contenders.values():
            warm_up(["Hello"], None, samples=args.samples, new_tokens=2)
        settings = {"samples": args.samples, "new_tokens": args.new_tokens}
        timed = {name: partial(step, **settings) for name, step in contenders.items()}
        report.print_races({f"GRPO, preamble {args.preamble}": race(timed, steps, None)})


if __name__ == "__main__":
    main()
