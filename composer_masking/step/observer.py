"""Count a step that Composer weights by itself, without changing it."""

import warnings
from typing import Any

from composer import State

from composer_masking.masks import Batch, MaskRule, require_mapping
from composer_masking.step.attach import TrainerLink
from composer_masking.step.exchange import count_over_ranks
from composer_masking.step.family import ModelFamily
from composer_masking.step.options import StepOptions
from composer_masking.step.record import BASE_COUNTS, TARGETS, WEIGHT, WEIGHT_SQUARED, Microbatch
from composer_masking.step.replicas import fingerprint
from composer_masking.step.targets import count_rows


class StepObserver:
    def __init__(self, state: State, options: StepOptions) -> None:
        self.state = state
        self.link = TrainerLink.of(state)
        family = ModelFamily(self.link.model)
        if options.shift_labels is None and family.shifts is None:
            warnings.warn(
                f"cannot tell whether {type(family.model).__name__} shifts its labels, so tokens "
                "are counted as for a causal model; set shift_labels in token_count_monitor",
                stacklevel=2,
            )
            options = StepOptions(shift_labels=True, ignore_index=options.ignore_index)
        self.rule: MaskRule = family.build_rule(options)
        self._user_spec = self.link.data_spec
        self.link.replace_data_spec(split_batch=self._split_batch)

    def _split_batch(self, batch: Any, microbatch_size: int) -> Any:
        pieces, microbatches, error = [], [], None
        try:
            require_mapping(batch)
            pieces = list(self._user_spec.split_batch(batch, microbatch_size))
            microbatches = [self._measure(piece) for piece in pieces]
        except Exception as counting_error:
            error = counting_error
        counts = {key: sum(each.counts[key] for each in microbatches) for key in BASE_COUNTS}
        self.link.record = count_over_ranks(
            microbatches, None, counts, [], self.state.device, error, fingerprint(self.state, batch)
        )
        return pieces

    def _measure(self, batch: Batch) -> Microbatch:
        counted = count_rows(batch, self.rule, self.rule.weights(batch))
        counts = counted.counts(range(counted.num_rows))
        # Composer gives the microbatch a share, and the model spreads it evenly over every label
        # that is not ignored, whatever the masks say.
        share: float
        if self.link.accumulates_on_tokens:
            share = float(self._user_spec.get_num_tokens_in_batch(batch, token_type=TARGETS))
        else:
            share = self._user_spec.get_num_samples_in_batch(batch)
        labels = batch["labels"][:, int(counted.shifts) :]
        num_scored = int((labels != self.rule.ignore_index).sum())
        counts[WEIGHT] = share if num_scored else 0.0
        counts[WEIGHT_SQUARED] = share**2 / num_scored if num_scored else 0.0
        return Microbatch(
            batch=batch,
            weights=counted.weights,
            counts=counts,
            shifts=counted.shifts,
            body_positions=sum(mask.numel() for mask in counted.real),
        )
