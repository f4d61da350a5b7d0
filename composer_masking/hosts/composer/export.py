"""The callback ``model_export``, which saves a folder that plain Transformers loads."""

import copy
import json
import math
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.models import HuggingFaceModel

from composer_masking.config import ExportOptions
from composer_masking.distributed import on_rank_zero
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.plan.dataset_info import dataset_info_of

#: It marks a folder as ours, and says which step the model in it is from.
RECORD = "export.json"
#: The first of these that an evaluation gives is its score. The sign makes lower better.
SCORES = {"preference/loss": 1, "policy/reward": -1, "LanguageCrossEntropy": 1}
_PARTS = ("model", "adapter")


class ModelExport(ExportOptions, Callback):
    """Save the last or the best model, with its tokenizer and chat template. LoRA is merged in."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path = Path(self.folder).expanduser()
        #: The ``step`` of this run's saved model, and its ``score`` if it was chosen by one.
        self.saved: dict[str, Any] = {}

    def after_load(self, state: State, logger: Logger) -> None:
        model: Any = TrainerLink.of(state).model
        if not isinstance(model, HuggingFaceModel):
            raise MaskingError("model_export saves only Hugging Face models; leave it out")
        if self.keep == "best" and not state.evaluators:
            raise MaskingError("model_export keeps the best model by an eval_loader; add one")
        source = Path(model.model.config.name_or_path)
        self._first_step = int(state.timestamp.batch)
        self.saved = on_rank_zero(lambda: self._claim_folder(source))

    def eval_start(self, state: State, logger: Logger) -> None:
        for key in SCORES:  # Composer keeps the values of earlier evaluators.
            state.eval_metric_values.pop(key, None)

    def eval_end(self, state: State, logger: Logger) -> None:
        if self.keep != "best" or state.dataloader_label != state.evaluators[0].label:
            return
        key = next((key for key in SCORES if key in state.eval_metric_values), None)
        if key is None:
            raise MaskingError(
                "model_export keeps the best model, but the first eval_loader gives no loss or "
                "reward; set keep: last"
            )
        score = on_rank_zero(lambda: SCORES[key] * float(state.eval_metric_values[key]))
        if state.timestamp.batch > 0 and score < self.saved.get("score", math.inf):
            self._save(state, score=score)

    def fit_end(self, state: State, logger: Logger) -> None:
        is_saved = self.saved.get("step") == int(state.timestamp.batch) == self._first_step
        if not (is_saved or (self.keep == "best" and self.saved)):
            self._save(state)

    def describe(self, steps: int) -> list[str]:
        """Return the lines that say what has been saved after this many steps, and where."""
        if not self.saved:
            return []
        step, has_adapter = self.saved["step"], (self.path / "adapter").exists()
        which = "merged model" if has_adapter else "model"
        if "score" in self.saved:
            which += f" of step {step:,}, the best on held-out rows,"
        elif step != steps:
            which += f" of step {step:,}"
        lines = [f"The {which} is in {self.path / 'model'}"]
        return lines + [f"The adapter is in {self.path / 'adapter'}"] * has_adapter

    def _claim_folder(self, source: Path) -> dict[str, Any]:
        """Refuse a folder whose files would be lost, and return what this run has saved in it."""
        record = self.path / RECORD
        for part in (self.path / name for name in _PARTS):
            is_the_source = source.resolve().is_relative_to(part.resolve())
            if is_the_source or (part.exists() and not record.exists()):
                what = "which this run starts from" if is_the_source else "which it did not write"
                raise MaskingError(
                    f"model_export would replace {str(part)!r}, {what}; choose another folder"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self._first_step and record.exists() and (self.path / "model").exists()):
            record.write_text("{}")
        return json.loads(record.read_text())

    def _save(self, state: State, **score: float) -> None:
        # Imported late, as llm-foundry loads this module whenever it looks up any callback.
        from llmfoundry.callbacks import HuggingFaceCheckpointer

        # Merging in half precision would round most of an adapter away.
        has_adapter = TrainerLink.of(state).model.using_peft
        precision = "float32" if has_adapter else self.precision
        gatherer = HuggingFaceCheckpointer(self.folder, "1dur", precision=precision)
        gatherer.using_peft = has_adapter
        self.saved = {"step": int(state.timestamp.batch), **score}
        # Building the copy draws random numbers, which must not change the run.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            model, tokenizer = gatherer._get_hf_model(state)
            on_rank_zero(lambda: self._write(model, tokenizer, state))

    def _write(self, model: Any, tokenizer: Any, state: State) -> None:
        from llmfoundry.utils.huggingface_hub_utils import edit_files_for_hf_compatibility

        staging = self.path / ".partial"
        trained: Any = TrainerLink.of(state).model.model
        shutil.rmtree(staging, ignore_errors=True)
        if hasattr(model, "peft_config"):
            model.save_pretrained(staging / "adapter")
            model = _merged(model)
        model.config.use_cache = True  # llm-foundry turns it off for training.
        dataset_info = dataset_info_of(state.train_dataloader)
        model.generation_config = _for_generation(
            trained.generation_config, dataset_info.end_token if dataset_info else None
        )
        model.to(getattr(torch, self.precision)).save_pretrained(staging / "model")
        if tokenizer is not None:
            tokenizer = copy.deepcopy(tokenizer)
            if dataset_info and dataset_info.chat_template:
                tokenizer.chat_template = dataset_info.chat_template
            for part in list(staging.iterdir()):
                tokenizer.save_pretrained(part)
        if model.config.model_type == "mpt":
            edit_files_for_hf_compatibility(str(staging / "model"))
        (self.path / RECORD).write_text("{}")  # If this is cut off, no step is claimed.
        for name in _PARTS:
            shutil.rmtree(self.path / name, ignore_errors=True)
            if (staging / name).exists():
                (staging / name).rename(self.path / name)
        staging.rmdir()
        (self.path / RECORD).write_text(json.dumps(self.saved))


def _merged(model: Any) -> Any:
    # Unlike the default, a safe merge leaves alone the tensors that the trained model shares.
    merged = model.merge_and_unload(safe_merge=True)
    inputs, outputs = merged.get_input_embeddings().weight, merged.get_output_embeddings().weight
    if not inputs.equal(outputs):  # An adapter on one of them has parted them.
        merged.config.tie_word_embeddings = False
    return merged


def _for_generation(config: Any, end_token: int | None) -> Any:
    """Return the generation config, with a cache, and stopping at the end of a trained turn."""
    config = copy.deepcopy(config)
    config.use_cache = True
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if end_token is not None and end_token not in stops:
        config.eos_token_id = [*(stop for stop in stops if stop is not None), end_token]
        config._from_model_config = False
    return config
