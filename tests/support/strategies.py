"""Hypothesis strategies for batches and masks."""

import torch
from hypothesis import strategies as st

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64]
FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def grids(values, rows, columns):
    row = st.lists(st.sampled_from(values), min_size=columns, max_size=columns)
    return st.lists(row, min_size=rows, max_size=rows).map(torch.tensor)


@st.composite
def batches(draw):
    """A batch and its kind, with each mask absent or of any type, contiguous or not."""
    rows, width = draw(st.integers(1, 3)), draw(st.integers(1, 5))
    kind = draw(st.sampled_from(["causal", "masked", "seq2seq"]))
    input_width = draw(st.sampled_from([width, 6])) if kind == "seq2seq" else width
    batch = {
        "input_ids": torch.ones(rows, input_width, dtype=torch.long),
        "labels": draw(grids([-100, 0, 3], rows, width)),
    }
    masks = {"attention_mask": input_width}
    if kind == "seq2seq":
        batch["decoder_input_ids"] = torch.ones(rows, width, dtype=torch.long)
        masks["decoder_attention_mask"] = width
    for key, columns in masks.items():
        if draw(st.booleans()):
            dtype = draw(st.sampled_from(DTYPES + FLOAT_DTYPES))
            batch[key] = draw(grids([0, 1], rows, columns)).to(dtype)
    if draw(st.booleans()):
        dtype = draw(st.sampled_from(DTYPES + FLOAT_DTYPES))
        weights = draw(grids([0.0, 0.25, 1.0, 2.0], rows, width)).to(dtype)
        batch["loss_mask"] = weights[:, 0] if draw(st.booleans()) else weights
    if kind == "causal" and draw(st.booleans()):
        batch["sequence_id"] = draw(grids([0, 1], rows, width)).cumsum(1)
    if draw(st.booleans()):
        batch = {key: torch.stack([each, each], -1)[..., 0] for key, each in batch.items()}
    return batch, kind


@st.composite
def masks_and_generators(draw):
    mask = draw(grids([0, 1], draw(st.integers(1, 3)), draw(st.integers(1, 5))))
    dtype = draw(st.sampled_from(DTYPES + FLOAT_DTYPES))
    return mask.to(dtype), torch.Generator().manual_seed(draw(st.integers(0, 99)))
