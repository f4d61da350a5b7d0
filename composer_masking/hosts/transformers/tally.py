"""What `attach` counts, logs and says about a run's steps."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from composer_masking.batches import Batch
from composer_masking.config import MaxPositions
from composer_masking.distributed import Ranks
from composer_masking.errors import MaskingError, counted
from composer_masking.hosts.transformers.own_loss.rows import labelled
from composer_masking.hosts.transformers.switches import has_a_fused_loss
from composer_masking.hosts.transformers.trainer_engine import count_labels
from composer_masking.models.facts import ModelFacts


class Tally:
    """The counts of one run. All ranks must make each call."""

    def __init__(self, trainer: Any, max_positions: MaxPositions) -> None:
        self._trainer, self._max_positions = trainer, max_positions
        self._ranks = Ranks.world(trainer.args.device)
        #: The stages that the engine's latest step had on.
        self.stages: tuple[str, ...] = ()
        #: What the opening line is to recommend.
        self.advice: str | None = None
        self._totals, self._unlogged = Counter[str](), list[dict[str, int]]()
        self._so_far: list[dict[str, int]] = []  # Of a step that is being handed back.
        self._has_left_scoring = False

    def sum(self, counts: Sequence[dict[str, int]]) -> dict[str, int]:
        """Add up these counts of each rank."""
        sums = self._ranks.gather([sum(each[key] for each in counts) for key in counts[0]])
        return dict(
            zip(counts[0], (int(sum(each)) for each in zip(*sums, strict=True)), strict=True)
        )

    def note(self, counts: dict[str, int], stages: tuple[str, ...]) -> None:
        """Note a step that the engine has run, with the counts of all ranks."""
        if self._totals["steps"] == self._totals["handed_back"]:
            sentences = [f"on: {', '.join(stages)}."]
            if isinstance(most := self._max_positions, int):
                sentences += [f"A microbatch has at most {most:,} positions."]
            elif most is None:
                sentences += ["No microbatch is larger than the step's largest batch."]
            sentences += [f"{self.advice[0].upper()}{self.advice[1:]}."] if self.advice else []
            self._say(" ".join(sentences))
        self.stages = stages
        self._add(counts)

    def hand_back(self, counts: list[dict[str, int]], reason: str, *, is_last: bool) -> None:
        """Note this rank's batches before the trainer's own code runs them."""
        self._require_the_bound(max(each["body_positions"] for each in counts), reason)
        self._so_far += counts
        if is_last:
            if not self._totals["handed_back"]:
                self._say(
                    f"the trainer's own code runs this step and any like it, because {reason}."
                )
            self._add(self.sum(self._so_far))
            self._totals.update(handed_back=1)
            self._so_far = []

    def leave_scoring(self, positions: int, reason: str) -> None:
        """Note that the trainer's own code is to score its samples, so many positions at a time."""
        self._require_the_bound(positions, reason)
        if not self._has_left_scoring:
            self._say(f"the trainer's own code scores the samples, because {reason}.")
        self._has_left_scoring = True

    def add_to(self, logs: dict[str, float]) -> None:
        if "loss" in logs and (steps := self._unlogged):
            for key in steps[0]:
                logs[f"tokens/step/{key}"] = sum(counts[key] for counts in steps) / len(steps)
            steps.clear()

    def close(self) -> None:
        if not (totals := self._totals):
            self._say("it ran none of the trainer's steps.")
            return
        positions, ran = totals["total"] + totals["padding"], totals["body_positions"]
        line = (
            f"in {counted(totals['steps'], 'step')} the model ran {ran:,} of the batches' "
            f"{positions:,} positions ({ran / (positions or 1):.0%}), and "
            f"{totals['no_grad_positions']:,} of them once more without gradients. Its head ran "
            f"{totals['head_positions']:,}."
        )
        if totals["handed_back"]:
            line += f" The trainer's own code ran {counted(totals['handed_back'], 'step')}."
        self._say(line)

    def _require_the_bound(self, positions: int, reason: str) -> None:
        if isinstance(most := self._max_positions, int):
            (largest,) = max(self._ranks.gather([positions]))
            if largest > most:
                raise MaskingError(
                    f"max_positions is {most:,}, but the trainer's own code has to run a batch of "
                    f"{int(largest):,} positions, because {reason}",
                    "lower the batch size, or leave max_positions out",
                )

    def _add(self, counts: dict[str, int]) -> None:
        self._totals.update(counts, steps=1)
        self._unlogged.append(counts)

    def _say(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
            tqdm.write(f"composer-masking: {message}", file=sys.stderr)


def counts_of(batch: Batch, model: nn.Module, facts: ModelFacts) -> dict[str, int]:
    """Count a batch as the trainer's own code runs it, whatever else it holds."""
    if "labels" not in batch and "shift_labels" not in batch:
        # A loss of the user's own may have any keys. Its largest is taken for the tokens.
        tables = [each for each in batch.values() if getattr(each, "ndim", 0) > 1]
        largest = max(tables, key=torch.numel, default=torch.zeros(0, 0))
        batch = next(iter(labelled(batch)), {"labels": torch.zeros(largest.shape[:2]).long()})
    labels = batch["labels" if "labels" in batch else "shift_labels"]
    positions = tokens = batch.get("input_ids", labels).shape[:2].numel()
    if getattr(batch.get("attention_mask"), "ndim", None) == 2:
        tokens = int(batch["attention_mask"].count_nonzero())
    targets = count_labels(batch, facts) if labels.ndim == 2 and labels.numel() else len(labels)
    if facts.has_decoder:
        positions, tokens = positions + labels.numel(), tokens + targets
    return {
        "total": tokens,
        "loss_generating": targets,
        "padding": positions - tokens,
        "body_positions": positions,
        "no_grad_positions": 0,
        "head_positions": targets if has_a_fused_loss(model) else labels.numel(),
        "shared_positions": 0,
    }
