"""The config that `init` writes: each choice, and the comment that gives its reason."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from composer_masking.audit.yamls.models import is_logged_in
from composer_masking.audit.yamls.reading import the_trainer
from composer_masking.data.settings import MAX_LOST
from composer_masking.data.summary import Summary
from composer_masking.errors import MaskingError, counted
from composer_masking.plan.costs import UNMEASURED_POSITIONS
from composer_masking.plan.dataset_info import RowKind
from composer_masking.plan.ordering import WORTH_GROUPING, Prefixes
from composer_masking.train.folder import CHECKPOINTS, OUTPUT, numbered
from composer_masking.train.method import Method
from composer_masking.train.survey import File, Machine, Model

_ROWS_PER_DEVICE = 8
_FEWEST_TO_HOLD_OUT, _MOST_HELD_OUT = 20, 500
# For all weights, and for LoRA.
_RATES = {
    "sft": (2e-5, 2e-4),
    "seq2seq": (3e-4, 3e-4),
    **dict.fromkeys(["dpo", "kto", "grpo"], (2e-6, 2e-5)),
}
_NEW_TOKENS = 256
#: The keys of a dataset that say where its rows are.
_PLACES = ("data_files", "hf_name", "hf_kwargs", "split", "sources")
# A step moves a token's logit by about its rate times the model's width.
_TOKEN_RATE_TIMES_WIDTH = 3


class Plain(str):
    """Text that is written as it is, such as an interpolation."""


@dataclass
class Recipe:
    """Makes the choices. ``dataset`` has the files, and whatever else the user has set."""

    model: Model
    files: list[File]
    machine: Machine
    dataset: Mapping[str, Any]
    limit: int
    name: str
    method: Method
    teacher: Model | None = None
    #: Where the rows to score are, as keys of a dataset, and what was found in them.
    evaluation: tuple[Mapping[str, Any], File] | None = None
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.uses_lora = self.method.uses_lora
        self.summary = Summary.of(file.summary for file in self.files)
        self.objective = self._choose_objective()
        scored = self.evaluation[1].summary.needed_length if self.evaluation else 0
        longest = max(self.summary.needed_length, scored)
        # Room for an answer, which may cost the longest prompts where the context is short.
        self.new_tokens = min(_NEW_TOKENS, max(self.limit - longest, self.limit // 4))
        self.longest = longest = longest + self.new_tokens * (self.objective == "grpo")
        is_given = "max_seq_len" in self.dataset
        # Rows outside a sample may be longer, and in the flat layout a high limit costs nothing.
        is_open = is_given or (
            self._is_sampled and self.model.runs_flat and self.objective == "sft"
        )
        self.max_seq_len = self.limit if is_open else min(self.limit, 64 * math.ceil(longest / 64))
        self.fraction = self.dataset.get("validation_fraction", self._choose_fraction())
        self.evaluates = bool(self.fraction or self.evaluation)
        self.batch_size = _ROWS_PER_DEVICE * max(self.machine.gpus, 1)
        tokens = (row for file in self.files for row in file.tokens)
        self.saving = Prefixes(tokens).saving(self.batch_size)
        is_left_to_it = "group_by_prefix" not in self.dataset and self.dataset.get("shuffle", True)
        self.groups = bool(is_left_to_it) and self.model.runs_flat and self.saving > WORTH_GROUPING
        examples = math.ceil(sum(file.summary.rows / file.share_read for file in self.files))
        self.steps = math.ceil(examples * (1 - self.fraction) / self.batch_size)
        self.epochs = 1 if self.steps >= 10 else 3
        method = [self.objective] * (self.objective != "sft") + ["distilled"] * bool(self.teacher)
        method += ["q" * self.method.quantizes + "lora"] * self.uses_lora
        folders = numbered("-".join([self.name, *(method or ["sft"])]))
        self.run_name = next(folder.name for folder in folders if not folder.exists())
        # Weights, and for those that train a gradient and two moments, and any reference.
        per_parameter = 4 if self.uses_lora else 16 if self.objective == "sft" else 20
        per_parameter += 2 * bool(self.machine.gpus)  # Autocast keeps a copy in half precision.
        per_parameter = 1 if self.method.quantizes else per_parameter
        self.weight_bytes = per_parameter * self.model.parameters
        self.weight_bytes += 4 * (self.teacher.parameters if self.teacher else 0)
        is_large = self.weight_bytes > self.machine.memory / 2
        self.shards = self.machine.gpus > 1 and is_large and not self.method.quantizes
        if self.weight_bytes > 0.8 * self.machine.memory * max(self.machine.gpus, 1):
            cure = "use a smaller model" + (
                " or --lora" if not self.uses_lora else " or --qlora" * (not self.method.quantizes)
            )
            self.warnings.append(
                f"training needs {self.weight_bytes / 2**30:.0f} GiB before any row, and a device "
                f"has {self.machine.memory / 2**30:.0f}; {cure}"
            )

    def to_yaml(self) -> str:
        parts = [self._run(), self._model(), self._data(), self._algorithms(), self._schedule()]
        return "\n".join("".join(f"{line}\n" for line in part) for part in [*parts, self._output()])

    def _choose_objective(self) -> str:
        kinds = {RowKind(kind): where for kind, where in self.summary.kinds.items()}
        if RowKind.PROMPTS in kinds and not self.method.rewards:
            raise MaskingError(
                f"{kinds[RowKind.PROMPTS]} has a prompt alone",
                "give it an answer, or train with GRPO by giving --reward module:function",
            )
        names = {RowKind.PROMPTS: "grpo", RowKind.LABELLED: "kto", RowKind.PAIRS: "dpo"}
        kind = next((kind for kind in names if kind in kinds), RowKind.ANSWERS)
        if self.teacher is not None and kind != RowKind.ANSWERS:
            raise MaskingError(
                f"{kinds[kind]} has {kind.value}, but a teacher needs answers to train on",
                "leave --teacher out",
            )
        return names.get(kind, "sft")

    def _choose_fraction(self) -> float:
        """Return a share that holds out some row and leaves each file one, or else 0."""
        rows = sum(len(file.draws) / file.share_read for file in self.files)
        usual = 0.1 if rows < 500 else float(f"{min(0.05, _MOST_HELD_OUT / rows):.1g}")
        is_wanted = rows >= _FEWEST_TO_HOLD_OUT and self.evaluation is None
        for fraction in (usual, 2 * usual, usual / 2) if is_wanted else ():
            holds_some = any(min(file.draws) < fraction for file in self.files)
            if holds_some and all(max(file.draws) >= fraction for file in self.files):
                return fraction
        return 0

    def _run(self) -> Iterator[str]:
        also = ", or with `llmfoundry train FILE`" * (the_trainer() == "composer")
        yield f"# Train with `composer-masking train FILE`{also}."
        yield _line("run_name", self.run_name, "Another name starts another run.")
        yield "variables:"
        yield _line("  model", self.model.name)
        if "data_files" in self.dataset:
            yield _line("  data", self.dataset["data_files"])
        longest = self.longest
        if "max_seq_len" in self.dataset:
            why = "As you set it."
        elif longest <= self.max_seq_len:
            why = f"The longest row{' read' * self._is_sampled} needs {longest:,} tokens."
        else:
            why = f"The longest row needs {longest:,} tokens, but the model takes no more."
        yield _line("max_seq_len", self.max_seq_len, why)

    def _model(self) -> Iterator[str]:
        yield "model:"
        yield from self._loading(self.model, Plain("${variables.model}"), "  ")
        if self.method.quantizes:
            yield "  load_in_4bit: true  # The frozen weights take an eighth of the memory."
        if self.uses_lora:
            yield "  peft_config:  # LoRA trains few weights, so it needs little memory."
            yield from ("    peft_type: LORA", "    task_type: CAUSAL_LM")
            yield from ("    target_modules: all-linear", "    r: 16", "    lora_alpha: 32")
            if self._stop_rows:
                why = "The token that ends a turn."
                yield _line("    trainable_token_indices", self._stop_rows, why)
        yield from ("tokenizer:", "  name: ${variables.model}")
        if self.shards:
            yield "fsdp_config:  # The weights and their state would fill one GPU."
            yield from ("  sharding_strategy: FULL_SHARD", "  activation_checkpointing: true")

    def _loading(self, model: Model, name: str, indent: str) -> Iterator[str]:
        lines = [
            f"name: {'hf_t5' if model.is_seq2seq else 'hf_causal_lm'}",
            _line("pretrained_model_name_or_path", name),
            "trust_remote_code: false  # Transformers has this model's code.",
        ]
        if is_logged_in():
            lines.append("use_auth_token: true  # A gated model needs your token.")
        if model.takes_sdpa and not model.is_seq2seq:
            lines.append(
                "attn_implementation: sdpa  # It needs far less memory than eager attention."
            )
        if self.shards and the_trainer() == "composer":
            lines.append("init_device: mixed  # Only one rank loads the weights.")
        return (indent + line for line in lines)

    def _data(self) -> Iterator[str]:
        values = {**self.dataset, "max_seq_len": Plain("${max_seq_len}")}
        values |= {"data_files": Plain("${variables.data}")} if "data_files" in values else {}
        values |= {"validation_fraction": self.fraction} if self.fraction else {}
        values.setdefault("max_lost", MAX_LOST)
        values |= {"group_by_prefix": True} if self.groups else {}
        reasons = {
            "group_by_prefix": "Rows that share a long prefix share a step, where it runs once.",
            "too_long": {
                "split": "A longer chat or text becomes several examples.",
                "truncate": "A longer input or answer is cut.",
            }.get(str(values["too_long"])),
            "as_chat": "The model is asked through its chat template, so it is trained that way.",
            "prompts_only": "The model writes the answers, and the reward gets the other columns.",
            "decoder_only_format": "The model has an encoder.",
            "validation_fraction": "These rows are never trained, and show what the model learns.",
            "max_lost": "Refuse to train if max_seq_len loses a larger share of the targets.",
        }
        yield from ("train_loader:", "  name: masked_finetuning", "  dataset:")
        for key, value in values.items():
            if key == "sources":
                yield "    sources:"
                yield from (_line(f"      {_scalar(name)}", path) for name, path in value.items())
            else:
                yield _line(f"    {key}", value, reasons.get(key))
        if self.evaluation is not None:
            shared = {key: value for key, value in values.items() if key not in _PLACES}
            yield from ("eval_loader:", "  name: masked_finetuning", "  dataset:")
            yield from (_line(f"    {key}", value) for key, value in self.evaluation[0].items())
            yield from (f"    {key}: ${{train_loader.dataset.{key}}}" for key in shared)
            return
        if not self.fraction:
            yield "# No row is held out, so there is no eval_loader."
            return
        yield from ("eval_loader:", "  name: masked_finetuning")
        yield "  dataset: ${train_loader.dataset}"
        yield "  holdout: true  # It reads the held-out rows."

    def _algorithms(self) -> Iterator[str]:
        yield "algorithms:"
        if self.objective == "sft":
            yield "  loss_token_weighting: {}  # The exact gradient, however a batch is cut."
            yield from self._distillation()
        elif self.objective == "grpo":
            yield from self._grpo()
        else:
            rows = "are pairs" if self.objective == "dpo" else "have labels"
            yield "  preference_tuning:"
            yield _line("    objective", Plain(self.objective), f"The rows {rows}.")
            yield "    beta: 0.1  # A larger one stays nearer to the starting model."
            yield from self._kto_weights()
        yield "  skip_masked_tokens:  # The same gradient, computing only what it needs."
        yield "    max_positions: auto  # The fastest cut that fits the memory. A number bounds it."
        yield "  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}"

    def _distillation(self) -> Iterator[str]:
        if self.teacher is not None:
            yield from ("  distillation:", "    teacher:")
            yield from self._loading(self.teacher, self.teacher.name, " " * 6)
            yield "    alpha: 0.5  # The teacher's share of the loss."
            yield "    temperature: 1.0"

    def _grpo(self) -> Iterator[str]:
        yield from ("  policy_optimization:", "    objective: grpo")
        yield _line("    reward", list(self.method.rewards), "Their values are added up.")
        yield _line("    max_new_tokens", self.new_tokens, "A longer answer is judged unfinished.")
        yield "    samples_per_prompt: 8  # Each is compared with the others."
        yield "    kl_weight: 0.05  # A larger one stays nearer to the starting model."
        yield f"    completions_file: {OUTPUT}/${{run_name}}/completions.jsonl"

    def _kto_weights(self) -> Iterator[str]:
        (fewer, rare), (more, _) = sorted(
            (sum(getattr(file.summary, side) / file.share_read for file in self.files), side)
            for side in ("desirable", "undesirable")
        )
        if not fewer:
            self.warnings.append(f"no row is {rare}, and KTO learns best from both kinds")
        elif more > 1.5 * fewer:
            why = f"Only {fewer / (fewer + more):.0%} of the answers are {rare}."
            yield _line(f"    {rare}_weight", round(more / fewer, 1), why)

    def _schedule(self) -> Iterator[str]:
        kind = "seq2seq" if self.model.is_seq2seq and self.objective == "sft" else self.objective
        what = {"sft": "fine-tuning", "seq2seq": "a seq2seq model"}.get(kind, kind.upper())
        yield from ("optimizer:", "  name: adamw")
        why = f"A usual start for {what}{' with LoRA' * self.uses_lora}."
        yield _line("  lr", _RATES[kind][self.uses_lora], why)
        yield "  weight_decay: 0.0  # It is scaled by the learning rate, as in PyTorch's AdamW."
        if self._stop_rows and self.summary.end_token not in self.model.stop_tokens:
            rate = float(f"{_TOKEN_RATE_TIMES_WIDTH / self.model.width:.1g}")
            yield "  param_groups:  # The model has never stopped at it, so it must learn fast."
            yield f"    - {{param_str_match: trainable_tokens, lr: {_scalar(rate)}}}"
        yield from ("scheduler:", "  name: cosine_with_warmup")
        yield from ("  t_warmup: 0.05dur", "  alpha_f: 0.1")
        why = f"An epoch is {'only ' * (self.epochs > 1)}about {counted(self.steps, 'step')}."
        yield _line("max_duration", Plain(f"{self.epochs}ep"), why)
        why = f"Rows in a step, {_ROWS_PER_DEVICE} for each device."
        yield _line("global_train_batch_size", self.batch_size, why)
        rows = max(1, min(UNMEASURED_POSITIONS // self.max_seq_len, _ROWS_PER_DEVICE))
        yield _line("device_train_microbatch_size", rows, "max_positions takes its place.")
        if not self.machine.gpus:
            yield "precision: fp32  # There is no GPU here."
        else:
            yield _line("device_eval_batch_size", _ROWS_PER_DEVICE)
            if self.machine.has_bfloat16:
                yield "precision: amp_bf16  # The GPU is faster in it."
            else:
                yield "precision: amp_fp16  # The GPU has no bfloat16."

    def _output(self) -> Iterator[str]:
        folder = f"{OUTPUT}/${{run_name}}"
        if self.evaluates:
            yield from ("eval_first: true  # The loss to beat.", "eval_interval: 0.25dur")
        yield from (f"save_folder: {folder}/{CHECKPOINTS}", "save_interval: 0.25dur")
        yield "save_num_checkpoints_to_keep: 1"
        yield "autoresume: true  # The same command goes on from the last checkpoint."
        if self.uses_lora:
            yield "load_strict_model_weights: false  # A checkpoint holds only the adapter."
        yield from ("callbacks:", "  token_count_monitor: {}", "  lr_monitor: {}")
        yield from ("  gradient_norm_monitor: {}", "  model_export:")
        yield f"    folder: {folder}"
        if self.evaluates:
            yield "    keep: last  # Or best, for the lowest held-out loss."
        yield from ("loggers:", "  run_summary: {}")
        yield "log_to_console: false  # run_summary shows the numbers that matter."
        yield from ("log_config: false", "python_log_level: warning")

    @property
    def _is_sampled(self) -> bool:
        return any(file.share_read < 1 for file in self.files)

    @property
    def _stop_rows(self) -> dict[str, list[int]]:
        """For each embedding that LoRA leaves frozen, the row of the token that ends a turn."""
        token = self.summary.end_token
        is_needed = self.uses_lora and self.objective == "sft"
        return (
            dict.fromkeys(self.model.embeddings, [token]) if is_needed and token is not None else {}
        )


def _line(key: str, value: Any, why: str | None = None) -> str:
    return f"{key}: {_scalar(value)}" + (f"  # {why}" if why else "")


def _scalar(value: Any) -> str:
    """Return a value as one line of ASCII, which reads back as that value and nothing more."""
    if isinstance(value, Plain):
        return value
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_scalar(key)}: {_scalar(value[key])}' for key in value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_scalar, value))}]"
    is_word = not isinstance(value, str) or re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    style = None if is_word else '"'
    listed = yaml.safe_dump(
        [value], default_style=style, default_flow_style=True, width=sys.maxsize
    )
    return listed.strip()[1:-1]
