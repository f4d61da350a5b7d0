"""The questions that a step asks of a model, answered for a ComposerModel of the user's own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from composer.models import HuggingFaceModel
from torch import Tensor, nn

from composer_masking.adapters.flash import keep_documents_apart
from composer_masking.adapters.modifications import Modification, is_stock
from composer_masking.adapters.output_layer import Finish, linear_parts
from composer_masking.adapters.pinned import full_name
from composer_masking.adapters.shift import MeasuredLoss, measure_loss
from composer_masking.adapters.transformer import Transformer
from composer_masking.adapters.tree_attention import TreeAttention
from composer_masking.batches import Batch, by_name
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule, has_row_labels
from composer_masking.plan.counts import Over, Unit
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.labelling import Labelling
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.weighting import Weighting

_STOCK_WRAPPERS = (
    "composer.models.huggingface.HuggingFaceModel",
    "llmfoundry.models.hf.hf_base.BaseHuggingFaceModel",
    "llmfoundry.models.mpt.modeling_mpt.ComposerMPTCausalLM",
)


def stock_owner(model: nn.Module | type, method: str) -> str | None:
    """The class of Composer's or llm-foundry's from which the model has ``method`` unchanged."""
    function = getattr(model, method, None)
    owner = full_name(function).rpartition(".")[0]
    return owner if owner in _STOCK_WRAPPERS and is_stock(function) else None


class Adapter:
    """Knows only what the model declares. A subclass answers for a family that tests pin."""

    #: Whether the user wrote the loss, so that it may be unreduced or apply ``loss_mask`` itself.
    has_own_loss = True
    #: Whether its outputs start with the loss, where it is given labels.
    forward_returns_loss = False

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.name = type(model).__name__
        self.transformer = Transformer.inside(model)
        self.measured: MeasuredLoss | None = None

    # Which labels are targets.

    def needs_measuring(self, weighting: Weighting) -> bool:
        is_wrapper = isinstance(self.model, HuggingFaceModel) and self.transformer is not None
        is_unknown = self.measured is None and self.wrapped_shift is None
        return is_wrapper and is_unknown and weighting.shift_labels is None

    def measure(self, row: Batch) -> MeasuredLoss:
        """Run the wrapped model's own loss on one row that is on the device."""
        assert self.transformer is not None
        return measure_loss(self.transformer, self._run_wrapped, row)

    def shifts(self, weighting: Weighting) -> bool | None:
        """Whether the loss shifts its labels; None if nothing says."""
        if weighting.shift_labels is not None:
            return weighting.shift_labels
        declared = getattr(self.model, "shift_labels", None)
        if not isinstance(self.model, HuggingFaceModel):
            return declared if isinstance(declared, bool) else None
        # Here the attribute steers only the metrics. llm-foundry sets it to True for T5, and
        # Composer to False for any class that it does not know.
        if self.wrapped_shift in (0, 1):
            return bool(self.wrapped_shift)
        return False if self.has_decoder else True if declared else None

    @property
    def wrapped_shift(self) -> int | None:
        """How far the Hugging Face model's own loss shifts, as pinned or as measured."""
        if self.measured is not None:
            return self.measured.shift
        return self.transformer.pinned_shift if self.transformer else None

    @property
    def has_decoder(self) -> bool | None:
        """None leaves it to the batch."""
        return True if self.transformer is not None and self.transformer.has_decoder else None

    def rule(self, weighting: Weighting, batch: Any) -> MaskRule:
        if has_row_labels(by_name(batch, weighting.target_key)):
            return weighting.rule(shifts=False)
        shifts = self.shifts(weighting)
        if shifts is None:
            raise MaskingError(
                f"cannot tell whether the loss of {self.name} shifts its labels; set shift_labels "
                "in loss_token_weighting: true for a causal model, false for seq2seq or masked LM"
            )
        return weighting.rule(shifts=shifts, has_decoder=self.has_decoder)

    def labelling(self, rule: MaskRule, frozen: Sequence["Adapter"]) -> Labelling:
        """What this model, and the frozen ones that run the same batch, need of it."""

        def settle_inputs(batch: Batch) -> Batch:
            transformers = [each.transformer for each in (self, *frozen)]
            if not any(each and each.uses_flash_attention for each in transformers):
                return {}
            return keep_documents_apart(batch, obstacle=self._reads_padding(rule.shifts(batch)))

        return Labelling(self._ignored_label(rule), self._decoder_inputs, settle_inputs)

    def align_metrics(self, rule: MaskRule) -> None:
        """Make the model's metrics score the same targets as its loss, where that is ours to do."""

    # What its loss holds.

    @property
    def is_cross_entropy(self) -> bool:
        """Whether a test pins that the loss over the targets is their plain cross-entropy."""
        return False

    @property
    def may_overwrite_logits(self) -> bool:
        """Whether a fused loss may already have run on the logits when ``forward`` returns."""
        return self.transformer is not None and self.transformer.is_patched

    @property
    def known_terms(self) -> Mapping[str, Over]:
        """What its entries are a mean over, where the user need not say."""
        # MegaBlocks' load-balancing loss is a statistic of all tokens, with or without targets.
        return {"lbl": Unit.TOKENS} if self.transformer and self.transformer.uses_megablocks else {}

    def router_loss(self, outputs: Any) -> Tensor | None:
        """The load-balancing loss, with its coefficient, that the model has added to its loss."""
        return None

    # What it may skip.

    @property
    def has_router_loss(self) -> bool:
        return self.transformer is not None and self.transformer.has_router_loss

    @property
    def trims_left(self) -> bool:
        return False

    @property
    def output_embedding(self) -> nn.Module | None:
        return self.transformer.module.get_output_embeddings() if self.transformer else None

    def recutting_obstacles(self) -> Iterator[str]:
        """Why its loss, when it is trained, needs stock's microbatches."""
        if self.has_router_loss:
            yield "an MoE router loss depends on which tokens share a microbatch"

    def trimming_obstacles(self, *, shifts: bool) -> Iterator[str]:
        if self.has_own_loss and not getattr(self.model, "supports_trimming", False):
            yield (
                f"{self.name} has a forward or loss of its own, and does not set "
                "supports_trimming = True"
            )
        if self.transformer is not None:
            yield from self.transformer.untested_parts(self.model)
            yield from self.transformer.trimming_obstacles(shifts=shifts)
        yield from (each.reason for each in self.modifications())

    def modifications(self) -> Iterator[Modification]:
        """The modules and patches that the tests of its family do not know."""
        yield from self.transformer.modifications() if self.transformer else ()

    def dependence_on_width(self, width: float) -> str | None:
        """Why no layout can make the gradient of rows this wide independent of the cut."""
        found = self.transformer.rope_threshold if self.transformer else None
        if found is None or width <= found[1]:
            return None
        return (
            f"RoPE of type {found[0]!r}, which rescales every position of a batch that is wider "
            f"than {found[1]:,}, so a row's result depends on the rows beside it"
        )

    def gathering_obstacles(self) -> Iterator[str]:
        yield f"{self.name} has a forward or loss of its own"

    @property
    def layout_without_padding(self) -> type[Layout] | None:
        """The layout that rearranges this model's inputs, if its family has one."""
        return None

    @property
    def has_relative_positions(self) -> bool:
        return False

    def rearranging_obstacles(self) -> Iterator[str]:
        yield from ()

    def can_rearrange(self, source: ExampleBatch) -> bool:
        """Whether that layout would give each of this batch's targets the same context."""
        return False

    def attends_across_documents(self, batch: Batch) -> bool:
        """Whether it is known not to keep the documents of a packed row apart."""
        return False

    def chunking_obstacles(self) -> Iterator[str]:
        yield from self.gathering_obstacles()

    @property
    def head_parts(self) -> dict[nn.Module, float]:
        return {} if self.output_embedding is None else linear_parts(self.output_embedding)

    @property
    def finish(self) -> Finish:
        return self.transformer.finish if self.transformer else Finish()

    # How to run it.

    def with_body_inputs(self, batch: Batch, inputs: Batch, device: torch.device) -> Batch:
        return {
            **batch,
            **{key: each.to(device, non_blocking=True) for key, each in inputs.items()},
        }

    def attention_for(self, microbatch: Microbatch, device: torch.device) -> TreeAttention | None:
        if microbatch.tree is None or self.transformer is None:
            return None
        return TreeAttention(microbatch.tree, self.transformer.config, device)

    def run_frozen(self, batch: Any) -> Any:
        """Run the model for its logits alone."""
        return self.model(dict(batch) if isinstance(batch, Mapping) else batch)

    def _run_wrapped(self, batch: Batch) -> Any:
        return HuggingFaceModel.forward(self.model, batch)

    def _ignored_label(self, rule: MaskRule) -> int:
        return rule.ignore_index

    def _reads_padding(self, shifts: bool) -> str | None:
        return f"{self.name} has a forward or loss of its own, which may read the attention mask"

    def _decoder_inputs(self, labels: Tensor) -> Tensor | None:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        return self.transformer.decoder_inputs(labels) if self.transformer else None
