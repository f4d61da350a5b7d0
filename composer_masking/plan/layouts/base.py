"""What every layout does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from composer_masking.plan.examples import Example, ExampleBatch
from composer_masking.plan.microbatch import Microbatch

Group = Sequence[Example]


class Layout(ABC):
    """How examples become microbatches, and where each target's prediction lands in them."""

    @abstractmethod
    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        """Group the examples into no more, and no larger, microbatches than stock would run."""

    @abstractmethod
    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        """Make one microbatch of these examples."""

    @abstractmethod
    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        """The least that the model can run, for a rank that only has to take its turn."""
