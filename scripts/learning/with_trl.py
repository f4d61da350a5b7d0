"""Train one objective with TRL, in its own environment, and print the held-out curve as JSON."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from typing import Any

import datasets
import task
import torch
import transformers
import trl


def train(objective: str, seed: int, folder: str) -> list[tuple[int, float, float]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.MODEL, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(task.MODEL, dtype=torch.float32)
    curve = [(0, *task.measure(model, tokenizer, objective))]

    class Measure(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            if state.global_step % task.EVERY == 0:
                curve.append((state.global_step, *task.measure(model, tokenizer, objective)))

    rate, rows = task.SETTINGS[objective]
    settings = {"beta": task.BETA, "per_device_train_batch_size": rows}
    settings |= {"train_sampling_strategy": "sequential"}
    arguments = {}
    if objective == "grpo":
        settings = {"beta": task.KL_WEIGHT, "per_device_train_batch_size": rows * task.SAMPLES}
        settings |= {"num_generations": task.SAMPLES, "max_completion_length": task.NEW_TOKENS}
        settings |= {"shuffle_dataset": False}
        arguments = {"reward_funcs": task.is_right}
    config = getattr(trl, f"{objective.upper()}Config")(
        folder,
        max_steps=task.STEPS,
        learning_rate=rate,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        max_grad_norm=0.0,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        seed=seed,
        **settings,
    )
    getattr(trl, f"{objective.upper()}Trainer")(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_list(task.training_rows(objective, seed)),
        processing_class=tokenizer,
        callbacks=[Measure()],
        **arguments,
    ).train()
    return curve


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        found = train(sys.argv[1], int(sys.argv[2]), scratch)
    print(json.dumps(found))
