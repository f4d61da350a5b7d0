"""Whose code computes a trainer's loss, and what of the model that loss reads."""

import inspect
import re
from typing import Any, Literal

from composer_masking.patching import home_of, inherits

#: Any position, the targets of each row, or the targets whatever their rows.
Reads = Literal["positions", "rows", "targets"]
POST_TRAINERS = ("DPO", "KTO", "GRPO", "RLOO", "Distillation")
_KNOWN_CODE = ("transformers.", "trl.trainer.", "trl.extras.profiling", "composer_masking.")
_PART_OF_A_LOSS = re.compile("loss$|logps|log_probs|hidden_state")


def is_trls(trainer: Any, *kinds: str) -> bool:
    return any(
        inherits(trainer, f"trl.trainer.{kind.lower()}_trainer.{kind}Trainer") for kind in kinds
    )


def is_known_code(function: Any) -> bool:
    """Return whether Transformers or TRL wrote a function, and any decorator around it."""
    return all(
        home_of(each).startswith(_KNOWN_CODE) for each in (function, inspect.unwrap(function))
    )


def has_own_loss(trainer: Any) -> bool:
    """Return whether it trains on anything but the cross-entropy of the loader's batches."""
    return (
        what_its_loss_reads(trainer) != "targets"
        or getattr(trainer.args, "loss_type", "nll") not in ("nll", "chunked_nll")
        or trainer.compute_loss_func is not None
        or trainer.label_smoother is not None
        or not all(map(is_known_code, [trainer._prepare_inputs, trainer._prepare_input]))
    )


def what_its_loss_reads(trainer: Any) -> Reads:
    methods = (getattr(trainer, name) for name in filter(_PART_OF_A_LOSS.search, dir(trainer)))
    parts = filter(callable, [*methods, trainer.compute_loss_func, trainer.label_smoother])
    if not all(map(is_known_code, parts)):
        return "positions"
    return "rows" if is_trls(trainer, *POST_TRAINERS) else "targets"
