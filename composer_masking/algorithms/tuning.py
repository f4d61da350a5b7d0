"""What the algorithms share that put an objective in place of the model's own loss."""

import io
from dataclasses import asdict
from typing import Any

import torch

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.errors import MaskingError
from composer_masking.trainer.options import StepOptions
from composer_masking.tuning.base import PolicyObjective
from composer_masking.tuning.origin import Origin

FORMAT_VERSION = 2


class TuningAlgorithm(StepAlgorithm):
    objective: PolicyObjective
    arguments: dict[str, Any]

    def configure(self, options: StepOptions) -> None:
        if options.policy_objective is not None:
            raise MaskingError(
                "preference_tuning and policy_optimization are both listed; keep one"
            )
        options.policy_objective = self.objective

    def state_dict(self) -> dict[str, Any]:
        reference = self.objective.reference
        origin = asdict(reference.origin) if reference and reference.origin else None
        # As bytes, which a sharded checkpoint stores whole, whatever the shapes inside.
        torch.save({**self.objective.state_dict(), "origin": origin}, saved := io.BytesIO())
        return {
            **super().state_dict(),
            "format_version": FORMAT_VERSION,
            "objective": self.objective.name,
            "state": saved.getvalue(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, reference = state.get("format_version"), self.objective.reference
        if version not in range(1, FORMAT_VERSION + 1):
            raise MaskingError(
                f"the checkpoint's {type(self).__name__} has format version {version}, and this "
                f"release reads up to {FORMAT_VERSION}; upgrade composer-masking"
            )
        if state["objective"] != self.objective.name:
            return
        saved = torch.load(io.BytesIO(state["state"]))
        self.objective.load_state_dict(saved)
        if reference is not None and version == 1:
            reference.resume_version_1()
        elif reference is not None:
            reference.resume(saved["origin"] and Origin(**saved["origin"]))


def own_arguments(objective: str, owner: str, **given: Any) -> dict[str, Any]:
    """Those that were given, which only ``owner`` takes."""
    given = {name: value for name, value in given.items() if value is not None}
    if given and objective != owner:
        raise MaskingError(f"{next(iter(given))} is for {owner}, and not {objective}; leave it out")
    return given
