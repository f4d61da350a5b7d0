"""Check the rows that a plain loop gives the Engine, and make one batch of them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from composer_masking.batches import Batch
from composer_masking.counting import Counts
from composer_masking.engine.planner import Planner
from composer_masking.engine.stages import KNOWN_INPUTS
from composer_masking.errors import MaskingError
from composer_masking.families.adapter import Adapter
from composer_masking.masks import as_weights, get_token_labels
from composer_masking.plan.rows import RowBlock, form_of, join, tensors_in

_WHOLE_NUMBERS = {"input_ids", "labels", "attention_mask", "decoder_attention_mask"}


def mappings_in(batch: Any) -> list[dict[str, Any]]:
    """Return the step's mappings, with their tensors on the CPU."""
    mappings = [batch] if isinstance(batch, Mapping) else batch
    is_a_list = isinstance(mappings, list | tuple) and len(mappings) > 0
    if not (is_a_list and all(isinstance(mapping, Mapping) for mapping in mappings)):
        raise MaskingError(
            f"the batch is a {type(batch).__name__}, and no mapping or list of them; give a "
            "mapping with 'input_ids' and 'labels', or a list of one or more"
        )
    for key, value in (item for mapping in mappings for item in mapping.items()):
        if any(tensor.requires_grad for tensor in tensors_in(value)):
            raise MaskingError(
                f"{key} requires a gradient, which the engine gives only to the model; detach it, "
                "or compute it inside the model"
            )
    return [tree_map_only(Tensor, Tensor.cpu, dict(mapping)) for mapping in mappings]


def as_one_batch(batch: Any, planner: Planner) -> tuple[Batch, list[Counts]]:
    """Return all rows in one mapping, where they can share prefixes, and each mapping's counts."""
    mappings = mappings_in(batch)
    sources = [planner.read(mapping) for mapping in mappings]
    for mapping in mappings:
        _require_tokens(mapping, planner.adapter)
    counts = [source.counts for source in sources]
    if len(mappings) == 1:
        return mappings[0], counts

    read = {*KNOWN_INPUTS, *planner.adapter.forward_args}
    has_weights = any(mapping.get("loss_mask") is not None for mapping in mappings)
    blocks: list[RowBlock] = []
    for mapping, source in zip(mappings, sources, strict=True):
        labels = mapping["labels"]
        rows = {key: value for key, value in mapping.items() if key in read and value is not None}
        rows |= {key: rows[key].long() for key in _WHOLE_NUMBERS & rows.keys()}
        rows.setdefault("attention_mask", torch.ones(len(labels), source.widths[0]).long())
        if has_weights:
            given = mapping.get("loss_mask")
            weights = as_weights("loss_mask", torch.ones(len(labels)) if given is None else given)
            rows["loss_mask"] = weights.double().reshape(len(labels), -1).expand_as(labels)
        blocks.append((rows, source.widths))
    forms = [form_of(rows, widths, len(rows["labels"])) for rows, widths in blocks]
    for number, form in enumerate(forms):
        if form != forms[0]:
            raise MaskingError(
                f"mapping {number} of the batch has {sorted(blocks[number][0])} and mapping 0 has "
                f"{sorted(blocks[0][0])}; give each the same keys, with the same kinds of value"
            )
    return join(blocks, planner.weighting.ignore_index), counts


def _require_tokens(mapping: Batch, adapter: Adapter) -> None:
    # The model would fail on one rank alone, and leave the others waiting in backward.
    labels, tokens = get_token_labels(mapping), mapping.get("input_ids")
    if not isinstance(tokens, Tensor) and mapping.get("inputs_embeds") is None:
        raise MaskingError(
            f"the batch has no tensor 'input_ids', only {list(mapping)}; have the collator add it"
        )
    if any(value is not None and value.is_floating_point() for value in (labels, tokens)):
        raise MaskingError("input_ids or labels is a float tensor; give token ids as integers")
    if adapter.transformer is None or adapter.family.trimming is None:
        return  # An untested type may take ids that are not in its embedding.
    embedding = adapter.transformer.module.get_input_embeddings()
    for key, ids, size, lowest in [
        ("input_ids", tokens, getattr(embedding, "num_embeddings", None), 0),
        ("labels", labels, getattr(adapter.output_embedding, "out_features", None), -math.inf),
    ]:
        if ids is not None and size and len(bad := ids[(ids >= size) | (ids < lowest)]):
            raise MaskingError(
                f"{key} holds {bad[0].item()}, but the model's vocabulary has {size:,} tokens; use "
                "the model's own tokenizer, or call resize_token_embeddings"
            )
