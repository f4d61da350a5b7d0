"""What `skip_masked_tokens` would run, from the plans that a rank would make."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from llmfoundry.utils.builders import build_composer_model

from composer_masking.audit.foundry.devices import replace_gpu_settings
from composer_masking.config import WeightingOptions
from composer_masking.engine.stages import cheapest_layout
from composer_masking.errors import MaskingError, describe_error
from composer_masking.families.adapter import Adapter
from composer_masking.hosts.composer.adapters import adapter_for
from composer_masking.hosts.composer.fit import StepOptions
from composer_masking.masks import MaskRule
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.layout import Layout, Padded
from composer_masking.plan.plan import make_plan
from composer_masking.plan.trimmed import Trimmed

# llm-foundry builds these without reading or making any weights.
_BUILT_ON_META = ("hf_causal_lm", "hf_t5", "mpt_causal_lm")


class Estimate:
    """Adds up the positions that ``skip_masked_tokens`` would run for each batch."""

    def __init__(
        self,
        config: dict[str, Any],
        options: StepOptions,
        adapter: Adapter | None,
        microbatch_size: int,
    ) -> None:
        self.positions = {"body": 0, "head": 0, "stock_head": 0, "shared": 0}
        self.no_grad_positions = 0
        self.notes: list[str] = []
        self._is_off: dict[str, bool] = {}
        self._options = options
        self._budget = Budget.of(microbatch_size, options.skipping.max_positions)
        self._is_sharded = config.get("fsdp_config") is not None
        self._rounding = Rounding(is_coarse=config.get("compile_config") is not None)
        self._adapter = adapter

    def add(self, source: ExampleBatch, rule: MaskRule, max_seq_len: int) -> None:
        self.positions["stock_head"] += source.weights.numel()
        if self._options.weighting.isolate_documents:
            source = read_examples(source.batch, rule, WeightingOptions(isolate_documents=True))
        source = replace(source, max_seq_len=max_seq_len)
        adapter, budget = self._adapter, self._budget
        gathers = self._options.skipping.sparse_logits and not (
            adapter and self._notes_why("sparse_logits", adapter.why_not_gather())
        )
        layout = self._layout(source, gathers).or_fallback(source, budget)
        plan_with = partial(make_plan, [source], layout, gather_multiple=1 if gathers else None)
        try:
            plan = plan_with(budget)
        except MaskingError as error:
            if adapter is not None:
                self._notes_why("max_positions", [str(error)], "training would stop")
            plan = plan_with(replace(budget, is_strict=False))
        self.no_grad_positions += plan.kept_positions
        self.positions["body"] += plan.body_positions
        self.positions["head"] += plan.head_positions
        self.positions["shared"] += plan.shared_positions

    def _layout(self, source: ExampleBatch, gathers: bool) -> Layout:
        adapter = self._adapter
        if not self._options.skipping.trim_padding:
            return Padded()
        if adapter is None:
            return Trimmed(trims_left=source.shifts)
        unsupported_reasons = adapter.why_not_trim(shifts=source.shifts)
        if self._notes_why("trim_padding", chain(adapter.why_not_regroup(), unsupported_reasons)):
            return Padded()
        return cheapest_layout(
            source,
            [adapter],
            self._options.skipping,
            self._rounding,
            lambda: gathers and not any(adapter.why_not_remove_padding()),
            is_sharded=self._is_sharded,
            is_on_cpu=not torch.cuda.is_available(),
        )

    def _notes_why(self, stage: str, unsupported_reasons: Iterable[str], effect: str = "") -> bool:
        # Looking for obstacles walks the model, so it is done once, as in training.
        if stage not in self._is_off:
            reason = next(iter(unsupported_reasons), None)
            self._is_off[stage] = reason is not None
            effect = effect or f"{stage} would be off"
            self.notes += [f"{effect}, because {reason}"] if reason else []
        return self._is_off[stage]


def build_without_weights(model: dict[str, Any], tokenizer: Any) -> tuple[Adapter | None, str]:
    """Return the Adapter of the config's model, or None and the reason why it cannot be built."""
    model, name = copy.deepcopy(model), model["name"]
    if name not in _BUILT_ON_META:
        return None, "it is not one of llm-foundry's"
    list(replace_gpu_settings(model, on_gpu=False))
    for key in ("name", "master_weights_dtype", "pretrained_lora_id_or_path"):
        model.pop(key, None)
    model["init_device"] = "meta"
    if name != "mpt_causal_lm":
        model.update(pretrained=False, trust_remote_code=False)
    try:
        return adapter_for(build_composer_model(name, model, tokenizer)), ""
    except Exception as error:
        return None, describe_error(error)
