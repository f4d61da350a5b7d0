"""Which stages of skipping are exact for this run. The others are turned off, with a reason."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from composer_masking.config import SkipOptions, Stage, WeightingOptions
from composer_masking.engine.host import Host
from composer_masking.engine.runner import ModelRunner
from composer_masking.heads.base import DenseHead, Head
from composer_masking.heads.chunked import ChunkedHead
from composer_masking.heads.sparse import MergedHead, SparseHead
from composer_masking.masks import DECODER_KEYS
from composer_masking.models.driver import ModelDriver
from composer_masking.models.records import BOTH_SIDES, FLAT
from composer_masking.models.switches import has_dropout
from composer_masking.plan.columns import ENCODER_KEYS
from composer_masking.plan.costs import Budget, Costs, Rounding
from composer_masking.plan.deduplicated import Deduplicated
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import AsGiven, Layout, Microbatch, Padded
from composer_masking.plan.trimmed import WIDTH_MULTIPLE, Trimmed

KNOWN_INPUTS = ENCODER_KEYS | {"labels", *DECODER_KEYS}


@dataclass(frozen=True)
class Choice:
    """How to run one batch."""

    layout: Layout
    #: The head gathers the targets' positions in multiples of this. With None it runs on all.
    gather_multiple: int | None
    #: Whether the head may compute the logits of a few targets at a time.
    may_chunk: bool


class Stages:
    """Chooses each batch's layout, and each microbatch's head.

    Reasons that hold for a whole run are looked for once, and those of a batch in each step.
    ``runners`` has the model's own, then those of any frozen models.
    """

    def __init__(
        self,
        host: Host,
        driver: ModelDriver,
        weighting: WeightingOptions,
        skipping: SkipOptions,
        runners: Sequence[ModelRunner],
    ) -> None:
        self._host, self._driver, self._runners = host, driver, runners
        self._weighting, self.wanted = weighting, skipping
        self._allowed: dict[str, bool] = {}
        self._keeps_every_logit = False
        #: For each stage that has been off, the latest reason.
        self.reasons: dict[str, str] = {}
        #: The stages that the latest choice has on.
        self.in_use: tuple[str, ...] = ()

    @property
    def costs(self) -> Costs:
        host, facts = self._host, self._driver.facts
        config, is_on_cpu = facts and facts.layer_config, host.device.type == "cpu"
        return Costs.of(config, is_sharded=host.is_sharded, is_on_cpu=is_on_cpu)

    def choose(self, sources: Sequence[ExampleBatch], budget: Budget, *, may_skip: bool) -> Choice:
        """Choose for all the pieces of a batch."""
        host, wanted, source = self._host, self.wanted, sources[0]
        multiple, trims = host.positions_multiple, self.trims(sources)
        gathers = self.gathers() and self._allows("sparse_logits", self._batch_reasons(sources, 1))
        chunks = gathers and may_skip and self.chunks()
        if chunks and self._driver.needs_labels(source.batch):
            reason = "the model needs its labels, as the batch has no decoder_input_ids"
            chunks = self._allows("chunk_logits", [reason])
        # What the model is passed, such as a batch's images, need not come one to a row.
        stays_whole = any(map(self.unknown_inputs, sources)) and all(
            len(each.examples) <= budget.rows_of(each) for each in sources
        )
        layout: Layout = AsGiven() if host.cuts_batches or stays_whole else Padded(multiple)
        if trims and may_skip:
            layout = self._cheapest_layout(sources, budget, gathers)
        if isinstance(layout, Flat):
            keeps_keys = wanted.keep_keys and self._run_allows("keep_keys")
            holds_logits = not (chunks or self._merges_logits())
            layout = replace(layout, keeps_keys=keeps_keys, holds_logits=holds_logits)
        is_on = {
            "trim_padding": trims and may_skip,
            "sparse_logits": gathers and may_skip,
            "remove_padding": isinstance(layout, Flat | Deduplicated),
            "share_prefixes": isinstance(layout, Flat | Deduplicated) and layout.shares_prefixes,
            "keep_keys": isinstance(layout, Flat) and layout.keeps_keys,
            "chunk_logits": chunks,
            "balance_ranks": trims and may_skip and len(sources) == 1 and self.balances(),
        }
        self.in_use = tuple(stage for stage in is_on if is_on[stage])
        return Choice(layout, multiple if gathers and may_skip else None, chunks)

    def trims(self, sources: Sequence[ExampleBatch]) -> bool:
        """Return whether these examples may be regrouped, and run at another width."""
        reasons = [*self._batch_reasons(sources, self._host.positions_multiple)]
        reasons += self.rope_reasons(sources)
        return self.may_trim(sources[0].shifts) and self._allows("trim_padding", reasons)

    def rope_reasons(self, sources: Sequence[ExampleBatch]) -> list[str]:
        """Return a reason for each model whose RoPE these rows are wide enough to rescale."""

        def width(source: ExampleBatch) -> int:
            positions = source.batch.get("position_ids")
            return source.widths[0] if positions is None else int(positions.max()) + 1

        facts = (runner.driver.facts for runner in self._runners)
        return [
            f"{each.rope_threshold[0]} RoPE changes with the width of a batch past "
            f"{each.rope_threshold[1]:,}"
            for each in facts
            if each and each.rope_threshold and not each.is_within_rope(max(map(width, sources)))
        ]

    def may_trim(self, shifts: bool) -> bool:
        """Return whether the models and the host allow ``trim_padding``."""
        return (
            self.wanted.trim_padding
            and self._run_allows("trim_padding", shifts=shifts)
            and all(
                self._allows("trim_padding", _in(runner, runner.late_obstacles("trim_padding")))
                for runner in self._runners
            )
        )

    def gathers(self) -> bool:
        """Return whether the model and the host allow ``sparse_logits``."""
        return (
            self.wanted.sparse_logits
            and self._run_allows("sparse_logits")
            and self._allows("sparse_logits", self._runners[0].late_obstacles("sparse_logits"))
        )

    def chunks(self) -> bool:
        """Return whether the model and the host allow ``chunk_logits``."""
        return (
            self.gathers()
            and self.wanted.chunk_logits
            and self._run_allows("chunk_logits")
            and self._allows("chunk_logits", self._runners[0].hooks.hooks_on_the_logits())
        )

    def cuts_rows(self) -> bool:
        """Return whether the models and the host allow a cut inside an example."""
        is_wanted = self.wanted.remove_padding and self.wanted.keep_keys
        return (
            is_wanted
            and self._driver.layout_without_padding is Flat
            and self.may_trim(shifts=True)
            and self.gathers()
            and self._run_allows("remove_padding")
            and self._run_allows("keep_keys")
        )

    def unpacks(self) -> bool:
        """Return whether documents that the model keeps apart may run flat, each as an example."""
        if self._driver.layout_without_padding is not Flat:
            return False
        if self._driver.facts and self._driver.facts.mixers:
            return True  # The model's own mixers would carry one document into the next.
        is_wanted = self.wanted.remove_padding and self.wanted.sparse_logits
        is_possible = is_wanted and self._runners[0].keeps_documents_apart
        return bool(is_possible) and self._run_allows("remove_padding")

    def unknown_inputs(self, source: ExampleBatch) -> list[str]:
        """Return the keys of a batch that a model reads, and that no layout knows how to cut."""
        batch = source.batch if isinstance(source.batch, Mapping) else {}
        drivers = [self._driver, *(runner.driver for runner in self._runners[1:])]
        keys = {key for driver in drivers for key in driver.reaching_the_model(batch)}
        return sorted(key for key in keys - KNOWN_INPUTS if batch[key] is not None)

    @property
    def ruled_out(self) -> Any:
        """What passes have shown against skipping. If a pass changes this, its result is void."""
        return [runner.modified_parts for runner in self._runners], self._allowed.get("keep_keys")

    def rescan(self) -> None:
        """Look at the models again, whose owner may have changed them or added hooks."""
        for runner in self._runners if self.wanted.skips else ():
            runner.rescan()
        self.watch_hooks()

    def watch_hooks(self) -> None:
        for runner in self._runners if self.wanted.skips else ():
            runner.hooks.watch_new_hooks()

    def reconsider(self) -> None:
        """Look again for reasons against the stages that are on, after a start-up check."""
        self._allowed = {stage: False for stage, is_on in self._allowed.items() if not is_on}

    def balances(self) -> bool:
        """Return whether rows may move between ranks. Every rank gets the same answer."""
        is_wanted = self.wanted.balance_ranks and self.wanted.trim_padding
        # A loss of the user's own may look its rows up in something that only their rank has.
        is_possible = self._host.ranks.size > 1 and not self._driver.has_own_loss
        return is_wanted and is_possible and self._run_allows("balance_ranks")

    def head(self, runner: ModelRunner, microbatch: Microbatch) -> Head:
        """Return the cheapest head for a microbatch. Its plan knows the trained model's limits."""

        def allows(stage: Stage) -> bool:
            if runner.role is None:
                return True
            name = f"the {runner.role}'s {stage}"
            if name not in self._allowed:
                self._allowed[name] = self._allows(name, _in(runner, runner.obstacles(stage)))
            late = runner.late_obstacles(stage) if stage == "sparse_logits" else ()
            return self._allowed[name] and self._allows(name, _in(runner, late))

        is_dense = microbatch.gathered_positions is None
        if is_dense and not microbatch.may_chunk:
            return DenseHead()
        if not allows("sparse_logits"):
            return DenseHead()
        may_chunk = microbatch.may_chunk and allows("chunk_logits")
        if may_chunk and runner.gains_by_chunking(microbatch):
            return runner.head(ChunkedHead)
        if microbatch.merged_positions and not may_chunk:
            return runner.head(MergedHead)
        return DenseHead() if is_dense else runner.head(SparseHead)

    def turn_off(self, stage: Stage, reason: str) -> None:
        self._allowed[stage] = self._allows(stage, [reason])

    def keep_every_logit(self, reason: str) -> None:
        """Have the model compute its own loss, from one row of logits for each target."""
        self._keeps_every_logit = True
        if self.wanted.chunk_logits:
            self.turn_off("chunk_logits", reason)

    def _cheapest_layout(
        self, sources: Sequence[ExampleBatch], budget: Budget, gathers: bool
    ) -> Layout:
        """Return the cheapest layout for models that may all be trimmed."""
        host, kind = self._host, self._driver.layout_without_padding
        drivers = [runner.driver for runner in self._runners]
        is_compiled = any(runner.is_compiled for runner in self._runners)
        rounding = Rounding(host.positions_multiple, is_compiled, budget.positions)
        costs = self.costs
        if sources[0].needs_every_token:  # One more microbatch may take a pass to count experts.
            costs = replace(costs, enough=math.inf)
        trimmed = Trimmed(
            trims_left=all(map(_trims_left, drivers)),
            rounding=replace(rounding, multiple=max(WIDTH_MULTIPLE, rounding.multiple)),
            costs=costs,
        )
        is_wanted = self.wanted.remove_padding and gathers and kind and sources[0].shifts
        if not (is_wanted and self._run_allows("remove_padding")):
            return trimmed
        if not all(driver.can_rearrange(source) for driver in drivers for source in sources):
            return trimmed
        if kind is Deduplicated:
            # Copies of a position would differ after any dropout between the shared layers.
            drops = any(has_dropout(driver.model, driver.positionwise) for driver in drivers)
            if is_compiled or drops:
                return trimmed
            return Deduplicated(False, trimmed.rounding, costs, self.wanted.share_prefixes)
        is_relative = all(each.facts and each.facts.has_relative_positions for each in drivers)
        spares = any(driver.facts and driver.facts.holds_scores for driver in drivers)
        return Flat(
            trimmed, self.wanted.share_prefixes, is_relative, rounding, spares_scores=spares
        )

    def _merges_logits(self) -> bool:
        """Return whether the targets of a shared position may share one row of logits."""
        driver, is_watched = self._driver, any(self._runners[0].hooks.hooks_on_the_logits())
        has_outputs = driver.facts is not None and driver.facts.returns_a_mapping
        is_plain = driver.is_cross_entropy and has_outputs
        return is_plain and not (is_watched or self._keeps_every_logit)

    def _run_allows(self, stage: Stage, *, shifts: bool = True) -> bool:
        if stage not in self._allowed:
            self._allowed[stage] = self._allows(stage, self._obstacles(stage, shifts))
        return self._allowed[stage]

    def _obstacles(self, stage: Stage, shifts: bool) -> Iterator[str]:
        """Yield the reasons against a stage that hold for the whole run."""
        driver, runners = self._driver, self._runners
        changes_terms = self._weighting.terms.keys() - driver.known_terms.keys()
        if stage in ("remove_padding", "chunk_logits") and changes_terms:
            yield "terms changes what the model's loss is a mean over"
        if stage == "trim_padding":
            yield from driver.needs_of_stock_microbatches()
        # All models run the same layout, and each has a head of its own.
        is_of_the_head = stage in ("sparse_logits", "chunk_logits")
        for runner in () if stage == "balance_ranks" else runners[: 1 if is_of_the_head else None]:
            layout = runner.driver.layout_without_padding
            if stage == "remove_padding" and layout is not driver.layout_without_padding:
                yield f"the {runner.role} cannot run the same layout"
            yield from _in(runner, runner.obstacles(stage, shifts=shifts))
        yield from self._host.obstacles(stage, driver)

    def _allows(self, stage: str, reasons: Iterable[str]) -> bool:
        reason = next(iter(reasons), None)
        if reason is not None:
            self.reasons[stage] = reason
            self._host.warn_of_speed(f"{stage} is off, because {reason}", topic=stage)
        return reason is None

    def _batch_reasons(self, sources: Sequence[ExampleBatch], width_multiple: int) -> Iterator[str]:
        if sources[0].has_row_labels:
            yield "each row has one label, which may depend on any position"
        for source in sources:
            yield from (f"the model is passed {key!r}" for key in self.unknown_inputs(source))
        if any(width % width_multiple for source in sources for width in source.widths):
            yield f"fp8 needs the loader's width to be a multiple of {width_multiple}"


def _trims_left(driver: ModelDriver) -> bool:
    takes_positions = driver.family.trimming in (BOTH_SIDES, FLAT)
    return takes_positions and driver.facts is not None and driver.facts.ignores_left_padding


def _in(runner: ModelRunner, reasons: Iterable[str]) -> Iterator[str]:
    return (f"in the {runner.role} {why}" if runner.role else why for why in reasons)
