"""A Composer DataSpec that counts tokens by the mask rule."""

from collections.abc import Iterable
from typing import Any

from composer import DataSpec

from composer_masking.batches import TargetKey, require_target_key
from composer_masking.config import IGNORE_INDEX
from composer_masking.counting import get_num_tokens_in_batch
from composer_masking.masks import MaskRule


class _RuleDataSpec(DataSpec):
    # A subclass, because DataSpec does not pass `token_type` on to a counting function.
    def __init__(
        self, dataloader: Iterable[Any], rule: MaskRule, target_key: TargetKey, **options: Any
    ) -> None:
        super().__init__(dataloader, **options)
        self.rule, self.target_key = rule, target_key

    def get_num_tokens_in_batch(self, batch: Any, token_type: str = "total") -> int:
        return get_num_tokens_in_batch(
            batch, token_type, target_key=self.target_key, **vars(self.rule)
        )


def build_data_spec(
    dataloader: Iterable[Any],
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    mask_document_boundaries: bool = False,
    is_encoder_decoder: bool | None = None,
    target_key: TargetKey = None,
    **data_spec_options: Any,
) -> DataSpec:
    """Wrap ``dataloader`` in a DataSpec whose counts come from :func:`get_num_tokens_in_batch`.

    Further keywords, such as ``batch_transforms``, go to :class:`composer.DataSpec`.

    >>> import torch
    >>> batch = {"input_ids": torch.tensor([[4, 5, 6]]), "labels": torch.tensor([[4, 5, 6]])}
    >>> build_data_spec([batch]).get_num_tokens_in_batch(batch, token_type="loss_generating")
    2
    """
    rule = MaskRule(shift_labels, ignore_index, mask_document_boundaries, is_encoder_decoder)
    require_target_key(target_key)
    return _RuleDataSpec(dataloader, rule, target_key, **data_spec_options)
