"""What `skip_masked_tokens` would run, from the plans that a rank would make."""

from dataclasses import replace
from typing import Any

import torch

from composer_masking.config import SkipOptions, StepOptions, WeightingOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.host import Host, StartUpResults
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.stages import Choice, Stages
from composer_masking.errors import MaskingError, WarnOnce
from composer_masking.masks import MaskRule
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.layout import Padded
from composer_masking.plan.plan import make_plan
from composer_masking.plan.trimmed import Trimmed


class Estimate:
    """Adds up the positions that each batch would run, if the start-up check passes every stage."""

    def __init__(
        self, config: dict[str, Any], options: StepOptions, driver: ModelDriver | None, size: int
    ) -> None:
        self.positions = {"body": 0, "head": 0, "stock_head": 0, "shared": 0}
        self.no_grad_positions, self._options = 0, options
        self._budget = Budget.of(size, options.skipping.max_positions)
        self._stages: Stages | None = None
        self._refusals: list[str] = []
        self._has_a_router_loss = driver is not None and driver.has_an_exact_router_loss
        if driver is not None:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            host = Host(driver.model, Ranks(device))
            host.is_sharded = config.get("fsdp_config") is not None
            host.warn = WarnOnce(is_quiet=True)
            all_passed: dict[str, str | None] = dict.fromkeys(SkipOptions.names())
            host.start_up_results[driver.model] = StartUpResults({False: all_passed})
            runner = ModelRunner(host, driver, options.skipping)
            runner.is_compiled = config.get("compile_config") is not None
            self._stages = Stages(host, driver, options.weighting, options.skipping, [runner])

    @property
    def notes(self) -> list[str]:
        reasons = self._stages.reasons if self._stages else {}
        stages = (stage for stage in ("sparse_logits", "trim_padding") if stage in reasons)
        return [f"{each} would be off, because {reasons[each]}" for each in stages] + self._refusals

    def add(self, source: ExampleBatch, rule: MaskRule, max_seq_len: int) -> None:
        self.positions["stock_head"] += source.weights.numel()
        isolates = self._options.weighting.isolate_documents
        is_routed = self._has_a_router_loss and source.shifts
        if isolates or is_routed:
            weighting = WeightingOptions(isolate_documents=isolates)
            source = read_examples(source.batch, rule, weighting, needs_every_token=is_routed)
        source = replace(source, max_seq_len=max_seq_len)
        budget, wanted = self._budget, self._options.skipping
        trimmed = Trimmed(trims_left=source.shifts) if wanted.trim_padding else Padded()
        choice = Choice(trimmed, 1 if wanted.sparse_logits else None, may_chunk=False)
        if self._stages is not None:
            choice = self._stages.choose([source], budget, may_skip=True)
        choice = replace(choice, layout=choice.layout.or_fallback(source, budget))
        try:
            plan = make_plan([source], budget=budget, **vars(choice))
        except MaskingError as error:
            if self._stages is not None and not self._refusals:
                self._refusals.append(f"training would stop, because {error}")
            plan = make_plan([source], budget=replace(budget, is_strict=False), **vars(choice))
        self.no_grad_positions += plan.no_grad_positions
        self.positions["body"] += plan.body_positions
        self.positions["head"] += plan.head_positions
        self.positions["shared"] += plan.shared_positions
