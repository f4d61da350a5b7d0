"""What `skip_masked_tokens` would run, from the plans that a rank would make."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from composer_masking.config import SkipOptions, WeightingOptions
from composer_masking.engine.stages import cheapest_layout
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.layout import Layout, Padded
from composer_masking.plan.plan import make_plan
from composer_masking.plan.trimmed import Trimmed


class Estimate:
    """Adds up the positions that ``skip_masked_tokens`` would run for each batch."""

    def __init__(
        self,
        config: dict[str, Any],
        weighting: WeightingOptions,
        skipping: SkipOptions,
        driver: ModelDriver | None,
        microbatch_size: int,
    ) -> None:
        self.positions = {"body": 0, "head": 0, "stock_head": 0, "shared": 0}
        self.no_grad_positions = 0
        self.notes: list[str] = []
        self._is_off: dict[str, bool] = {}
        self._weighting, self._skipping = weighting, skipping
        self._budget = Budget.of(microbatch_size, skipping.max_positions)
        self._is_sharded = config.get("fsdp_config") is not None
        self._rounding = Rounding(is_coarse=config.get("compile_config") is not None)
        self._driver = driver

    def add(self, source: ExampleBatch, rule: MaskRule, max_seq_len: int) -> None:
        self.positions["stock_head"] += source.weights.numel()
        if self._weighting.isolate_documents:
            source = read_examples(source.batch, rule, WeightingOptions(isolate_documents=True))
        source = replace(source, max_seq_len=max_seq_len)
        driver, budget = self._driver, self._budget
        gathers = self._skipping.sparse_logits and not (
            driver and self._notes_why("sparse_logits", driver.obstacles("sparse_logits"))
        )
        layout = self._layout(source, gathers).or_fallback(source, budget)
        plan_with = partial(make_plan, [source], layout, gather_multiple=1 if gathers else None)
        try:
            plan = plan_with(budget)
        except MaskingError as error:
            if driver is not None:
                self._notes_why("max_positions", [str(error)], "training would stop")
            plan = plan_with(replace(budget, is_strict=False))
        self.no_grad_positions += plan.kept_positions
        self.positions["body"] += plan.body_positions
        self.positions["head"] += plan.head_positions
        self.positions["shared"] += plan.shared_positions

    def _layout(self, source: ExampleBatch, gathers: bool) -> Layout:
        driver = self._driver
        if not self._skipping.trim_padding:
            return Padded()
        if driver is None:
            return Trimmed(trims_left=source.shifts)
        obstacles = driver.obstacles("trim_padding", shifts=source.shifts)
        if self._notes_why("trim_padding", chain(driver.needs_of_stock_microbatches(), obstacles)):
            return Padded()
        return cheapest_layout(
            source,
            [driver],
            self._skipping,
            self._rounding,
            lambda: gathers and not any(driver.obstacles("remove_padding")),
            is_sharded=self._is_sharded,
            is_on_cpu=not torch.cuda.is_available(),
        )

    def _notes_why(self, stage: str, obstacles: Iterable[str], effect: str = "") -> bool:
        # Looking for obstacles walks the model, so it is done once, as in training.
        if stage not in self._is_off:
            reason = next(iter(obstacles), None)
            self._is_off[stage] = reason is not None
            effect = effect or f"{stage} would be off"
            self.notes += [f"{effect}, because {reason}"] if reason else []
        return self._is_off[stage]
