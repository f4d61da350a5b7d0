"""The engine for a model's body alone: from rows to last hidden states, and from their gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.engine import Engine
from composer_masking.engine.inputs import LoopDriver, as_the_engine_runs_it
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner
from composer_masking.engine.slots import slots_of
from composer_masking.errors import MaskingWarning
from composer_masking.hosts.transformers.own_loss.rows import ROW_KEYS, LossBatch, labelled
from composer_masking.hosts.transformers.switches import frozen_models, own_forwards
from composer_masking.patching import patched
from composer_masking.plan.columns import width_of
from composer_masking.plan.costs import Budget, Costs
from composer_masking.plan.plan import Plan


class States:
    """A table of last hidden states, then one of each router's logits. Row 0 is for padding."""

    def __init__(self, count: int, *, has_routers: bool, is_trained: bool = False) -> None:
        self._count, self.has_routers, self._is_trained = count, has_routers, is_trained
        self._tables: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self._lent: list[tuple[Tensor, list[Tensor]]] = []

    def put(self, numbers: Tensor, parts: Sequence[Tensor], output_type: type) -> None:
        if not self._tables:
            self._output_type = output_type
            self._tables = [part.new_zeros(self._count + 1, part.shape[1]) for part in parts]
            self.gradients = list(map(torch.zeros_like, self._tables if self._is_trained else ()))
        for table, part in zip(self._tables, parts, strict=True):
            table[numbers] = part.detach()

    def lend(self, places: Tensor) -> Any:
        """Return a body's outputs, with the state of this number in each row and column."""
        numbers = places.flatten().to(self._tables[0].device, non_blocking=True)
        hidden, *routers = leaves = [
            table[numbers].requires_grad_(self._is_trained) for table in self._tables
        ]
        self._lent += [(numbers, leaves)] * self._is_trained
        more = {"router_logits": tuple(routers)} if self.has_routers else {}
        return self._output_type(last_hidden_state=hidden.unflatten(0, places.shape), **more)

    def collect(self) -> None:
        """Add up the gradient that a backward pass has left on what was lent."""
        while self._lent:
            numbers, leaves = self._lent.pop()
            for gradient, leaf in zip(self.gradients, leaves, strict=True):
                if leaf.grad is not None:
                    gradient.index_add_(0, numbers, leaf.grad)

    @property
    def trains_on_padding(self) -> bool:
        return any(gradient[0].nan_to_num(0, 0, 0).any() for gradient in self.gradients)


class BodyEngine(Engine):
    """Runs the bodies of a trainer's model, which is number 0, and of its frozen models."""

    _planner: Planner

    def __init__(self, trainer: Any, model: nn.Module, options: SkipOptions) -> None:
        self._trainer, self.frozen = trainer, frozen_models(trainer)
        #: Whether the trainer's loss calls the trained body under autocast. Some leave that out.
        self.autocasts = True
        # Before training the model has no wrapper yet, and evaluation needs none.
        with (
            self._own_forwards(model),
            warnings.catch_warnings(action="ignore", category=MaskingWarning),
        ):
            super().__init__(model, optimizer=trainer.optimizer, **asdict(options))
            self._drivers = [self.driver, *map(LoopDriver, self.frozen)]
        self.host.name, self.host.ranks = "attach", Ranks.world(trainer.args.device)
        self.bodies: list[nn.Module] = [each.facts.module.base_model for each in self._drivers]

    @contextmanager
    def in_use(self, *, is_trained: bool) -> Iterator[Planner]:
        """Hold this around the methods below. All ranks must call."""
        with ExitStack() as stack:
            with self._bare_models():
                self._planner = stack.enter_context(self._planner_in_use(is_trained=is_trained))
            yield self._planner

    def why_not(self, batch: Batch) -> str | None:
        """Return why the bodies cannot run apart from the trainer's own call on this batch."""
        stages, runners = self._planner.stages, self._planner.runners
        with self._bare_models():
            for runner, body in zip(runners, self.bodies, strict=True):
                driver = runner.driver
                assert driver.facts is not None
                if driver.has_decoder or driver.loss_shift == 0 or body is driver.facts.module:
                    return f"{driver.name} is no causal decoder with a body of its own"
                if runner.is_compiled:
                    return f"{driver.name} is compiled"
                if reason := next(runner.hooks.hooks_on_the_logits(), None):
                    return reason
            batch = {key: value for key, value in batch.items() if value is not None}
            batch = as_the_engine_runs_it(batch, self.driver)
            unknown = self.driver.reaching_the_model(batch) - {*ROW_KEYS, "labels"}
            if keys := unknown | batch.keys() & {"shift_labels"}:
                return f"the model is passed {min(keys)!r}"
            if not stages.may_trim(shifts=True):
                return stages.reasons.get("trim_padding", "trim_padding is switched off")
        return None

    @property
    def costs(self) -> Costs:
        return self._planner.stages.costs

    @property
    def ruled_out(self) -> Any:
        return self._planner.stages.ruled_out

    @property
    def has_a_plain_loss(self) -> bool:
        with self._bare_models():
            return self.driver.is_cross_entropy

    def bound_by(self, loss_batches: Sequence[LossBatch], largest: int) -> bool:
        """Set the bound, which by default is ``largest``. Return whether the user's is lower."""
        self._positions = self.max_positions or largest
        if self._auto is not None:
            mappings = [rows.mapping for loss_batch in loss_batches for rows in loss_batch.rows]
            tokens = sum(mapping["labels"].numel() for mapping in mappings)
            logit_rows = max(labelled(each.batch)[0]["input_ids"].numel() for each in loss_batches)
            sizes = self.host.ranks.gather([max(map(width_of, mappings)), tokens, logit_rows])
            width, tokens, logit_rows = (int(max(each)) for each in zip(*sizes, strict=True))
            with self._bare_models():
                self._planner.measure(lambda: mappings[0])
                self._auto.choose(self._planner.stages, width, tokens, logit_rows)
                shortest = 0 if self._planner.stages.cuts_rows() else width
            self._positions = max(self._auto.positions, shortest)
        return self._positions < largest

    def plan_rows(self, mappings: Sequence[Batch]) -> Plan:
        """Plan as few microbatches as fit the bound."""
        with self._bare_models():
            return self._plan(self._planner, mappings, may_move=False, reads_logprobs=True)

    def fill(self, states: States, plan: Plan, number: int) -> None:
        """Run a body without gradients, from inside the trainer's own call of it."""
        with self._planner.running(plan, number) as step:
            step.run(partial(self._put, states, self.bodies[number].forward), takes_gradients=False)

    def gather_the_head(self) -> None:
        """Do as a body's last norm does under FSDP2, for a loss that reads the head's weight."""
        if isinstance(head := self.driver.output_embedding, FSDPModule):
            head.unshard()

    def train(self, states: States, plan: Plan, run_loss: Callable[[], None], seed: int) -> None:
        """Fill ``states``, call ``run_loss``, and train the body on the gradient that it collects.

        A plan of one microbatch holds its graph meanwhile. Any other runs twice.
        """
        host, facts, is_one_pass = self.host, self.driver.facts, plan.num_microbatches == 1
        # The trainer's backward passes have reached the head, but DDP waits for it in the last one.
        heads = [part for part in facts.module.children() if part is not self.bodies[0]]

        def forward(**keywords: Any) -> Any:
            with host.gradient_sync(is_last=False), self._autocast():
                return host.call_inside_wrappers(self.bodies[0], **keywords)

        def loss_of(model_pass: ModelPass, rows: Any) -> Tensor:
            numbers, parts = self._put(states, forward, model_pass, rows)
            if is_one_pass:
                with host.gradient_sync(is_last=False):
                    run_loss()
            pairs = zip(parts, states.gradients, strict=True)
            total = torch.stack(
                [(part * gradient[numbers]).sum() for part, gradient in pairs]
            ).sum()
            return host.ready_to_sync(reach(total))

        if not is_one_pass:
            with torch.no_grad(), warnings.catch_warnings(), self._planner.running(plan) as step:
                warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
                step.fix_draws(seed)
                step.run(partial(self._put, states, forward), takes_gradients=False)
            host.after_inference()
            with host.gradient_sync(is_last=False):
                run_loss()
        with (
            nullcontext() if is_one_pass else self._bare_models(),
            host.reaching(facts.towers, heads) as reach,
            self._planner.running(plan) as step,
        ):
            step.fix_draws(seed)
            step.run(loss_of, takes_gradients=True)

    def _put(
        self, states: States, body: Callable[..., Any], model_pass: ModelPass, rows: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """Run a microbatch, and note its targets' states. Return their numbers, and them."""
        microbatch = model_pass.microbatch
        more = {"output_router_logits": True} if states.has_routers else {}
        with self.host.autocast(), model_pass.forward():
            outputs = body(**model_pass.keywords(rows), **more)
        numbers, positions = self.host.to_device(
            [slots_of(microbatch), microbatch.targets.positions]
        )
        hidden = outputs.last_hidden_state.flatten(0, 1)
        parts = [hidden.index_select(0, positions)]
        for logits in (outputs.router_logits or ()) if states.has_routers else ():
            logits, index = logits.flatten(0, -2), positions
            if microbatch.copies is not None and len(logits) != len(hidden):
                index = self.host.to_device(microbatch.copies.places).flatten()[positions]
            parts.append(logits.index_select(0, index))
        states.put(numbers, parts, type(outputs))
        return numbers, parts

    def _new_planner(self, is_trained: bool) -> Planner:
        frozen = list(zip(self._drivers[1:], self.frozen.values(), strict=True))
        options = self._weighting, self._skipping, frozen
        return Planner.checked(self.host, self.driver, *options, trains=is_trained)

    def _choose_the_bound(self, planner: Planner, width: int, tokens: int) -> None:
        """Do nothing, as :meth:`bound_by` has chosen one bound for the whole step."""

    def _budget(self, largest: int) -> Budget:
        return Budget(None, self._positions, is_strict=True)

    def _autocast(self) -> AbstractContextManager[Any]:
        return self._trainer.accelerator.autocast() if self.autocasts else nullcontext()

    @contextmanager
    def _own_forwards(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for each in (model, *self.frozen):
                stack.enter_context(own_forwards(each))
            yield

    @contextmanager
    def _bare_models(self) -> Iterator[None]:
        """Show the engine the models as Transformers made them, without a router loss."""
        with self._own_forwards(self.model), self._autocast(), ExitStack() as stack:
            for config in (driver.facts.config for driver in self._drivers):
                if getattr(config, "output_router_logits", False):
                    stack.enter_context(patched(config, output_router_logits=False))
            yield
