"""A Hugging Face model with its own loss: in Composer's wrapper, in llm-foundry's, or bare."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from composer_masking.adapters.base import Adapter, stock_owner
from composer_masking.adapters.transformer import Transformer
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.plan.weighting import Weighting


class HuggingFaceAdapter(Adapter):
    has_own_loss = False
    transformer: Transformer

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.name = self.transformer.name

    @classmethod
    def answers_for(cls, model: nn.Module) -> bool:
        is_wrapped = stock_owner(model, "forward") and stock_owner(model, "loss")
        return Transformer.inside(model) is not None and bool(is_wrapped or _is_bare(model))

    def needs_measuring(self, weighting: Weighting) -> bool:
        # A declared shift is checked too.
        return self.measured is None and self.wrapped_shift is None

    def shifts(self, weighting: Weighting) -> bool | None:
        declared, found = weighting.shift_labels, self.wrapped_shift
        if found is None:
            return declared
        if found > int(not self.has_decoder):
            raise MaskingError(
                f"the loss of {self.name} shifts its labels further than its kind of model should, "
                "so it does not score the targets; compute the loss from its logits in the loss() "
                "of a HuggingFaceModel subclass, and set shift_labels"
            )
        if declared not in (None, bool(found)):
            raise MaskingError(
                f"shift_labels is {declared}, but the loss of {self.name} "
                f"{'shifts' if found else 'does not shift'} its labels; leave shift_labels out"
            )
        return bool(found)

    @property
    def has_decoder(self) -> bool:
        return self.transformer.has_decoder

    def rule(self, weighting: Weighting, batch: Any) -> MaskRule:
        if not isinstance(batch, Mapping):
            raise MaskingError(
                f"the batch is a {type(batch).__name__}, but {self.name} takes its inputs by name; "
                "have the collator return a mapping with 'input_ids' and 'labels'"
            )
        if weighting.target_key not in (None, "labels") and "labels" in batch:
            raise MaskingError(
                f"target_key is {weighting.target_key!r}, but the loss of {self.name} reads "
                "'labels'; leave target_key out"
            )
        return super().rule(weighting, batch)

    def align_metrics(self, rule: MaskRule) -> None:
        self.model.shift_labels = rule.shift_labels

    @property
    def is_cross_entropy(self) -> bool:
        return self.transformer.pinned_shift is not None and not self.transformer.is_patched

    def router_loss(self, outputs: Any) -> Tensor | None:
        name = self.transformer.router_coefficient_name
        balance = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
        is_added = self.measured is None or self.measured.adds_router_loss
        if name is None or not isinstance(balance, Tensor) or not is_added:
            return None
        return getattr(self.transformer.module, name) * balance

    @property
    def trims_left(self) -> bool:
        return self.transformer.trims_left

    def trimming_obstacles(self, *, shifts: bool) -> Iterator[str]:
        yield from super().trimming_obstacles(shifts=shifts)
        yield from self._untested_holder()

    def gathering_obstacles(self) -> Iterator[str]:
        yield from self._untested_holder()
        yield from self.transformer.untested_parts(self.model)
        if self.output_embedding is None:
            yield f"{self.name} has no LM head"
        if self.transformer.has_own_loss_function:
            yield "the model has a loss_function of its own"

    def run_frozen(self, batch: Any) -> Any:
        return self._run_wrapped({key: value for key, value in batch.items() if key != "labels"})

    def _run_wrapped(self, batch: Batch) -> Any:
        if not _is_bare(self.model):
            return self.model(batch)
        return self.model(**{key: batch[key] for key in filter(self.transformer.accepts, batch)})

    def _untested_holder(self) -> Iterator[str]:
        if _is_bare(self.model) and self.model is not self.transformer.module:
            yield f"{type(self.model).__name__} has a forward of its own"

    def _ignored_label(self, rule: MaskRule) -> int:
        return IGNORE_INDEX

    def _reads_padding(self, shifts: bool) -> str | None:
        if self.has_router_loss:
            return "the MoE router loss would count the padding"
        return None if shifts else f"{self.name} is not causal, and would attend to the padding"


def _is_bare(model: nn.Module) -> bool:
    """Whether it takes keywords, as a teacher may, and not a batch as a ComposerModel does."""
    return not hasattr(model, "eval_forward")
