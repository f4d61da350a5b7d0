"""What a cut is judged by. The unit is the work of one position in the model's body."""

from dataclasses import dataclass
from typing import Any

# Each microbatch adds up every gradient again. Under FSDP it also gathers every layer again, which
# on current GPUs takes about as long as running a few thousand positions through it.
MICROBATCH_PRICE = 16
SHARDED_MICROBATCH_PRICE = 2048


@dataclass(frozen=True)
class Costs:
    microbatch: int = MICROBATCH_PRICE
    #: One position attending to one other.
    attention: float = 0.0
    #: The memory that a second copy of a position's keys and values takes. Below 1.
    gathered_memory: float = 0.0

    @classmethod
    def of(cls, config: Any, *, is_sharded: bool) -> "Costs":
        """Estimates from a Hugging Face config, or from None. They never affect a gradient."""
        price = SHARDED_MICROBATCH_PRICE if is_sharded else MICROBATCH_PRICE

        def size(*names: str) -> int | None:
            values = (getattr(config, name, None) for name in names)
            return next((each for each in values if isinstance(each, int) and each > 0), None)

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
