"""Show that each objective learns, on held-out rows and beside TRL.

python scripts/learning --trl .venv-trl/bin/python
"""

import argparse
import json
import subprocess
import warnings
from pathlib import Path
from typing import Any

import composer
import task
import torch
from llmfoundry.utils.builders import build_composer_model, build_tokenizer
from matplotlib.figure import Figure

import composer_masking

Curve = list[tuple[int, float, float]]  # A step, the held-out mean, and its standard error.

OURS = "composer-masking"
_HUNDREDFOLD = {"reward": task.is_right_hundredfold, "kl_weight": 100 * task.KL_WEIGHT}
#: For each objective, the options of each of our runs.
RUNS: dict[str, dict[str, dict[str, Any]]] = {
    "dpo": {OURS: {}},
    "kto": {OURS: {}},
    "grpo": {OURS: {"samples_per_prompt": task.SAMPLES}},
    "ppo": {
        OURS: {"normalize_rewards": True},
        "reward × 100": {"normalize_rewards": True, **_HUNDREDFOLD},
        "× 100, without normalize_rewards": _HUNDREDFOLD,
    },
}


def train(objective: str, options: dict[str, Any], seed: int, folder: Path) -> Curve:
    tokenizer, (rate, rows) = build_tokenizer(task.MODEL, {}), task.SETTINGS[objective]
    model = build_composer_model(
        "hf_causal_lm", {"pretrained_model_name_or_path": task.MODEL}, tokenizer
    )
    path = folder / f"{objective}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in task.training_rows(objective, seed)))
    dataset = {"data_files": str(path), "max_seq_len": 64, "shuffle": False}
    if objective in ("dpo", "kto"):
        algorithm = composer_masking.PreferenceTuning(objective, beta=task.BETA)
    else:
        options = {"reward": task.is_right, "kl_weight": task.KL_WEIGHT, **options}
        algorithm = composer_masking.PolicyOptimization(
            objective, max_new_tokens=task.NEW_TOKENS, **options
        )
    curve = [(0, *task.measure(model.model, tokenizer, objective))]

    class Measure(composer.Callback):
        def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
            if (step := int(state.timestamp.batch)) % task.EVERY == 0:
                curve.append((step, *task.measure(model.model, tokenizer, objective)))

    trainer = composer.Trainer(
        model=model,
        train_dataloader=composer_masking.build_masked_finetuning_loader(tokenizer, rows, dataset),
        optimizers=torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.95)),
        algorithms=[algorithm, composer_masking.SkipMaskedTokens()],
        callbacks=Measure(),
        max_duration=f"{task.STEPS}ba",
        device_train_microbatch_size=16,
        precision="fp32",
        progress_bar=False,
        seed=seed,
    )
    trainer.fit()
    trainer.close()
    return curve


def train_with_trl(python: Path, objective: str, seed: int) -> Curve:
    command = [python, Path(__file__).with_name("with_trl.py"), objective, str(seed)]
    return json.loads(subprocess.check_output(command))


def plot(curves: dict[str, dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(3.2 * len(curves), 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(curves), sharey=True, squeeze=False)
    for axes, (objective, runs) in zip(panels, curves.items(), strict=True):
        for (name, curve), style in zip(runs.items(), ("o-", "s--", "^:"), strict=False):
            axes.errorbar(*zip(*curve, strict=True), fmt=style, label=name, markersize=4)
        axes.set(title=objective.upper(), xlabel="Steps", ylim=(0, 1))
        axes.legend(fontsize=8)
    panels[0].set_ylabel("Held-out chance of the right answer")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--objectives", nargs="+", choices=RUNS, default=list(RUNS))
    add("--trl", type=Path, metavar="PYTHON", help="an interpreter that has TRL")
    add("--seed", type=int, default=0, help="of the training rows and the samples")
    add("--folder", type=Path, default=Path("output/learning"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.folder.mkdir(parents=True, exist_ok=True)
    curves: dict[str, dict[str, Curve]] = {}
    for objective in args.objectives:
        runs = curves[objective] = {}
        for name, options in RUNS[objective].items():
            runs[name] = train(objective, options, args.seed, args.folder)
        if args.trl and objective != "ppo":  # TRL has no PPO for a reward function.
            runs["TRL"] = train_with_trl(args.trl, objective, args.seed)
        for name, curve in runs.items():
            points = "  ".join(f"{mean:.3f} ± {error:.3f}" for _, mean, error in curve)
            print(f"{objective:5} {name:34} {points}", flush=True)
    (args.folder / "curves.json").write_text(json.dumps(curves))
    plot(curves, args.folder / "learning.png")


if __name__ == "__main__":
    main()
