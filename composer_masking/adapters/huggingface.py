"""A Hugging Face model with its own loss: in Composer's wrapper, in llm-foundry's, or bare."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.adapters.base import Adapter, stock_owner
from composer_masking.adapters.pinned import FLAT_RELEASES, RUNS_FLAT
from composer_masking.adapters.transformer import Transformer
from composer_masking.adapters.tree_attention import REPLACEABLE
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.plan.documents import has_packed_rows
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.flat import Flat
from composer_masking.plan.weighting import Weighting


class HuggingFaceAdapter(Adapter):
    has_own_loss = False
    forward_returns_loss = True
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
        yield from (each.reason for each in self.modifications() if not each.is_in_the_body)

    @property
    def layout_without_padding(self) -> type[Layout] | None:
        return Flat if self.transformer.config.model_type in RUNS_FLAT else None

    @property
    def has_relative_positions(self) -> bool:
        return self.transformer.config.model_type in RUNS_FLAT - {"gpt2"}

    def rearranging_obstacles(self) -> Iterator[str]:
        config, release = self.transformer.config, sys.modules["transformers"].__version__
        is_flat = self.layout_without_padding is Flat
        if is_flat and ".".join(release.split(".")[:2]) not in FLAT_RELEASES:
            yield f"its tests cover Transformers {', '.join(FLAT_RELEASES)}, and not {release}"
        if is_flat and config._attn_implementation not in REPLACEABLE:
            yield f"its attention is {config._attn_implementation!r}, which was not tested"
        if config.output_attentions or config.output_hidden_states:
            yield "the model returns attentions or hidden states, which would lose their rows"

    def can_rearrange(self, source: ExampleBatch) -> bool:
        batch, (real,) = source.batch, source.real
        # A window would count the padding between real tokens.
        has_gap = (real.byte().diff(prepend=torch.zeros_like(real[:, :1]).byte()) == 1).sum(1) > 1
        is_kept_apart = not self.attends_across_documents(batch) and has_packed_rows(batch)
        has_token_types = "token_type_ids" in batch and self.transformer.accepts("token_type_ids")
        has_only_tokens = "input_ids" in batch and "inputs_embeds" not in batch
        return has_only_tokens and not (has_gap.any() or is_kept_apart or has_token_types)

    def attends_across_documents(self, batch: Batch) -> bool:
        return not (self.transformer.uses_flash_attention and batch.get("position_ids") is not None)

    def chunking_obstacles(self) -> Iterator[str]:
        yield from self.gathering_obstacles()
        if not self.is_cross_entropy:
            yield f"the loss of {self.name} is not the plain cross-entropy that was tested"
        if not self.head_parts:
            yield "the LM head is not a plain linear layer, with or without LoRA"
        if not self.transformer.config.use_return_dict:
            yield "the model returns a tuple"

    def with_body_inputs(self, batch: Batch, inputs: Batch, device: torch.device) -> Batch:
        batch = {**super().with_body_inputs(batch, inputs, device), "use_cache": False}
        if "attention_mask" in inputs:
            return batch
        # A mask of four dimensions stops the model from building its own. Should any other
        # attention get to use this one, the result is NaN and not merely wrong.
        unused = torch.full((1, 1, 1, 1), math.nan, device=device)
        is_gpt2 = self.transformer.config.model_type == "gpt2"  # It builds none if it gets none.
        return {**batch, "attention_mask": None if is_gpt2 else unused}

    def run_frozen(self, batch: Any) -> Any:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return self._run_wrapped({**inputs, "use_cache": False})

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
