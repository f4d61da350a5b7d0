"""Random batches, and their plans on simulated ranks."""

import torch
from hypothesis import strategies as st

from composer_masking.config import WeightingOptions
from composer_masking.masks import MaskRule
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.examples import LabelMasker, read_examples
from composer_masking.plan.layout import Padded
from composer_masking.plan.plan import make_plan
from composer_masking.plan.trimmed import Trimmed

sizes = st.integers(1, 4)
layouts = st.sampled_from(
    [Padded(), Trimmed(False, Rounding(2)), Trimmed(True, Rounding(1)), Trimmed(True)]
)


@st.composite
def ragged_batches(draw):
    """A batch and its kind. Inputs rise along each row, and no two are equal."""
    kind = draw(st.sampled_from(["causal", "masked", "seq2seq"]))
    rows, width = draw(st.integers(3, 6)), draw(st.integers(2, 12))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9999)))

    def real_tokens(width):
        return torch.arange(width) < torch.randint(1, width + 1, (rows, 1), generator=generator)

    real = real_tokens(width)
    batch = {
        "input_ids": torch.arange(rows * width).view(rows, width),
        "attention_mask": (
            real.flip(1) if kind == "causal" and draw(st.booleans()) else real
        ).long(),
        "row": torch.arange(rows),
    }
    if kind == "seq2seq":
        width = draw(st.integers(1, 12))
        batch["decoder_input_ids"] = torch.arange(rows * width).view(rows, width)
        batch["decoder_attention_mask"] = real_tokens(width)
    labels = torch.randint(0, 7, (rows, width), generator=generator)
    is_ignored = torch.rand(rows, width, generator=generator) < draw(st.sampled_from([0, 0.5, 0.9]))
    batch["labels"] = labels.masked_fill(is_ignored, -100)
    if shape := draw(st.sampled_from([None, (rows,), (rows, width)])):
        batch["loss_mask"] = torch.randint(0, 4, shape, generator=generator) / 2
    return batch, kind


def plans_for(batch, kind, layout, size, world_size=1, **weighting):
    """Each rank's plan, after all have heard from each other. ``size`` may be a Budget."""
    weighting, plans = WeightingOptions(**weighting), []
    rule = MaskRule.of(weighting, shifts=kind == "causal", has_decoder=kind == "seq2seq")
    budget = size if isinstance(size, Budget) else Budget(size)
    if kind != "causal" and isinstance(layout, Trimmed):
        layout = Trimmed(False, layout.rounding)
    for rank in range(world_size):
        rows = {key: value.tensor_split(world_size)[rank] for key, value in batch.items()}
        source = read_examples(rows, rule, weighting, LabelMasker())
        options = {"reduction": weighting.reduction, "gather_multiple": 1}
        plans.append(make_plan([source], layout or Padded(), budget, **options))
    return [plan.among([each.ranks[0] for each in plans]) for plan in plans]
