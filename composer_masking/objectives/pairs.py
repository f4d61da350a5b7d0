"""Any loss per pair as an objective: the user's own, IPO or SimPO."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError, describe_error, hint
from composer_masking.lookup import import_function
from composer_masking.objectives.preferences import Answers, Preferences, sum_by_group
from composer_masking.plan.dataset_info import RowKind

_OF_THE_POLICY = ("chosen", "rejected", "chosen_length", "rejected_length")
_OF_THE_REFERENCE = ("reference_chosen", "reference_rejected")


def ipo(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
) -> Tensor:
    """IPO's loss, whose paper calls ``beta`` τ."""
    margin = (chosen - reference_chosen) - (rejected - reference_rejected)
    return (margin - 1 / (2 * beta)) ** 2


def simpo(
    chosen: Tensor,
    rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    beta: float,
    gamma: float,
) -> Tensor:
    """SimPO's loss, which needs no reference."""
    return -F.logsigmoid(beta * (chosen / chosen_length - rejected / rejected_length) - gamma)


class PairLoss(Preferences):
    """Trains on pairs by a function, which names the arguments that it needs."""

    kinds = (RowKind.PAIRS,)
    needs = "a loss per pair needs prompt, chosen and rejected"
    otherwise = "for labels, use objective: kto"

    def __init__(self, options: Any, function: str | Callable[..., Tensor]) -> None:
        super().__init__(options, "" if function in (ipo, simpo) else "pair")
        self.function = function if callable(function) else import_function("objective", function)
        self._names, self._settings = self._read_signature()
        self.uses_reference = any(name in self._names for name in _OF_THE_REFERENCE)
        if options.reference is not None and not self.uses_reference:
            raise MaskingError(f"{self.name} uses no reference", "leave reference out")
        self._require_a_loss_per_pair()

    def example_losses(self, answers: Answers, batch: Batch) -> Tensor:
        desirable = batch["desirable"]
        (firsts,) = (desirable & (batch["share"] > 0)).nonzero(as_tuple=True)
        if not len(firsts):
            return 0 * answers.logprobs
        sums = {"{}": answers.logprobs, "{}_length": answers.lengths}
        if self.uses_reference:
            sums["reference_{}"] = (answers.logprobs - answers.log_ratios).detach()
        losses = self._call(
            {
                name.format(side): sum_by_group(values * is_side, batch)[firsts]
                for name, values in sums.items()
                for side, is_side in (("chosen", desirable), ("rejected", ~desirable))
            }
        )
        return sum_by_group(torch.zeros_like(answers.logprobs).index_put((firsts,), losses), batch)

    def _read_signature(self) -> tuple[set[str], dict[str, float]]:
        """Return which sums over the answers the function takes, and the options that it needs."""
        known, names, settings = (*_OF_THE_POLICY, *_OF_THE_REFERENCE), set[str](), {}
        options = [name for name in ("beta", "gamma") if getattr(self.options, name) is not None]
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_required = parameter.default is parameter.empty
            if parameter.kind == parameter.VAR_KEYWORD:
                names.update(_OF_THE_POLICY)
            elif name in known:
                names.add(name)
            elif is_required and name in options:
                settings[name] = getattr(self.options, name)
            elif is_required:
                raise MaskingError(
                    f"the objective {self.name} needs {name!r}, which it cannot be given",
                    hint(name, [*known, *options]),
                )
        return names, settings

    def _call(self, sums: dict[str, Tensor]) -> Tensor:
        try:
            losses = self.function(**{name: sums[name] for name in self._names}, **self._settings)
        except Exception as error:
            problem = f"the objective {self.name} raised {describe_error(error)!r}"
            raise MaskingError(problem, "mend it") from error
        if not (isinstance(losses, Tensor) and losses.shape == sums["chosen"].shape):
            what = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise MaskingError(
                f"the objective {self.name} returned {what} for {len(sums['chosen'])} pairs",
                "return a tensor with one loss for each, and not their mean",
            )
        return losses.double()

    @torch.enable_grad()
    def _require_a_loss_per_pair(self) -> None:
        """Refuse a function whose gradient would depend on the cut, or that has none."""
        generator = torch.Generator().manual_seed(0)
        drawn = -1 - 9 * torch.rand(4, 3, generator=generator, dtype=torch.float64)
        policy, lengths = drawn[:2].requires_grad_(), torch.tensor([[3.0, 7, 4], [5, 2, 4]])
        columns = [*policy, *lengths.double(), *drawn[2:]]
        sums = dict(zip((*_OF_THE_POLICY, *_OF_THE_REFERENCE), columns, strict=True))
        together = self._call(sums)
        apart = torch.cat([self._call({k: sums[k][at : at + 1] for k in sums}) for at in range(3)])
        if not together.requires_grad:
            raise MaskingError(
                f"the objective {self.name} has no gradient",
                "compute it from chosen and rejected with PyTorch's functions",
            )
        joint, separate = (
            torch.cat([losses[None], *torch.autograd.grad(losses.sum(), policy, retain_graph=True)])
            for losses in (together, apart)
        )
        if not torch.allclose(joint, separate, rtol=1e-4, atol=1e-7, equal_nan=True):
            raise MaskingError(
                f"the objective {self.name} gives a pair another loss beside other pairs, so it "
                "would depend on the microbatch size",
                "use no mean, sum or random number over pairs",
            )
