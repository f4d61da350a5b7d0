"""TRL's side, in an environment of its own: a line of JSON asks for a step, and one answers."""

import copy
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import datasets
import torch
import transformers
import trl
from stopwatch import Step, Stopwatch

import composer_masking
from composer_masking.hosts.transformers.cross_entropy import CrossEntropySteps
from composer_masking.hosts.transformers.own_loss.steps import OwnLossSteps


class Timer(transformers.TrainerCallback):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.watch.start()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.watch.compare_gradient()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.watch.stop()


def train(trainer: Any, watch: Stopwatch, attached: dict[str, Any] | None) -> Step:
    """Run a trainer's one step, without the checks that `attach` makes only in a run's first."""
    if attached is not None:
        composer_masking.attach(trainer, **attached)
    with watch.leaving_out((CrossEntropySteps, "_hands_back"), (OwnLossSteps, "_require_the_same")):
        trainer.train()
    return watch.step


class TokenizedDPO(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset


class Worker:
    def __init__(self, model_name: str, precision: str) -> None:
        self.precision = precision
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model_name, dtype=torch.float32
        ).to("cuda" if torch.cuda.is_available() else "cpu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0)
        self.frozen = None

    def step(
        self,
        rows: list[Any],
        size: int,
        sampling: str,
        reference: str | None,
        checkpoints: bool = False,
        attached: dict[str, Any] | None = None,
    ) -> Step:
        watch = Stopwatch(self.model, reference)
        vars(self.model).pop("forward", None)  # Each trainer wraps it in its chunked loss.
        self.model.gradient_checkpointing_disable()
        if "chosen_ids" in rows[0]:
            self.frozen = self.frozen or copy.deepcopy(self.model).requires_grad_(False)
            build, configure = partial(TokenizedDPO, ref_model=self.frozen), trl.DPOConfig
        else:
            build = trl.SFTTrainer
            configure = partial(trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
        with tempfile.TemporaryDirectory() as folder:
            trainer = build(
                model=self.model,
                args=configure(
                    folder,
                    max_steps=1,
                    per_device_train_batch_size=size,
                    gradient_accumulation_steps=len(rows) // size,
                    train_sampling_strategy=sampling,
                    max_length=None,
                    max_grad_norm=0.0,
                    bf16=self.precision == "amp_bf16",
                    gradient_checkpointing=checkpoints,
                    use_cpu=not torch.cuda.is_available(),
                    save_strategy="no",
                    report_to=[],
                    disable_tqdm=True,
                ),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=self.tokenizer,
                optimizers=(self.optimizer, None),
                callbacks=[Timer(watch)],
            )
            return train(trainer, watch, attached)

    def in_order(self, rows: list[Any], reference: str | None, **options: Any) -> Step:
        return self.step(rows, sampling="sequential", reference=reference, **options)

    def grpo_step(
        self,
        prompts: list[str],
        samples: int,
        new_tokens: int,
        size: int,
        attached: dict[str, Any] | None = None,
        drawn: list[Any] | None = None,
    ) -> Step:
        """With ``drawn``, sampling is not timed. That list keeps the samples and their time."""

        def replay(*args: Any, **kwargs: Any) -> Any:
            assert drawn is not None
            with watch.paused():
                if not drawn:
                    start = time.perf_counter()
                    drawn.extend([sample(*args, **kwargs), time.perf_counter() - start])
            return drawn[0]

        def length(completions: list[str], **columns: Any) -> list[float]:
            return list(map(len, completions))

        watch = Stopwatch(self.model, None)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        with tempfile.TemporaryDirectory() as folder:
            arguments = trl.GRPOConfig(
                folder,
                max_steps=1,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=len(prompts) * samples // size,
                num_generations=samples,
                max_completion_length=new_tokens,
                beta=0.05,
                model_init_kwargs={"dtype": torch.float32},
                max_grad_norm=0.0,
                bf16=False,
                gradient_checkpointing=False,
                use_cpu=not torch.cuda.is_available(),
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            )
            trainer = trl.GRPOTrainer(
                self.model,
                length,
                arguments,
                datasets.Dataset.from_dict({"prompt": prompts}),
                processing_class=self.tokenizer,
                optimizers=(self.optimizer, None),
                callbacks=[Timer(watch)],
            )
            if drawn is not None:
                sample, trainer._generate_single_turn = trainer._generate_single_turn, replay
            return train(trainer, watch, attached)


def main() -> None:
    answers = sys.stdout
    transformers.logging.set_verbosity_error()
    with redirect_stdout(sys.stderr):
        worker = Worker(*sys.argv[1:])
        for line in sys.stdin:
            request = json.loads(line)
            step = getattr(worker, request.pop("method", "step"))(**request)
            print(json.dumps(vars(step)), file=answers, flush=True)


if __name__ == "__main__":
    main()
