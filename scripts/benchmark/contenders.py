"""One timed optimizer step through each trainer, all on the same model and optimizer."""

import ctypes
import gc
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import composer
import torch
import transformers
from llmfoundry.data.utils import get_tokens_per_batch_func
from llmfoundry.utils.builders import build_composer_model, build_tokenizer

from composer_masking import LossTokenWeighting, SkipMaskedTokens, TokenCountMonitor


@dataclass
class Step:
    seconds: float = 0.0
    peak_bytes: int = 0
    targets: int = 0
    gradient_error: float | None = None


class Stopwatch:
    """Times a step from its first forward pass through the optimizer. Loading data is left out."""

    def __init__(self, model: torch.nn.Module, reference: list[torch.Tensor] | None) -> None:
        self.model, self.reference, self.step = model, reference, Step()

    def start(self) -> None:
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        else:
            # Hand back what earlier steps freed, then restart Linux's high-water mark.
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self.step.seconds = -_now()

    def compare_gradient(self) -> None:
        if self.reference is None:
            return
        paused = _now()
        pairs = zip(self.model.parameters(), self.reference, strict=True)
        distance = sum(torch.dist(ours.grad.cpu(), exact) ** 2 for ours, exact in pairs)
        norm = sum(exact.norm() ** 2 for exact in self.reference)
        self.step.gradient_error = float((distance / norm) ** 0.5)
        self.step.seconds -= _now() - paused

    def stop(self) -> None:
        self.step.seconds += _now()
        if torch.cuda.is_available():
            self.step.peak_bytes = torch.cuda.max_memory_allocated()
        else:
            status = Path("/proc/self/status").read_text()
            self.step.peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Bench:
    def __init__(self, model_name: str, microbatch_size: int) -> None:
        self.microbatch_size = microbatch_size
        self.tokenizer = build_tokenizer(model_name, {})
        config = {"pretrained_model_name_or_path": model_name, "pretrained": True}
        self.model = build_composer_model("hf_causal_lm", config, self.tokenizer)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        # A rate of 0 does all of AdamW's work and leaves every contender the same weights.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0)

    def foundry_step(
        self, batch: Any, reference: Any = None, *, ours: bool = False, attention: str = "eager"
    ) -> Step:
        """``eager`` is llm-foundry's default attention."""
        watch = Stopwatch(self.model, reference)

        class Timer(composer.Callback):
            def batch_start(self, state: composer.State, logger: composer.Logger) -> None:
                watch.start()

            def after_train_batch(self, state: composer.State, logger: composer.Logger) -> None:
                watch.compare_gradient()

            def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
                watch.stop()
                state.outputs = None  # Composer keeps every State alive until exit.

        self.model.config._attn_implementation = attention
        trainer = composer.Trainer(
            model=self.model,
            train_dataloader=composer.DataSpec(
                [batch], get_num_tokens_in_batch=get_tokens_per_batch_func()
            ),
            optimizers=self.optimizer,
            max_duration="1ba",
            device_train_microbatch_size=self.microbatch_size,
            accumulate_train_batch_on_tokens=True,
            precision="fp32",
            algorithms=[LossTokenWeighting(), SkipMaskedTokens()] if ours else [],
            callbacks=[*([TokenCountMonitor()] if ours else []), Timer()],
            progress_bar=False,
        )
        trainer.fit()
        trainer.close()
        watch.step.targets = int((batch["labels"][:, 1:] != -100).sum())
        return watch.step

    def transformers_step(self, rows: list[dict[str, list[int]]], reference: Any = None) -> Step:
        watch = Stopwatch(self.model, reference)

        class Timer(transformers.TrainerCallback):
            def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
                watch.start()

            def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
                watch.compare_gradient()

            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                watch.stop()

        class InOrder(transformers.Trainer):
            def _get_train_sampler(self) -> torch.utils.data.Sampler:
                return torch.utils.data.SequentialSampler(rows)

        self.model.config._attn_implementation = "sdpa"  # Transformers' default
        with tempfile.TemporaryDirectory() as folder:
            trainer = InOrder(
                model=self.model.model,
                args=transformers.TrainingArguments(
                    folder,
                    max_steps=1,
                    per_device_train_batch_size=self.microbatch_size,
                    gradient_accumulation_steps=len(rows) // self.microbatch_size,
                    max_grad_norm=0.0,
                    save_strategy="no",
                    report_to=[],
                ),
                train_dataset=rows,
                data_collator=transformers.DataCollatorForSeq2Seq(self.tokenizer),
                optimizers=(self.optimizer, None),
                callbacks=[Timer()],
            )
            trainer.remove_callback(transformers.ProgressCallback)
            trainer.train()
        watch.step.targets = sum(label != -100 for row in rows for label in row["labels"][1:])
        return watch.step

    def reference_gradient(self, rows: list[dict[str, list[int]]]) -> list[torch.Tensor]:
        """The token-mean gradient in float64, from one unpadded row at a time."""
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.model.config.name_or_path, torch_dtype=torch.float64
        )
        num_targets = sum(label != -100 for row in rows for label in row["labels"][1:])
        for row in rows:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
            labels = torch.tensor(row["labels"][1:])
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            (loss / num_targets).backward()
        return [parameter.grad.float() for parameter in model.parameters()]
