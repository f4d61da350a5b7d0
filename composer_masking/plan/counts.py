"""How much some rows hold, and the things that a loss can be a mean over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum


class Unit(Enum):
    TARGETS = "loss_generating"  # Each counts by its weight.
    TOKENS = "total"
    SEQUENCES = "sequences"
    ROWS = "rows"
    STEP = "step"  # The term is already its part of the step's loss.


@dataclass(frozen=True)
class OwnMask:
    """The weights that ``terms`` gives to the entry of this name."""

    name: str


Over = Unit | OwnMask


@dataclass(frozen=True)
class Counts:
    tokens: float = 0.0
    padding: float = 0.0
    targets: float = 0.0
    sequences: float = 0.0  # Only those with a target, and likewise for the rows.
    rows: float = 0.0
    weight: float = 0.0
    weight_squared: float = 0.0
    masks: Mapping[OwnMask, float] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        parts = list(parts)
        masks = list(parts[0].masks) if parts else []
        columns = zip(*(part.as_numbers(masks) for part in parts), strict=True)
        return cls.from_numbers([sum(column) for column in columns], masks)

    @classmethod
    def from_numbers(cls, numbers: list[float], masks: list[OwnMask]) -> "Counts":
        split = len(numbers) - len(masks)
        own = dict(zip(masks, numbers[split:], strict=True))
        return cls(*numbers[:split], masks=own)  # type: ignore[misc, arg-type]

    def as_numbers(self, masks: list[OwnMask]) -> list[float]:
        *plain, _ = vars(self).values()
        return [*plain, *map(self.of, masks)]

    def of(self, over: Over) -> float:
        if isinstance(over, OwnMask):
            return self.masks.get(over, 0.0)
        return {
            Unit.TARGETS: self.weight,
            Unit.TOKENS: self.tokens,
            Unit.SEQUENCES: self.sequences,
            Unit.ROWS: self.rows,
            Unit.STEP: 1.0,
        }[over]

    @property
    def effective_targets(self) -> float:
        return self.weight**2 / self.weight_squared if self.weight_squared else 0.0
