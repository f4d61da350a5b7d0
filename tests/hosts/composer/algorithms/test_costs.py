"""What weighting and the monitor add to a step: collectives, and waits for the device."""

from collections import Counter

import pytest
from composer import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from composer_masking import SkipMaskedTokens
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.support.batches import causal, with_loss_mask
from tests.support.marks import quick_only

# On an accelerator, each of these waits for the device.
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero")


class CountOperators(TorchDispatchMode, Callback):
    """Counts in the last step, between the two events given."""

    def __init__(self, start, end):
        super().__init__()
        self.events, self.counts, self.largest_message = (start, end), Counter(), 0

    def run_event(self, event, state, logger):
        if event.value == self.events[0]:
            self.counts.clear()
            self.largest_message = 0
            self.__enter__()
        elif event.value == self.events[1]:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.namespace, operator._opname] += 1
        if operator._opname == "allgather_":
            self.largest_message = max(self.largest_message, args[1][0].numel())
        return operator(*args, **(kwargs or {}))


def count_collectives(algorithms, microbatch_size):
    counter = CountOperators("before_dataloader", "batch_checkpoint")
    options = {
        "microbatch_size": microbatch_size,
        "monitor": any(algorithms),
        "max_duration": "3ba",
    }
    train("llama", [causal()] * 3, algorithms, callbacks=[counter], **options)
    total = sum(count for (space, _), count in counter.counts.items() if space == "c10d")
    return total, counter.largest_message


@pytest.mark.parametrize("microbatch_size", [1, 4])
def test_two_small_collectives_a_step_and_four_to_balance(two_ranks, microbatch_size):
    (stock, _), (unbalanced, largest_message), (balanced, _) = (
        two_ranks.run(count_collectives, algorithms, microbatch_size)[0]
        for algorithms in ([], [SkipMaskedTokens(balance_ranks=False)], exact(skip=True))
    )
    assert (unbalanced - stock, balanced - stock) == (2, 6)
    assert 0 < largest_message < 32


@pytest.mark.parametrize("model", ["mpt_untied", "lora_head", models.dict_loss_with_total])
@pytest.mark.parametrize("skip", quick_only([False, True], [True]))
def test_no_wait_for_the_device_in_any_microbatch(model, skip):
    def count_waits(algorithms):
        counter = CountOperators("before_train_batch", "after_train_batch")
        batches = [with_loss_mask(causal())] * 2
        # A catch leaves out nan_monitor, which waits in every microbatch by design.
        run = train(
            model, batches, algorithms, callbacks=[counter], microbatch_size=1, catch=KeyError
        )
        return sum(counter.counts["aten", name] for name in WAITS), len(run.shapes) // 2

    (stock, num_stock), (ours, num_ours) = count_waits([]), count_waits(exact(skip))
    assert num_ours >= 3
    assert ours <= 1 + (stock - 1) * num_ours / num_stock
