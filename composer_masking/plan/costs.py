"""What microbatches cost, and the sizes that they may have."""

import math
from dataclasses import dataclass
from typing import Any

from composer_masking.config import MaxPositions
from composer_masking.errors import require_number
from composer_masking.plan.examples import ExampleBatch

# What a pass costs beside its positions, in positions. It reads every weight and adds up every
# gradient again: on a CPU as measured, on a GPU by an H100's rates. A toy's weights stay in cache.
_TOY_PRICE, _CPU_PRICE, _GPU_PRICE = 16, 64, 400
_TOY_LAYER = 2**20
# A GPU multiplies so many weights by a position in the time that it takes to launch one layer.
_WEIGHTS_PER_LAUNCHED_LAYER, _HIGHEST_PRICE = 1e11, 4096
# Under FSDP a pass also gathers every layer again.
_GATHERING_PRICE = 2048
# Positions past which a microbatch is no faster: measured on a CPU, and a guess for a GPU.
ENOUGH_ON_A_CPU, ENOUGH_ON_A_GPU = 1024, 16384
#: What ``max_positions: auto`` stands for outside training, where a position takes little memory.
UNMEASURED_POSITIONS = 2048


@dataclass(frozen=True)
class Budget:
    """How much a microbatch may hold: a trainer's microbatch size, so many positions, or both."""

    rows: float | None = None
    positions: int | None = None
    #: Whether the user has chosen ``positions``. What cannot be cut to fit is then refused, where
    #: it would otherwise run alone.
    is_strict: bool = False

    @classmethod
    def of(
        cls, size: float | None, max_positions: MaxPositions, *, is_found: bool = False
    ) -> "Budget":
        """Return a trainer's budget. A size that it has found by trial bounds the rows too."""
        if max_positions is None:
            return cls(size)
        if max_positions == "auto":
            return cls(size if is_found else None, UNMEASURED_POSITIONS)
        return cls(size if is_found else None, max_positions, is_strict=True)

    def rows_of(self, source: ExampleBatch) -> int:
        """Return how many of the batch's padded rows fit."""
        if self.positions is not None:
            return max(self.positions_of(source) // sum(source.widths), 1)
        return self._size

    def positions_of(self, source: ExampleBatch) -> int:
        if self.positions is not None and self.rows is None:
            return self.positions
        in_rows = self._size * sum(max(width, source.max_seq_len) for width in source.widths)
        return min(in_rows, self.positions or in_rows)

    @property
    def _size(self) -> int:
        return math.floor(require_number("the microbatch size", self.rows, 1, math.inf))


@dataclass(frozen=True)
class Costs:
    """The prices by which a cut is judged, in units of one position's work in the body."""

    microbatch: int = _TOY_PRICE
    #: One position attending to one other.
    attention: float = 0.0
    #: The size past which a larger microbatch is no faster.
    enough: float = math.inf
    #: The longest prefix that may cost less in each microbatch than in two passes of its own.
    cheap_prefix: int = 0

    @classmethod
    def of(cls, config: Any, *, is_sharded: bool, is_on_cpu: bool = False) -> "Costs":
        """Estimate the costs from a Hugging Face config or None. No gradient depends on them."""
        enough = math.inf if is_sharded else ENOUGH_ON_A_CPU if is_on_cpu else ENOUGH_ON_A_GPU

        def size(*names: str) -> int | None:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), None)

        hidden = size("hidden_size", "d_model") or 0
        inner = size("intermediate_size", "d_ff") or 4 * hidden
        # In a layer, a position takes 4h² + 3hi products, and a pair of positions takes 2h.
        weights = hidden * (4 * hidden + 3 * inner)
        attention = 2 * hidden / (weights or 1)
        if weights < _TOY_LAYER:
            return cls(_GATHERING_PRICE if is_sharded else _TOY_PRICE, attention, enough)
        launching = min(round(_WEIGHTS_PER_LAUNCHED_LAYER / weights), _HIGHEST_PRICE)
        price = _CPU_PRICE if is_on_cpu else max(_GPU_PRICE, launching)
        price += _GATHERING_PRICE * is_sharded
        return cls(price, attention, enough, cheap_prefix=2 * price)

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
