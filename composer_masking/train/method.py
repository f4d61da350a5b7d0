"""How `init` is asked to train. This imports nothing heavy."""

from collections.abc import Sequence
from typing import NamedTuple


class Method(NamedTuple):
    uses_lora: bool = False
    #: Whether the frozen weights are held in 4 bits.
    quantizes: bool = False
    #: With any, the run is GRPO.
    rewards: Sequence[str] = ()
    teacher: str | None = None
