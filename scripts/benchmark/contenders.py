"""One timed optimizer step through each trainer, from the same weights."""

import json
import subprocess
from pathlib import Path
from typing import Any

import composer
import torch
import transformers
from llmfoundry.data.utils import get_tokens_per_batch_func
from llmfoundry.utils.builders import build_composer_model
from stopwatch import Step, Stopwatch
from workloads import unpadded

from composer_masking import LossTokenWeighting, SkipMaskedTokens, TokenCountMonitor
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.sampler import Sampler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Foundry:
    """llm-foundry's model in Composer's Trainer, with or without this library."""

    def __init__(self, config: dict[str, Any], tokenizer: Any, size: int, precision: str) -> None:
        self.size, self.precision = size, precision
        self.model = build_composer_model("hf_causal_lm", config, tokenizer).to(DEVICE)
        # A rate of 0 does all of AdamW's work and leaves every contender the same weights.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0)

    def step(self, batch: Any, reference: str | None = None, *, ours: Any = None) -> Step:
        """``ours`` has the options of skip_masked_tokens, if that is to run."""
        data_spec = composer.DataSpec([batch], get_num_tokens_in_batch=get_tokens_per_batch_func())
        algorithms = [] if ours is None else [LossTokenWeighting(), SkipMaskedTokens(**ours)]
        return self.time(data_spec, algorithms, reference)

    def bare_step(self, batch: Any, reference: str | None = None, *, step: Any, most: Any) -> Step:
        """Time a function ``step(model, rows, max_positions)`` that adds to ``.grad``."""
        model, watch = self.model.model.train(), Stopwatch(self.model.model, reference)
        attention, rows = model.config._attn_implementation, unpadded(batch)
        self.optimizer.zero_grad()
        watch.start()
        step(model, rows, most or self.size * batch["labels"].shape[1])
        watch.compare_gradient()
        self.optimizer.step()
        watch.stop()
        model.config._attn_implementation = attention
        return watch.step

    def time(
        self,
        data_spec: Any,
        algorithms: list[Any],
        reference: str | None = None,
        *,
        sets_it: bool = False,
    ) -> Step:
        watch = Stopwatch(self.model.model, reference)

        class Timer(composer.Callback):
            def epoch_start(self, state: composer.State, logger: composer.Logger) -> None:
                watch.start()

            def after_train_batch(self, state: composer.State, logger: composer.Logger) -> None:
                watch.save_gradient() if sets_it else watch.compare_gradient()

            def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
                watch.stop()
                state.outputs = None  # Composer keeps every State alive until exit.

        trainer = composer.Trainer(
            model=self.model,
            train_dataloader=data_spec,
            optimizers=self.optimizer,
            max_duration="1ba",
            device_train_microbatch_size=self.size,
            accumulate_train_batch_on_tokens=True,
            precision=self.precision,
            algorithms=algorithms,
            callbacks=[*([TokenCountMonitor()] if algorithms else []), Timer()],
            progress_bar=False,
            seed=0,
        )
        with watch.leaving_out((ModelRunner, "check_real_rows"), (Sampler, "_agrees")):
            trainer.fit()
        trainer.close()
        return watch.step


class Trl(subprocess.Popen):
    """TRL's trainers, which need a later Transformers than llm-foundry allows."""

    def __init__(self, python: Path, model_name: str, precision: str) -> None:
        command = [python, Path(__file__).with_name("trl_worker.py"), model_name, precision]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step(self, batch: Any, reference: str | None = None, **settings: Any) -> Step:
        return self.ask(rows=unpadded(batch), reference=reference, **settings)

    def ask(self, **request: Any) -> Step:
        print(json.dumps(request), file=self.stdin, flush=True)
        if not (answer := self.stdout.readline()):
            raise SystemExit("TRL's process has ended; its error is above")
        return Step(**json.loads(answer))


def save_reference_gradient(model_name: str, batch: Any, path: str) -> None:
    """The token-mean gradient in float64, from one unpadded row at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, torch_dtype=torch.float64)
    model, rows = model.to(DEVICE), unpadded(batch)
    num_targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    for row in rows:
        tokens, labels = (torch.tensor(row[key], device=DEVICE) for key in ("input_ids", "labels"))
        logits = model(tokens[None]).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        (loss / num_targets).backward()
    torch.save({name: each.grad.float().cpu() for name, each in model.named_parameters()}, path)


def random_model(hidden_size: int, folder: str) -> dict[str, Any]:
    """llm-foundry's config for a Llama. At a hidden size of 2,048 it has 1.2B parameters."""
    transformers.LlamaConfig(
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=hidden_size // 128,
        num_attention_heads=hidden_size // 64,
        num_key_value_heads=hidden_size // 256,
        vocab_size=64 * hidden_size,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    return {"pretrained_model_name_or_path": folder, "pretrained": False}
