"""Count a step that Composer weights by itself. This never changes the step, or ends the run."""

from dataclasses import replace
from typing import Any

from composer import Event, State

from composer_masking.batches import by_name
from composer_masking.errors import describe_error
from composer_masking.masks import MaskRule, has_row_labels
from composer_masking.plan.counts import Counts, Unit
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.layouts.padded import AsGiven
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.cues import Script, after
from composer_masking.trainer.link import Attempt, TrainerLink, counts_one_token_type
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.ranks import retry_if_any_rank_is_out_of_memory

ONE_COUNT_FOR_ALL = (
    "the DataSpec's get_num_tokens_in_batch returns one number, so Composer takes every token for "
    "a loss-generating one; pass composer_masking.get_token_counts, which returns each type"
)


class Watcher:
    def __init__(self, state: State, link: TrainerLink, weighting: Weighting) -> None:
        self.state, self.link, self.weighting = state, link, weighting
        self.planner = Planner(state, link.model, weighting)
        self.notices = self.planner.notices

    def watch_step(self, attempt: Attempt) -> Any:
        return attempt.run(self._step(attempt.microbatches))

    def _step(self, pieces: list[Any]) -> Script:
        yield after(Event.BEFORE_TRAIN_BATCH)
        retry_if_any_rank_is_out_of_memory(self.state)
        try:
            self.planner.measure(lambda: pieces[0], self.link.data_spec.microbatch_transforms)
            self.link.plan = self.planner.agree(lambda: self._plan_locally(pieces))
        except Exception as error:
            self.link.plan = None
            self.notices.warn(
                "token_count_monitor logs nothing for a step that it cannot count: "
                + describe_error(error),
                topic="cannot count",
            )

    def _plan_locally(self, pieces: list[Any]) -> Plan:
        rule = self._rule(pieces[0])
        sources = [read_examples(piece, rule, self.weighting) for piece in pieces]
        plan = make_plan(sources, AsGiven(), 1)
        (tally,) = plan.ranks
        given = Counts.total(self._weights_given(source, rule) for source in sources)
        counts = replace(tally.counts, weight=given.weight, weight_squared=given.weight_squared)
        counts_prompts = counts.targets + len(plan.cut) * len(sources[0].examples) < counts.tokens
        if counts_one_token_type(self.link.data_spec) or (
            self.link.accumulates_on_tokens and counts_prompts and given.weight == counts.tokens
        ):
            self.notices.warn(ONE_COUNT_FOR_ALL)
        if any(map(self._loses_its_mask, sources)):
            self.notices.warn(
                "the batch has a loss_mask, and no algorithm applies it; unless the model's own "
                "loss does, add loss_token_weighting under algorithms"
            )
        return plan.among([replace(tally, counts=counts)])

    def _loses_its_mask(self, source: ExampleBatch) -> bool:
        named = by_name(source.batch, self.weighting.target_key)
        if named.get("loss_mask") is None:
            return False
        unweighted = self._rule(source.batch).weights({**named, "loss_mask": None})
        return not source.weights.equal(unweighted.cpu().double())

    def _rule(self, batch: Any) -> MaskRule:
        adapter, weighting = self.planner.adapter, self.weighting
        is_per_row = has_row_labels(by_name(batch, weighting.target_key))
        if not is_per_row and adapter.shifts(weighting) is None:
            self.notices.warn(
                f"cannot tell whether {adapter.name} shifts its labels, so tokens are counted as "
                "for a causal model; set shift_labels in token_count_monitor"
            )
            weighting = replace(weighting, shift_labels=True)
        return adapter.rule(weighting, batch)

    def _weights_given(self, source: ExampleBatch, rule: MaskRule) -> Counts:
        """Composer gives the microbatch a share, and the model spreads it evenly over every label
        that is not ignored, whatever the masks say."""
        data_spec = self.link.data_spec
        share: float
        if self.link.accumulates_on_tokens:
            share = data_spec.get_num_tokens_in_batch(source.batch, token_type=Unit.TARGETS.value)
        else:
            share = data_spec.get_num_samples_in_batch(source.batch)
        labels = by_name(source.batch, self.weighting.target_key)["labels"]
        labels = labels.reshape(len(labels), -1)[:, int(source.shifts) :]
        num_scored = int((labels != rule.ignore_index).sum())
        if not num_scored:
            return Counts()
        return Counts(weight=float(share), weight_squared=float(share) ** 2 / num_scored)
