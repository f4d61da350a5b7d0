"""Add up many microbatches' gradients in half precision, without losing the small ones."""

from collections.abc import Iterator

from torch import Tensor, nn

from composer_masking.distributed import local_part

# The sum of so few is about as close as one rounding leaves it.
_FEW = 8
_FOLD_EVERY = 4


class GradientSum:
    """Kahan's sum of one step's gradients, for the weights that are stored in half precision.

    ``.grad`` collects a few microbatches at a time, and keeps what the total was too coarse to
    take. The total is as large as the gradient, so a step does without it unless it has more
    microbatches than ``stock_microbatches``, which the trainer alone would have added up.
    """

    def __init__(self, model: nn.Module, num_microbatches: int, stock_microbatches: int) -> None:
        self._last = num_microbatches - 1
        is_needed = num_microbatches > max(_FEW, stock_microbatches)
        self._parameters = list(model.parameters()) if is_needed else []
        self._totals: dict[nn.Parameter, Tensor] = {}

    def before_microbatch(self, index: int) -> None:
        if index == self._last:
            self.close()  # DDP averages `.grad` in that one's backward pass.
        elif index and index % _FOLD_EVERY == 0:
            for parameter, gradient in self._gradients():
                if (total := self._totals.get(parameter)) is None:
                    self._totals[parameter] = gradient.clone()
                    gradient.zero_()
                else:
                    self._totals[parameter] = rounded = total + gradient
                    gradient += total.sub_(rounded)

    def close(self) -> None:
        """Leave the whole sum in ``.grad``."""
        for parameter, gradient in self._gradients():
            if parameter in self._totals:
                gradient += self._totals[parameter]
        self._totals.clear()

    def _gradients(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        for parameter in self._parameters:
            gradient = parameter.grad
            if gradient is not None and gradient.itemsize == 2 and not gradient.is_sparse:
                yield parameter, local_part(gradient.detach())
