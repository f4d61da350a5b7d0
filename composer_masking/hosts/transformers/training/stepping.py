"""A config's steps and evaluations on the engine, for `train` and for `check`."""

import itertools
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from composer_masking.batches import Batch
from composer_masking.config import StepOptions
from composer_masking.engine.engine import Engine
from composer_masking.hosts.transformers.switches import own_forwards
from composer_masking.hosts.transformers.training import loading
from composer_masking.loss import CROSS_ENTROPY, TOTAL
from composer_masking.models.driver import HuggingFaceDriver
from composer_masking.models.switches import adapters_are_idle, copy_to_freeze, trains_only_adapters
from composer_masking.models.vocabulary import require_same_kind, shared_vocabulary
from composer_masking.objectives.base import Context, Objective
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import DatasetInfo
from composer_masking.plan.plan import Plan


@dataclass
class Models:
    """A run's models, as they are before any checkpoint is loaded."""

    trained: Any
    #: Without one, an objective's reference is the trained model with its adapters off.
    reference: Any = None
    teacher: Any = None

    @classmethod
    def build(
        cls, config: Mapping[str, Any], options: StepOptions, tokenizer: Any, device: torch.device
    ) -> "Models":
        models = cls(model := loading.build_model(config, tokenizer, device))
        if options.distillation is not None:
            models.teacher = loading.build_frozen(options.distillation.teacher, config, device)
        if (objective := options.objective) is None:
            return models
        objective.start(HuggingFaceDriver(model))
        is_adapters_off = trains_only_adapters(model) and adapters_are_idle(model)
        if options.reference is not None:
            models.reference = loading.build_frozen(options.reference, config, device)
        elif objective.uses_reference and not is_adapters_off:
            models.reference = copy_to_freeze(model).requires_grad_(False).eval()
        return models

    def place_the_frozen(self, device: torch.device, *, shards: bool) -> None:
        for model in filter(None, [self.reference, self.teacher]):
            shard(model) if shards else model.to(device)


def shard(model: Any) -> Any:
    """Put a model under FSDP2, layer by layer."""
    for module in reversed(list(model.modules())):
        if type(module).__name__ in (model._no_split_modules or ()):
            fully_shard(module)
    return fully_shard(model)


class _LoadersEngine(Engine):
    """An engine for batches of our loader, whose other columns are not for the model."""

    #: What bounds a microbatch. With None, ``max_positions`` does.
    budget: Budget | None
    latest_plan: Plan

    @cached_property
    def driver(self) -> Any:
        return HuggingFaceDriver(self.host.module)

    def _budget(self, largest: int) -> Budget:
        return self.budget or super()._budget(largest)

    def _accumulate(self, planner: Any, plan: Plan, *args: Any) -> Any:
        self.latest_plan = plan
        return super()._accumulate(planner, plan, *args)


class Stepper:
    """Runs steps on ``model``, which is the trained one with its wrappers. All ranks must call."""

    def __init__(
        self,
        model: nn.Module,
        models: Models,
        options: StepOptions,
        config: Mapping[str, Any],
        scaler: Any = None,
        optimizer: Any = None,
    ) -> None:
        self._seed, self._dtype = config["seed"], loading.AUTOCAST_TYPES.get(config["precision"])
        self.objective: Objective | None = options.objective
        weighting = asdict(options.weighting)
        shared = asdict(options.skipping) | weighting
        del shared["terms"], shared["target_key"]
        teaching = (
            vars(options.distillation) | {"teacher": models.teacher} if models.teacher else {}
        )
        with own_forwards(model):
            self.engine = _LoadersEngine(
                model, scaler=scaler, optimizer=optimizer, **shared, **teaching
            )
            driver, self._reference = self.engine.driver, None
        if models.reference is not None:
            self._reference = reference = _LoadersEngine(models.reference, **shared)
            require_same_kind(driver, reference.driver, "reference")
            vocabulary = shared_vocabulary(driver, reference.driver, "reference")
            # The same cut gives equal weights equal results.
            reference.host.bound, reference.host.ranks = (
                self.engine.host.bound,
                self.engine.host.ranks,
            )
            self.engine.vocabulary = reference.vocabulary = vocabulary
        self.engine.host.name = "skip_masked_tokens"
        self.engine.host.sampling_option = "sampling_batch_size"
        size, most = config["device_train_microbatch_size"], options.skipping.max_positions
        length = config["train_loader"]["dataset"]["max_seq_len"] * (1 + driver.has_decoder)
        positions = int(length * (1 if size == "auto" else size))
        self.bound_by(None if most else Budget(None, positions))

    def bound_by(self, budget: Budget | None) -> None:
        for engine in filter(None, [self.engine, self._reference]):
            engine.budget = budget

    def running(self) -> AbstractContextManager[Any]:
        """Return the context in which the engine runs the model, in the run's precision."""
        stack, device = ExitStack(), self.engine.host.device
        stack.enter_context(own_forwards(self.engine.model))
        stack.enter_context(torch.autocast(device.type, self._dtype, self._dtype is not None))
        return stack

    def train(self, batch: Batch, dataset_info: DatasetInfo, step: int) -> dict[str, float]:
        """Take the gradient of the step that follows so many others, and return its logs."""
        engine, objective = self.engine, self.objective
        engine._num_steps = step
        engine.model.train()
        with self.running():
            #: What it trains on, which an on-policy objective has sampled.
            self.examples = batch
            if objective is not None:
                self._begin(objective, dataset_info, step)
                self.examples = objective.roll_out(batch)
                batch = objective.annotate(self.examples)
            result = engine.forward_backward(batch, loss=objective)
        if not result.counts["loss_generating"]:
            engine.host.warn_of_no_targets(step + 1)
        parts = {} if [*result.losses] == [CROSS_ENTROPY] else result.losses
        logs = {f"loss/train/{name}": loss for name, loss in {**parts, TOTAL: result.loss}.items()}
        return logs | ({} if objective is None else objective.end_step())

    def evaluate(self, loader: Any, most_batches: int | None) -> dict[str, float]:
        """Return the metrics of an evaluation loader."""
        engine, dataset_info, objective = self.engine, loader.dataset_info, self.objective
        if objective is not None and dataset_info.kinds.keys() <= set(objective.kinds):
            self._begin(objective, dataset_info, None)
        else:
            objective = None
        # For each source, the sum of its targets' losses, and their number.
        sums = torch.zeros(max(len(dataset_info.source_names), 1), 2, dtype=torch.float64)
        with self.running():
            for rows in itertools.islice(loader, most_batches):
                batch = rows if objective is None else objective.evaluate(rows)
                is_target = engine.mask_rule(batch).weights(batch) != 0
                per_row = [-engine.logprobs(batch).double().sum(1), is_target.sum(1).double()]
                sums.index_add_(0, batch["source_id"], torch.stack(per_row, dim=1))
        sums = engine.host.ranks.sum(sums)
        metrics = {} if objective is None else objective.end_evaluation()
        total, count = sums.sum(0).tolist()
        if count:
            metrics["LanguageCrossEntropy"] = total / count
            metrics["LanguagePerplexity"] = math.exp(min(total / count, 700))
        for name, (total, count) in zip(dataset_info.source_names, sums.tolist(), strict=False):
            metrics |= {f"LossPerSource/{name}": total / count} if count else {}
        return metrics

    def _begin(self, objective: Objective, dataset_info: DatasetInfo, step: int | None) -> None:
        objective.begin(
            Context.of(self.engine, self._reference, dataset_info, seed=self._seed, step=step)
        )
