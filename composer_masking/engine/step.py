"""The engine's one loop over microbatches. Training, scoring and the start-up check all run it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.attention.cache import KeyCache
from composer_masking.distributed import local_part
from composer_masking.engine.distillation import Distiller
from composer_masking.engine.host import Host, Result
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.router import RouterLoss
from composer_masking.heads.base import LossSpec, ScoredLogits
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan

#: Makes one model's pass over a microbatch, given the keys that this model keeps.
PassMaker = Callable[[Microbatch, KeyCache], ModelPass]
# The sum of so few is about as close as one rounding leaves it.
_FEW = 8
_FOLD_EVERY = 4


class Step:
    """One run through a plan, and all that outlives a microbatch: kept keys and gradients.

    Args:
        models: The pass of the model, and with a ``distiller`` that of its teacher too.
        stock_microbatches: How many microbatches the trainer alone would have added up.
    """

    def __init__(
        self,
        host: Host,
        plan: Plan,
        models: Sequence[PassMaker],
        distiller: Distiller | None = None,
        stock_microbatches: int = 1,
    ) -> None:
        self.plan, self._host, self._models, self._distiller = plan, host, models, distiller
        self._caches = [KeyCache(plan.outlines, host.device) for _ in models]
        self._sum = GradientSum(host.model, plan.num_microbatches, stock_microbatches)
        self.router = RouterLoss(host, plan) if plan.router_groups else None
        #: The teacher's logits for each kept microbatch, by its depth, until that is trained on.
        self._teacher_logits: dict[int, ScoredLogits] = {}
        self._seeds: dict[Any, int] = {}

    def run(
        self, forward: Callable[[ModelPass, Any], Result], *, takes_gradients: bool
    ) -> list[Result]:
        """Call ``forward(model_pass, batch)`` for each microbatch, and return the results.

        With ``takes_gradients`` each result is a loss, which runs backward and is then detached.
        Without, a kept microbatch runs only once, before those that attend to it.
        """
        host, plan, results = self._host, self.plan, list[Any]()
        microbatches: Iterable[Microbatch] = plan.microbatches
        if not takes_gradients:
            # Fillers are needed only where a forward pass is a collective.
            fillers = plan.microbatches[len(plan.cut) :] if host.is_sharded else ()
            microbatches = chain(plan.in_forward_order, fillers)
        for index, microbatch in enumerate(microbatches):
            if takes_gradients and index == plan.num_microbatches - 1:
                host.bound.meet(is_last=True)
            model_pass = (
                self.start(index, microbatch) if takes_gradients else self._pass(microbatch)
            )
            with host.gradient_sync(is_last=index == plan.num_microbatches - 1):
                result: Any = forward(model_pass, host.to_device(microbatch.batch))
                if takes_gradients:
                    with model_pass.backward():
                        host.backward(result)
                    result = result.detach()
            results.append(result)
        return results

    def fix_draws(self, seed: int) -> None:
        """Give each microbatch the same dropout in every run of the plan with this seed."""
        self._seeds = {each.lay_out: hash((seed, at)) for at, each in enumerate(self.plan.outlines)}

    def start(self, index: int, microbatch: Microbatch) -> ModelPass:
        """Return a microbatch's training pass, after computing the kept keys that it reads."""
        self._sum.before_microbatch(index)
        if index == 0 and self.router is not None and self.plan.counts_experts_first:
            self._count_experts(self.router)
        for kept in self.plan.key_passes[index]:
            batch = self._host.to_device(kept.batch)
            model_pass = self._pass(kept.without_targets())
            with self._host.autocast(), self._caches[0].recording(kept):
                model_pass.rehearse(batch)
            if self._distiller is not None:
                logits = self._run_teacher(batch, kept)
                if kept.tree is not None and kept.is_kept:
                    self._teacher_logits[kept.tree.past] = logits
        model_pass = self._pass(microbatch)
        if self.router is not None:
            model_pass.balance = partial(self.router.mean, microbatch)
        return model_pass

    def loss_spec(self, batch: Any, microbatch: Microbatch) -> LossSpec:
        """Run any teacher on a microbatch, and return what the model's logits will train on."""
        host, plan, distiller = self._host, self.plan, self._distiller
        scale: Tensor | float = 1.0
        if host.scaler is not None:
            scale = host.scaler.scale(torch.full((), 1 / plan.num_microbatches, device=host.device))
        if distiller is None:
            return LossSpec(gradient_scale=scale)
        logits = None
        if microbatch.tree is not None and microbatch.is_kept:
            logits = self._teacher_logits.pop(microbatch.tree.past)
            if distiller.is_sharded and plan.filler is not None:  # Other ranks run theirs now.
                filler = plan.filler.build()
                self._run_teacher(host.to_device(filler.batch), filler)
        elif microbatch.targets or distiller.is_sharded:
            logits = self._run_teacher(batch, microbatch)
        return distiller.loss_spec(logits, scale)

    def kept_keys_failure(self) -> str | None:
        """Return why the gradient that went through the kept keys is wrong, if it is."""
        return self._caches[0].failure()

    def close(self) -> None:
        """Leave the whole gradient in ``.grad``, and free the kept keys."""
        self._sum.close()
        self._caches, self._teacher_logits = [], {}

    def _count_experts(self, router: RouterLoss) -> None:
        host, plan = self._host, self.plan
        # A rank without rows runs a filler, as does each under FSDP until the others are done.
        fillers = plan.microbatches[len(plan.cut) :]
        fillers = fillers if host.is_sharded else fillers[: not plan.outlines]
        for microbatch in chain(plan.in_forward_order, fillers):
            model_pass = self._pass(microbatch.without_targets())
            model_pass.balance = partial(router.count, microbatch)
            with host.autocast():
                model_pass.rehearse(host.transform(host.to_device(microbatch.batch)))
        router.finish_counting()

    def _pass(self, microbatch: Microbatch) -> ModelPass:
        model_pass = self._models[0](microbatch, self._caches[0])
        model_pass.seed = self._seeds.get(microbatch.lay_out)
        return model_pass

    def _run_teacher(self, batch: Any, microbatch: Microbatch) -> ScoredLogits:
        with torch.no_grad(), self._host.autocast():
            return self._models[1](microbatch, self._caches[1]).scored_logits(batch)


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
