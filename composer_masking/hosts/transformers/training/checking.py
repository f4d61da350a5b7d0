"""`check` without llm-foundry. The engine replays the steps, as `train` runs them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from composer_masking.audit.check import adapting, checker, shrinking
from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.gradient import Measurement, take_gradient
from composer_masking.audit.check.reference.model import Declared, silence_router_loss
from composer_masking.audit.check.reference.tuning import Tuning
from composer_masking.audit.check.tolerance import compare
from composer_masking.audit.report import Cause, CheckReport, CheckRequest
from composer_masking.audit.yamls.reading import TRAIN_LOADER, require_local
from composer_masking.config import NO_SKIPPING, StepOptions
from composer_masking.data.usage import require_usable
from composer_masking.distributed import Ranks
from composer_masking.engine.host import Host
from composer_masking.hosts.transformers.training import loading
from composer_masking.hosts.transformers.training.arguments import build_optimizer
from composer_masking.hosts.transformers.training.fitting import build_loaders
from composer_masking.hosts.transformers.training.stepping import Models, Stepper, shard
from composer_masking.launch import meet_the_other_ranks
from composer_masking.models.driver import HuggingFaceDriver
from composer_masking.models.switches import disable_dropout
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import DatasetInfo
from composer_masking.precision import without_tf32

_A_STAGE = Cause(
    "skipping",
    "Skipping: the step is right once skip_masked_tokens is left out.",
    "Leave it out, or turn its stages off one by one, and report this fault.",
)
_UNKNOWN = Cause("unknown", "No known cause fits.", "Check again without each algorithm.")


def build_and_check(request: CheckRequest, config: dict[str, Any]) -> CheckReport:
    on_gpu = not request.shrink and torch.cuda.device_count() >= request.world_size
    ranks = Ranks.world(meet_the_other_ranks(config.get("dist_timeout") or 600, on_gpu=on_gpu))
    config = loading.with_defaults(config)
    if not request.read_remote:
        require_local(config[TRAIN_LOADER])
    tokenizer = loading.build_tokenizer(config)
    changes = adapting.adapt(config, tokenizer, request, on_gpu=on_gpu)
    options = loading.read_options(config)
    loaders = build_loaders(config, tokenizer, changes.rows, ranks)
    loader, is_seq2seq = loaders[TRAIN_LOADER], config["model"]["name"] == "hf_t5"
    for each in loaders.values():
        require_usable(each.dataset_info, options, is_seq2seq, loader.dataset_info, each is loader)
    batches = map(shrinking.fold_tokens, loader) if request.shrink else iter(loader)
    first = checker.first_batches(batches, loader.dataset_info, request)
    assert first.dataset_info is not None
    dtype = loading.AUTOCAST_TYPES.get(config["precision"])
    with (
        changes.blaming_the_shrinking(),
        without_tf32(),
        torch.autocast(ranks.device.type, dtype, cache_enabled=False) if dtype else nullcontext(),
    ):
        models = Models.build(config, options, None if request.shrink else tokenizer, ranks.device)
        for model in filter(None, vars(models).values()) if request.shrink else ():
            model.tokenizer = None
            shrinking.prepare(model, HuggingFaceDriver(model).forward)
        build_optimizer(models.trained, config["optimizer"])
        replays = EngineChecker(config, options, models, first.dataset_info, ranks)
        sizes = changes.microbatch_sizes(request, config)
        report = replays.check(
            first, sizes, with_weights=request.with_weights, further_batches=batches
        )
    changes.add_to(report)
    return report


class EngineChecker(checker.Checker):
    """Replays batches on the engine, under DDP or FSDP2. It turns the model's dropout off."""

    def __init__(
        self,
        config: Mapping[str, Any],
        options: StepOptions,
        models: Models,
        dataset_info: DatasetInfo,
        ranks: Ranks,
    ) -> None:
        self._options, self._models, self._dataset_info = options, models, dataset_info
        model, objective, distillation = models.trained, options.objective, options.distillation
        teaching = {} if distillation is None else vars(distillation)
        teaching = {key: value for key, value in teaching.items() if key != "teacher"}
        self.declared = Declared(**vars(options.weighting), **teaching)
        self.precision, self.tunes, self.savings = config["precision"], bool(objective), set()
        self.keeps_keys = options.skipping.skips and options.skipping.keep_keys
        self.not_covered = ["dropout", *[checker.SAMPLING] * isinstance(objective, OnPolicy)]
        self.not_covered += ["gradient_clipping"] * ("gradient_clipping" in config["algorithms"])
        disable_dropout(model.to(ranks.device))
        models.place_the_frozen(ranks.device, shards=False)
        is_exact = HuggingFaceDriver(model).has_an_exact_router_loss and not objective
        self.cut_dependent = [checker.ROUTER_LOSS] * (not is_exact and silence_router_loss(model))

        is_sharded = config.get("fsdp_config") is not None
        self.model = copy.deepcopy(model) if is_sharded else model
        self.driver, self.host = HuggingFaceDriver(self.model), Host(self.model, ranks)
        self._start = list(self._move_the_policy()) if objective else []
        self._first_state = objective and copy.deepcopy(objective.state_dict())
        if is_sharded:
            model, self.savings = shard(model), {"FSDP"}
        elif ranks.size > 1:
            model = DistributedDataParallel(model, find_unused_parameters=True)
        self._steppers = {
            skips: Stepper(model, models, replace(options, skipping=skipping), config)
            for skips, skipping in [(True, options.skipping), (False, NO_SKIPPING)]
        }

    def replay(
        self, batch: Any, size: int, *, skips: bool = True, max_positions: int | None = None
    ) -> checker.Replay:
        stepper, most = self._steppers[skips], self._options.skipping.max_positions
        budget = Budget.of(size, most if skips else None)
        stepper.bound_by(Budget(positions=max_positions) if max_positions else budget)
        logs = stepper.train(copy.deepcopy(batch), self._dataset_info, 0)
        if self._options.objective is not None:
            self._options.objective.load_state_dict(copy.deepcopy(self._first_state))
        losses = {key.removeprefix("loss/train/"): value for key, value in logs.items()}
        plan = stepper.engine.latest_plan
        self.savings |= checker.savings_in(plan)
        return checker.Replay(
            Measurement(take_gradient(self._models.trained), losses),
            stepper.examples,
            cut=tuple(world.gather(tuple(sorted(len(each.rows) for each in plan.cut)))),
            longest_path=max(world.gather(checker.longest_path_in(plan))),
        )

    def tuning(self) -> Tuning | None:
        if (objective := self._options.objective) is None:
            return None
        is_given = self._options.reference is not None
        frozen, start = (self._models.reference, []) if is_given else (None, self._start)
        return checker.tuning_of(objective, frozen, start, self._dataset_info.max_seq_len)

    def teacher(self) -> nn.Module | None:
        return self._models.teacher

    def causes(self, failure: checker.Failure, report: CheckReport) -> list[Cause]:
        if failure.comparison.max_positions:
            return [checker.KEPT_KEYS]
        plain = self.replay(failure.batch, 1, skips=False).measurement
        is_right = compare(0, 1, plain, failure.expected, report.tolerance).passed
        return [_A_STAGE if is_right else _UNKNOWN]

    @torch.no_grad()
    def _move_the_policy(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each of the reference's parameters that trains, with the value that it had."""
        generator = torch.Generator().manual_seed(0)
        for twin, own in zip(
            self.model.parameters(), self._models.trained.parameters(), strict=True
        ):
            if twin.requires_grad:
                yield twin, twin.detach().clone()
                checker.move_a_little(twin, generator)
                own.copy_(twin)
        if (values := self._options.objective.spec.value_head) is not None:
            checker.move_a_little(values.parameter, generator)
