"""llm-foundry's MPT, whose wrapper computes the loss after the model has returned its logits."""

from collections.abc import Iterator

from torch import nn

from composer_masking.adapters.base import stock_owner
from composer_masking.adapters.huggingface import HuggingFaceAdapter
from composer_masking.adapters.pinned import full_name
from composer_masking.batches import Batch
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.packed import Packed

_CROSS_ENTROPIES = (
    "torch.nn.modules.loss.CrossEntropyLoss.forward",
    "flash_attn.losses.cross_entropy.CrossEntropyLoss.forward",
)
# Any of these would make either of them something else.
_LOSS_OPTIONS = ("label_smoothing", "lse_square_scale")


class MPTAdapter(HuggingFaceAdapter):
    """The wrapper's loss is the pinned one, even around a subclass of the model."""

    forward_returns_loss = False

    @classmethod
    def answers_for(cls, model: nn.Module) -> bool:
        owner = stock_owner(model, "loss") or ""
        return super().answers_for(model) and owner.endswith(".ComposerMPTCausalLM")

    @property
    def may_overwrite_logits(self) -> bool:
        return False

    @property
    def wrapped_shift(self) -> int:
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

    @property
    def layout_without_padding(self) -> type[Layout] | None:
        attention = self.transformer.config.attn_config
        # This tuning reads a position's column, which packing changes.
        is_tuned = (attention.get("attn_temperature_tuning") or {}).get("attn_scale")
        return Packed if attention["attn_uses_sequence_id"] and not is_tuned else None

    def can_rearrange(self, source: ExampleBatch) -> bool:
        batch, (real,) = source.batch, source.real
        is_padded_on_the_right = not (real[:, 1:] & ~real[:, :-1]).any()
        has_inputs = {"input_ids", "sequence_id"} <= batch.keys() and "inputs_embeds" not in batch
        return is_padded_on_the_right and has_inputs

    def attends_across_documents(self, batch: Batch) -> bool:
        return False  # Whether it does is a setting of its own.

    def chunking_obstacles(self) -> Iterator[str]:
        yield from super().chunking_obstacles()
        if self.transformer.uses_megablocks:
            yield "llm-foundry computes MegaBlocks' loss together with that of the logits"
