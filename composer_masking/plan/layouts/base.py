"""What every layout does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from composer_masking.plan.examples import Example, ExampleBatch
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.paths import Path

Group = Sequence[Example]


class Layout(ABC):
    """How examples become microbatches, and where each target's prediction lands in them."""

    reorders_rows = True

    @abstractmethod
    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        """Group the examples into no more, and no larger, microbatches than stock would run."""

    @abstractmethod
    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        """Make one microbatch of these examples."""

    @abstractmethod
    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        """The least that the model can run, for a rank that only has to take its turn."""

    def spread(
        self, source: ExampleBatch, microbatch_size: float, cut: list[Group], turns: int
    ) -> list[Group]:
        """Cut again, for a rank that has to take this many turns in step with the others."""
        return cut

    def paths(self, source: ExampleBatch) -> list[Path] | None:
        """What each needed example has to run; None if the examples must stay as they are."""
        return None

    def or_simpler(self, source: ExampleBatch, microbatch_size: float) -> "Layout":
        """This layout, unless a plainer one would cost about as little for this batch."""
        return self
