"""Run a trainer's loss on some batches, with stand-ins in place of its models' bodies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from composer_masking.batches import Batch
from composer_masking.engine.slots import SLOT
from composer_masking.hosts.transformers.own_loss.bodies import BodyEngine, States
from composer_masking.hosts.transformers.own_loss.rows import ROW_KEYS, LossBatch, keys_of
from composer_masking.patching import patched
from composer_masking.plan.plan import Plan

# A body is handed these, and its last hidden states do not depend on them.
_UNREAD = {"use_cache", "return_dict", "output_router_logits", "num_items_in_batch", "labels"}
_UNREAD |= {"logits_to_keep", *ROW_KEYS}


class Bundle:
    """Consecutive batches whose rows are planned together. All ranks must build and run it.

    A frozen model runs the trained model's plan. So equal weights give equal results to the last
    bit, as they do without us, and DPO's first rewards are exactly 0.
    """

    def __init__(self, engine: BodyEngine, loss_batches: Sequence[LossBatch]) -> None:
        self._engine, self.loss_batches = engine, loss_batches
        #: For each kind of rows, the plan, and how many states come before each batch's.
        self.plans: list[Plan] = []
        self._offsets: list[list[int]] = []
        for kind in zip(*(loss_batch.rows for loss_batch in loss_batches), strict=True):
            offsets = [0, *accumulate(int(rows.mapping[SLOT].max()) for rows in kind)]
            pairs = zip((rows.mapping for rows in kind), offsets, strict=False)
            mappings = [{**mapping, SLOT: mapping[SLOT] + offset} for mapping, offset in pairs]
            self.plans.append(engine.plan_rows(mappings))
            self._offsets.append(offsets)
        self.ruled_out = engine.ruled_out
        self._trained: States | None = None
        self._untrained: dict[Any, States] = {}
        self.passes_without_gradients = 0
        #: Why the loss has not had what it reads, if it has not. Its results are then void.
        self.fault: str | None = None

    @property
    def is_one_pass(self) -> bool:
        return self.plans[0].num_microbatches == 1

    def score(self, loss: Callable[[Batch], Any]) -> list[Any]:
        """Return the loss of each batch. A body runs all batches' rows when it is first called."""
        results = [self._run(loss, at) for at in range(len(self.loss_batches))]
        self.passes_without_gradients = len(self._untrained)
        self._untrained.clear()
        return results

    def train(self, loss: Callable[[Batch], Any], seed: int, *, has_routers: bool) -> list[Any]:
        """Call a loss that runs backward on each batch, and pass its gradient through the body."""
        states = States(self._offsets[0][-1], has_routers=has_routers, is_trained=True)
        self._trained, self._mode, results = states, _mode_of(self._engine.bodies[0]), list[Any]()
        self._engine.train(states, self.plans[0], lambda: results.extend(self.score(loss)), seed)
        if states.trains_on_padding:
            self.fault = "its loss reads positions that are padding"
        self._trained = None
        return results

    def _run(self, loss: Callable[[Batch], Any], at: int) -> Any:
        self._calls, self._has_lent = Counter[Any](), False
        with ExitStack() as stack:
            for number, body in enumerate(self._engine.bodies):
                stand_in = partial(self._stand_in, at, number, body.forward)
                stack.enter_context(patched(body, forward=stand_in))
            result = loss({**self.loss_batches[at].batch})
        if not self._has_lent:
            self.fault = "its loss needs more of the model than the last hidden states of its rows"
        if self._trained is not None:
            self._trained.collect()
        return result

    def _stand_in(self, at: int, number: int, own: Any, *args: Any, **options: Any) -> Any:
        """Answer a call of a body with states from a table, if that has what the call asks for."""
        engine, body = self._engine, self._engine.bodies[number]
        inputs = dict(zip(["input_ids"], args, strict=False)) | options
        match = self._find(at, inputs) if len(args) < 2 else None
        wants_routers, states = bool(options.get("output_router_logits")), None
        if match and not torch.is_grad_enabled():
            # The same call comes for each batch, such as the reference's after the policy's.
            # A loss may also go through one batch a few rows at a time.
            self._calls[call := (number, match[0], match[1].numpy().tobytes())] += 1
            key = (number, self._calls[call], match[0], wants_routers, _mode_of(body))
            if (states := self._untrained.get(key)) is None:
                count = self._offsets[match[0]][-1]
                states = self._untrained[key] = States(count, has_routers=wants_routers)
                with patched(body, forward=own):
                    engine.fill(states, self.plans[match[0]], number)
            self._has_lent |= self._trained is None
        elif match and (number, match[0]) == (0, 0) and self._has_trained_states(wants_routers):
            states, self._has_lent = self._trained, True
            engine.gather_the_head()
            engine.autocasts = torch.is_autocast_enabled(engine.host.device.type)
        if match and states:
            return states.lend(match[1])
        if self.loss_batches[at].is_short:
            self.fault = "its loss calls a model in a way that attach does not know"
        return own(*args, **options)

    def _has_trained_states(self, wants_routers: bool) -> bool:
        """Return whether this call is the one that the pass with gradients has stood for."""
        if self._trained is None or self._has_lent or wants_routers > self._trained.has_routers:
            return False
        return _mode_of(self._engine.bodies[0]) == self._mode

    def _find(self, at: int, inputs: Batch) -> tuple[int, torch.Tensor] | None:
        """Return the kind of these rows, and the number of each column's state."""
        loss_batch = self.loss_batches[at]
        passed = {key for key, value in inputs.items() if value is not None and value is not False}
        tensors = [inputs[key] for key in ROW_KEYS if key in passed]
        is_plain = "input_ids" in passed and not passed - _UNREAD - loss_batch.batch.keys()
        if not (is_plain and all(getattr(each, "ndim", None) == 2 for each in tensors)):
            return None
        keys = keys_of(inputs)
        for kind, rows in enumerate(loss_batch.rows):
            if all(key in rows.places for key in keys):
                places = torch.stack([rows.places[key] for key in keys])
                return kind, places + self._offsets[kind][at] * (places != 0)
        return None


def cheapest_bundles(
    engine: BodyEngine, loss_batches: Sequence[LossBatch], frozen_passes: int
) -> list[Bundle]:
    """Return the whole step as one bundle, or shorter bundles that each need only one pass."""
    whole, size = Bundle(engine, loss_batches), len(loss_batches)
    while size > 1 and not whole.is_one_pass:
        size, bundles = math.ceil(size / 2), list[Bundle]()
        for start in range(0, len(loss_batches), size):
            bundles.append(Bundle(engine, loss_batches[start : start + size]))
            if not bundles[-1].is_one_pass:
                break
        else:
            return min(bundles, [whole], key=partial(cost_of, engine, frozen_passes))
    return [whole]


def cost_of(engine: BodyEngine, frozen_passes: int, bundles: Sequence[Bundle]) -> float:
    """Return the work of all ranks, in positions of a forward pass."""
    return sum(
        work_of(engine, plan.body_positions, plan.num_microbatches, frozen_passes + runs_twice)
        + plan.kept_positions
        for plan, runs_twice in ((bundle.plans[0], not bundle.is_one_pass) for bundle in bundles)
    )


def work_of(engine: BodyEngine, positions: int, microbatches: int, other_passes: int) -> float:
    """Return the work of training on microbatches that also run so many times without gradients."""
    price = engine.costs.microbatch * engine.host.ranks.size
    return (positions + price * microbatches) * (3 + other_passes)


def _mode_of(body: nn.Module) -> str:
    """Return what a loss switches between its calls of one model: adapters, and training mode."""
    names = ("training", "_active_adapter", "_disable_adapters")
    return repr([[vars(module).get(name) for name in names] for module in body.modules()])
