"""From each rank's device batch to the microbatches that it will run: balance, cut, lay out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from composer_masking.plan.counts import Counts
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.joining import join
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.trainer.exchange import Delivery, Offer, exchange
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.ranks import together
from composer_masking.trainer.stages import Choice, Stages


def schedule(
    planner: Planner,
    stages: Stages,
    read: Callable[[Any], list[ExampleBatch]],
    batch: Any,
    microbatch_size: float,
    *,
    may_skip: bool = True,
    may_move: bool = True,
) -> Plan:
    """All ranks must call, with the same ``may_skip``. An error on any of them is raised on all."""
    state = planner.state

    def choose(source: ExampleBatch) -> Choice:
        choice = stages.choose(source, may_skip=may_skip)
        return replace(choice, layout=choice.layout.or_simpler(source, microbatch_size))

    def plan_for(sources: list[ExampleBatch], turns: int | None = None) -> Plan:
        return make_plan(
            sources,
            microbatch_size=microbatch_size,
            reduction=planner.weighting.reduction,
            turns=turns,
            **vars(choose(sources[0])),
        )

    if not (may_skip and stages.balances()):
        return planner.agree(lambda: plan_for(read(batch)))

    def make_offer() -> tuple[list[ExampleBatch], Offer]:
        loaded = read(batch)
        paths = stages.choose(loaded[0], may_skip=True).layout.paths(loaded[0])
        return loaded, Offer(loaded[0], paths if may_move else None)

    (loaded, offer), ranks = together(
        state, make_offer, lambda made: made[1].as_numbers(), Offer.NUMBERS
    )
    delivery = exchange(state, offer, ranks)

    def take_delivery() -> list[ExampleBatch]:
        if delivery.parts is None:
            return loaded
        if delivery.parts:
            return read(join(delivery.parts, planner.weighting.ignore_index))
        # Its own rows are running elsewhere, and serve here only to make a filler.
        idle = tuple(replace(each, is_needed=False) for each in offer.source.examples)
        return [replace(offer.source, examples=idle)]

    if not state.fsdp_enabled:
        return planner.agree(lambda: _as_loaded(plan_for(take_delivery()), loaded, delivery))

    # FSDP makes each microbatch last as long as the slowest rank's, so all should be of a size.
    def count_turns(sources: list[ExampleBatch]) -> list[float]:
        layout = choose(sources[0]).layout
        return [sum(len(layout.cut(source, microbatch_size)) for source in sources)]

    sources, ranks = together(state, take_delivery, count_turns, 1)
    turns = int(max(1, *(count for (count,) in ranks)))
    return planner.agree(lambda: _as_loaded(plan_for(sources, turns), loaded, delivery))


def _as_loaded(plan: Plan, loaded: list[ExampleBatch], delivery: Delivery) -> Plan:
    """A rank reports the counts of its loader's rows, wherever those run."""
    counts = Counts.total(example.counts for source in loaded for example in source.examples)
    return plan.among([replace(plan.ranks[0], counts=counts, bytes_sent=delivery.bytes_sent)])
