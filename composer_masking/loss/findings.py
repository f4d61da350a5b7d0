"""What comes to light during a step, held back until all ranks can act on it together.

Raising at once would leave the other ranks waiting in backward, and reading a flag that is on the
device would stall it in every microbatch.
"""

from collections.abc import Iterable
from enum import IntFlag

import torch
from torch import Tensor

from composer_masking.errors import MaskingError


class Doubt(IntFlag):
    """What has to be measured before the optimizer may step."""

    NONE = 0
    SHAPE = 1  # Is an entry of shape (1,) a scalar, or the loss of the only row?
    GRAPH = 2  # What does compiled code hide about an entry?
    WEIGHTS = 4  # Does an entry read loss_mask off the graph?
    INPUTS = 8  # A callback has changed inputs that were already laid out anew.
    LOGITS = 16  # A callback has trained on logits whose gradient was already taken.
    MODEL = 32  # A hook has acted, or the model has been changed, since skipping was allowed.
    VOIDS_THE_STEP = SHAPE | GRAPH | INPUTS | LOGITS | MODEL


class Findings:
    def __init__(self, settled: Doubt = Doubt.NONE) -> None:
        #: The doubts for which this step is being run again.
        self.settled = settled
        self.doubts = Doubt.NONE
        self.loss_keys: dict[str, None] = {}
        #: The sum of the microbatches' losses, on the device.
        self.loss: Tensor | float = 0.0
        self._found: list[tuple[Tensor | bool, str | Doubt, bool]] = []

    def refuse(self, message: str, when: Tensor | bool = True) -> None:
        self._found.append((when, message, True))

    def warn(self, message: str, when: Tensor | bool = True) -> None:
        self._found.append((when, message, False))

    def doubt(self, doubt: Doubt, refusal: str) -> None:
        """Ask for a measurement, or refuse if one has been made and did not help."""
        if doubt & self.settled:
            raise MaskingError(refusal)
        self.doubts |= doubt

    def void_the_step(self, doubt: Doubt, when: Tensor | bool) -> None:
        self._found.append((when, doubt, False))

    def note_loss_keys(self, keys: Iterable[str]) -> None:
        self.loss_keys.update(dict.fromkeys(keys))

    def read(self) -> tuple[list[str], list[str]]:
        """Return the refusals and the warnings that apply, with one wait for the device."""
        flags = [when for when, *_ in self._found if isinstance(when, Tensor)]
        stacked = torch.stack([each.to(flags[0].device) for each in flags]) if flags else None
        values = iter([] if stacked is None else stacked.tolist())
        refusals: list[str] = []
        warnings: list[str] = []
        for when, finding, is_refusal in self._found:
            if not (next(values) if isinstance(when, Tensor) else when):
                continue
            if isinstance(finding, Doubt):
                self.doubts |= finding
            else:
                (refusals if is_refusal else warnings).append(finding)
        self._found.clear()
        return refusals, warnings
