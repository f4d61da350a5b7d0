"""Save a run's last or best model for plain Transformers."""

import json
import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from composer_masking.audit.yamls.reading import the_trainer
from composer_masking.config import ExportOptions
from composer_masking.distributed import on_rank_zero
from composer_masking.engine.host import Host
from composer_masking.errors import MaskingError, NotFinite
from composer_masking.heads.base import find_logits
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import in_mode
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.precision import rounding_tolerance, sharded_types
from composer_masking.train.previews import Preview, compare, preview
from composer_masking.train.saving import (
    PARTS,
    losses_of,
    move_into_place,
    require_the_same_model,
    write_parts,
)

#: It marks a folder as ours, and says which step the model in it is from.
RECORD = "export.json"
#: The first of these that an evaluation gives is its score. The sign makes lower better.
SCORES = {"preference/loss": 1, "policy/reward": -1, "LanguageCrossEntropy": 1}
_PROBE = "The quick brown fox jumps over the lazy dog, and then it runs 12 miles home."


@dataclass(frozen=True)
class Trained:
    """A run's model after some steps, as its trainer gives it to an export."""

    host: Host
    driver: ModelDriver
    step: int
    train_loader: Any
    #: The first one, if the run has any.
    eval_loader: Any
    #: Gives the first rank a whole copy of the model, and its tokenizer. All ranks must call.
    copy: Callable[[], tuple[Any, Any]]

    def answers(self) -> list[dict[str, Any]]:
        return list(map(asdict, preview(self.host, self.driver, self.eval_loader)))


class Exporter(ExportOptions):
    """Saves the model with its tokenizer and chat template. All ranks must make each call."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path = Path(self.folder).expanduser()
        #: The ``step`` of this run's saved model, and its ``score`` if it was chosen by one.
        self.saved: dict[str, Any] = {}
        #: The answers to some held-out prompts ``before`` the first step, and ``after`` that one.
        self._previews: dict[str, list[dict[str, Any]]] = {}

    def open(self, source: str, first_step: int, *, has_evaluation: bool) -> None:
        """Claim the folder, for a run that starts from the model ``source`` or goes on."""
        if self.keep == "best" and not has_evaluation:
            raise MaskingError("model_export keeps the best model by an eval_loader", "add one")
        self._first_step = first_step
        self.saved = on_rank_zero(lambda: self._claim_folder(Path(source)))
        self._previews = self.saved.pop("previews", {})

    def begin(self, trained: Trained) -> None:
        if trained.step == 0:
            self._previews = {"before": trained.answers()}
            on_rank_zero(lambda: self._record(self.saved))

    def consider(self, trained: Trained, metrics: Mapping[str, Any]) -> None:
        """Save the model if it is the best so far, by the first evaluation loader's metrics."""
        if self.keep != "best":
            return
        if (key := next((key for key in SCORES if key in metrics), None)) is None:
            raise MaskingError(
                "model_export keeps the best model, but the first eval_loader gives no loss or "
                "reward",
                "set keep: last",
            )
        score = on_rank_zero(lambda: SCORES[key] * float(metrics[key]))
        if trained.step > 0 and score < self.saved.get("score", math.inf):
            self._save(trained, score=score)

    def finish(self, trained: Trained) -> None:
        is_saved = self.saved.get("step") == trained.step == self._first_step
        if not (is_saved or (self.keep == "best" and self.saved)):
            self._save(trained)

    def compare_answers(self) -> Iterator[str]:
        """Yield the lines that show the saved model's answers beside those before training."""
        previews = (self._previews.get(key, ()) for key in ("before", "after"))
        return compare(*([Preview(**each) for each in listed] for listed in previews))

    def describe(self, steps: int, *, is_worse: bool = False) -> list[str]:
        """Return the lines that say what has been saved after this many steps, and where."""
        if not self.saved:
            return []
        step, has_adapter = self.saved["step"], (self.path / "adapter").exists()
        which = "merged model" if has_adapter else "model"
        if "score" in self.saved:
            which += (
                f" of step {step:,}, the {'least bad' if is_worse else 'best'} on held-out rows,"
            )
        elif step != steps:
            which += f" of step {step:,}"
        lines = [f"The {which} is in {self.path / 'model'}"]
        return lines + [f"The adapter is in {self.path / 'adapter'}"] * has_adapter

    def _claim_folder(self, source: Path) -> dict[str, Any]:
        """Refuse a folder whose files would be lost, and return what this run has saved in it."""
        record = self.path / RECORD
        for part in (self.path / name for name in PARTS):
            is_the_source = source.resolve().is_relative_to(part.resolve())
            if is_the_source or (part.exists() and not record.exists()):
                what = "which this run starts from" if is_the_source else "which it did not write"
                raise MaskingError(
                    f"model_export would replace {str(part)!r}, {what}", "choose another folder"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self._first_step and record.exists()):
            record.write_text("{}")
        saved = json.loads(record.read_text())
        saved.pop("trainer", None)
        return saved if (self.path / "model").exists() else {"previews": saved.get("previews", {})}

    def _record(self, saved: dict[str, Any]) -> None:
        previews = {"previews": self._previews} if any(self._previews.values()) else {}
        (self.path / RECORD).write_text(json.dumps({**saved, "trainer": the_trainer(), **previews}))

    def _save(self, trained: Trained, **score: float) -> None:
        probe, losses, tolerance = self._probe(trained)
        answers, staging, facts = trained.answers(), self.path / ".partial", trained.driver.facts
        saved = {"step": trained.step, **score}
        assert facts is not None
        # Building the copy draws random numbers, which must not change the run.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            copies = list(trained.copy())

            def write() -> None:
                shutil.rmtree(staging, ignore_errors=True)
                copies[0].generation_config = facts.module.generation_config
                expected = losses
                if getattr(facts.module, "is_quantized", False):
                    # The copy has the adapter on the weights as they were before they were rounded.
                    with torch.no_grad():
                        expected = losses_of(copies[0].eval()(**probe).logits, probe)
                dataset_info = dataset_info_of(trained.train_loader)
                self._write(*copies, dataset_info, getattr(torch, self.precision), staging)
                copies.clear()  # One copy at a time is enough.
                require_the_same_model(facts, staging / "model", probe, expected, tolerance)
                self._record({})  # If this is cut off, no step is claimed.
                move_into_place(staging, self.path)
                shutil.rmtree(staging)

            on_rank_zero(write)
        self.saved, self._previews["after"] = saved, answers
        on_rank_zero(lambda: self._record(saved))

    def _write(self, *arguments: Any) -> None:
        write_parts(*arguments)

    def _probe(self, trained: Trained) -> tuple[dict[str, torch.Tensor], torch.Tensor, float]:
        """Return a row, the trained model's losses on it, and how far the saved one's may be."""
        host, driver = trained.host, trained.driver
        tokenizer, model = driver.model.tokenizer, driver.model
        tokens = torch.tensor([tokenizer.encode(_PROBE)[:24] if tokenizer else range(2, 12)])
        probe = {
            "input_ids": tokens,
            **({"decoder_input_ids": tokens} if driver.has_decoder else {}),
        }
        batch = host.to_device({**probe, "sequence_id": torch.zeros_like(tokens)})  # For MPT.
        with host.dry_run(model), in_mode(model, training=False):
            losses = losses_of(find_logits(driver.forward_without_loss(batch)), probe)
        if host.ranks.any(not losses.isfinite().all()):
            raise NotFinite(
                f"after step {trained.step:,} the model gives NaN or infinity, so it has not been "
                "saved",
                "go on from an earlier checkpoint, with a lower learning rate",
            )
        types = [each.dtype for each in model.parameters() if each.is_floating_point()]
        types += [getattr(torch, self.precision), host.autocast_dtype or torch.float32]
        return probe, losses, rounding_tolerance([*types, *sharded_types(model)], host.device)
