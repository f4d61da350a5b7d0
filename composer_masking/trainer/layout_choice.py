"""The cheapest layout that some models can all run. Training and `inspect` both ask here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from composer_masking.adapters.base import Adapter
from composer_masking.plan.costs import Costs
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.flat import Flat
from composer_masking.plan.layouts.packed import Packed
from composer_masking.plan.layouts.trimmed import WIDTH_MULTIPLE, Trimmed
from composer_masking.plan.shapes import Rounding
from composer_masking.trainer.options import StepOptions


@dataclass(frozen=True)
class LayoutChoice:
    """``adapters`` has the trained model's first. All of them may be trimmed."""

    adapters: Sequence[Adapter]
    options: StepOptions
    is_sharded: bool
    rounding: Rounding

    def choose(self, source: ExampleBatch, may_rearrange: Callable[[], bool]) -> Layout:
        """``may_rearrange`` is asked only if the family has such a layout, as it may warn."""
        adapters, transformer = self.adapters, self.adapters[0].transformer
        trimmed = Trimmed(
            trims_left=all(each.trims_left for each in adapters),
            rounding=Rounding(max(WIDTH_MULTIPLE, self.rounding.multiple), self.rounding.is_coarse),
            costs=Costs.of(transformer and transformer.config, is_sharded=self.is_sharded),
        )
        kind = adapters[0].layout_without_padding
        if not (
            (self.options.remove_padding and source.shifts and kind and may_rearrange())
            and all(each.can_rearrange(source) for each in adapters)
        ):
            return trimmed
        if kind is Packed:
            return Packed(trimmed)
        return Flat(
            trimmed,
            shares_prefixes=self.options.share_prefixes,
            has_relative_positions=all(each.has_relative_positions for each in adapters),
            rounding=self.rounding,
        )
