"""What microbatches cost, and the sizes that they may have."""

import math
from dataclasses import dataclass
from typing import Any

from composer_masking.errors import require_number
from composer_masking.plan.examples import ExampleBatch

# Each microbatch adds up every gradient again. Under FSDP it also gathers every layer again, which
# on current GPUs takes about as long as running a few thousand positions through it.
MICROBATCH_PRICE = 16
SHARDED_MICROBATCH_PRICE = 2048


@dataclass(frozen=True)
class Budget:
    """How much a microbatch may hold: a trainer's microbatch size, or else so many positions."""

    rows: float | None = None
    positions: int | None = None
    #: Whether an example that needs more than ``positions`` is refused. If not, it runs alone.
    is_strict: bool = False

    def rows_of(self, source: ExampleBatch) -> int:
        """Return how many of the batch's padded rows fit."""
        if self.positions is not None:
            return max(self.positions // sum(source.widths), 1)
        return math.floor(require_number("the microbatch size", self.rows, 1, math.inf))

    def positions_of(self, source: ExampleBatch) -> int:
        widths = (max(width, source.max_seq_len) for width in source.widths)
        return self.positions or self.rows_of(source) * sum(widths)


@dataclass(frozen=True)
class Costs:
    """The prices by which a cut is judged, in units of one position's work in the body."""

    microbatch: int = MICROBATCH_PRICE
    #: One position attending to one other.
    attention: float = 0.0
    #: The memory that a second copy of a position's keys and values takes. Below 1.
    gathered_memory: float = 0.0

    @classmethod
    def of(cls, config: Any, *, is_sharded: bool) -> "Costs":
        """Estimate the costs from a Hugging Face config or None. No gradient depends on them."""
        price = SHARDED_MICROBATCH_PRICE if is_sharded else MICROBATCH_PRICE

        def size(*names: str) -> int | None:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), None)

        if (hidden := size("hidden_size", "d_model")) is None:
            return cls(price)
        inner = size("intermediate_size", "d_ff") or 4 * hidden
        heads = size("num_attention_heads") or 1
        key_size = (size("num_key_value_heads") or heads) * (size("head_dim") or hidden / heads)
        # In a layer, a position takes 4h² + 3hi products and keeps about 10h + 3i numbers for the
        # backward pass. A pair of positions takes 2h products.
        attention = 2 / (4 * hidden + 3 * inner)
        return cls(price, attention, min(2 * key_size / (10 * hidden + 3 * inner), 0.5))

    def of_sequence(self, length: int) -> float:
        return length + self.attention * length * (length + 1) / 2


@dataclass(frozen=True)
class Rounding:
    """Rounds sizes up. With ``is_coarse`` there are only a few, so torch.compile seldom recompiles.

    >>> [Rounding(is_coarse=True).up(size, 512) for size in (3, 33, 130, 300, 500)]
    [8, 40, 160, 320, 512]
    """

    multiple: int = 1  # A power of two.
    is_coarse: bool = False
    max_positions: int | None = None  # No size is rounded past this.

    def up(self, size: int, limit: int) -> int:
        step = (
            max(self.multiple, 8, 2 ** size.bit_length() // 8) if self.is_coarse else self.multiple
        )
        rounded = min(math.ceil(size / step) * step, limit)
        return rounded if self.allows(rounded) else size

    def allows(self, size: int) -> bool:
        return self.max_positions is None or size <= self.max_positions
