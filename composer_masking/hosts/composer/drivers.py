"""Drivers for ComposerModels: the stock wrappers of Composer and llm-foundry, and any other."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from composer.models import HuggingFaceModel
from torch import nn

from composer_masking.batches import Batch, without_labels
from composer_masking.config import Stage, WeightingOptions
from composer_masking.masks import MaskRule
from composer_masking.models.driver import HuggingFaceDriver, ModelDriver
from composer_masking.models.facts import ModelFacts
from composer_masking.models.measured_loss import MeasuredLoss, measure_loss
from composer_masking.models.modifications import is_stock
from composer_masking.patching import full_name

_CROSS_ENTROPIES = (
    "torch.nn.modules.loss.CrossEntropyLoss.forward",
    "flash_attn.losses.cross_entropy.CrossEntropyLoss.forward",
)
# Any of these would make either of them something else.
_LOSS_OPTIONS = ("label_smoothing", "lse_square_scale")


_STOCK_WRAPPERS = (
    "composer.models.huggingface.HuggingFaceModel",
    "llmfoundry.models.hf.hf_base.BaseHuggingFaceModel",
    "llmfoundry.models.mpt.modeling_mpt.ComposerMPTCausalLM",
)


def stock_owner(model: nn.Module | type, method: str) -> str | None:
    """Return the stock wrapper class from which the model has ``method`` unchanged, if any."""
    function = getattr(model, method, None)
    owner = full_name(function).rpartition(".")[0]
    return owner if owner in _STOCK_WRAPPERS and is_stock(function) else None


class SubclassDriver(ModelDriver):
    """Drives a subclass of Composer's HuggingFaceModel with a forward or loss of its own."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.forward_args = model.model_forward_args

    def needs_measuring(self, weighting: WeightingOptions) -> bool:
        return self.measured is None and self.loss_shift is None and weighting.shift_labels is None

    def measure(self, row: Batch) -> MeasuredLoss:
        assert self.facts is not None
        return measure_loss(self.facts, partial(HuggingFaceModel.forward, self.model), row)

    def shifts(self, weighting: WeightingOptions) -> bool | None:
        if weighting.shift_labels is not None:
            return weighting.shift_labels
        if self.loss_shift in (0, 1):
            return bool(self.loss_shift)
        # The attribute steers only the metrics. llm-foundry sets it to True for T5, and Composer
        # to False for any class that it does not know.
        return False if self.has_decoder else True if self.model.shift_labels else None


class WrapperDriver(HuggingFaceDriver):
    """Drives a Hugging Face model in Composer's or llm-foundry's unchanged wrapper."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.forward_args = model.model_forward_args

    def needs_measuring(self, weighting: WeightingOptions) -> bool:
        return self.measured is None and self.loss_shift is None

    def align_metrics(self, rule: MaskRule) -> None:
        self.model.shift_labels = rule.shift_labels

    def forward(self, batch: Any) -> Any:
        return self.model(batch)

    def forward_without_loss(self, batch: Any) -> Any:
        return self.model({**without_labels(batch), "use_cache": False})

    def loss(self, outputs: Any, batch: Any) -> Any:
        return self.model.loss(outputs, batch)

    def _untested_holder(self) -> Iterator[str]:
        yield from ()


class MPTDriver(WrapperDriver):
    """Drives llm-foundry's MPT, whose wrapper computes the loss from the logits."""

    forward_returns_loss = False

    @property
    def may_overwrite_logits(self) -> bool:
        return False

    @property
    def loss_shift(self) -> int:
        return 1

    @property
    def is_cross_entropy(self) -> bool:
        # FSDP may have wrapped it, or swapped its class.
        function = getattr(self.model.loss_fn, "_fsdp_wrapped_module", self.model.loss_fn)
        return (
            super().is_cross_entropy
            and full_name(getattr(function, "forward", None)) in _CROSS_ENTROPIES
            and not any(getattr(function, name, 0) for name in _LOSS_OPTIONS)
            and getattr(function, "weight", None) is None
            and getattr(function, "logit_scale", 1) == 1
        )

    def attends_across_documents(self, batch: Batch) -> bool:
        return False  # Whether it does is a setting of its own.

    def mixes_documents(self, batch: Batch, has_kept_them_apart: bool | None) -> bool:
        return False

    def obstacles(self, stage: Stage, *, shifts: bool = True) -> Iterator[str]:
        yield from super().obstacles(stage, shifts=shifts)
        if stage == "chunk_logits" and self.facts.uses_megablocks:
            yield "llm-foundry computes MegaBlocks' loss together with that of the logits"


def driver_for(model: nn.Module) -> ModelDriver:
    """Return the narrowest ModelDriver that fits a ComposerModel, or a teacher or reference."""
    if ModelFacts.inside(model) is None:
        return ModelDriver(model)
    if not hasattr(model, "eval_forward"):  # It takes keywords, and not a batch.
        return HuggingFaceDriver(model)
    if stock_owner(model, "forward") and (owner := stock_owner(model, "loss")):
        return (MPTDriver if owner.endswith(".ComposerMPTCausalLM") else WrapperDriver)(model)
    return (SubclassDriver if isinstance(model, HuggingFaceModel) else ModelDriver)(model)
