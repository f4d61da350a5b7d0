"""Round a size up to one that kernels like, and of which torch.compile sees few."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Rounding:
    """With ``is_coarse``, sizes also come in four steps to each doubling, and in eights at least.

    >>> [Rounding(is_coarse=True).up(size, 512) for size in (3, 33, 130, 300, 500)]
    [8, 40, 160, 320, 512]
    """

    multiple: int = 1  # A power of two.
    is_coarse: bool = False

    def up(self, size: int, limit: int) -> int:
        step = (
            max(self.multiple, 8, 2 ** size.bit_length() // 8) if self.is_coarse else self.multiple
        )
        return min(math.ceil(size / step) * step, limit)
