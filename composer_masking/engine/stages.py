"""Which stages of skipping are exact for this run. The others are turned off, with a reason."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from composer_masking.config import SkipOptions, WeightingOptions
from composer_masking.engine.host import Host
from composer_masking.engine.runner import ModelRunner
from composer_masking.families.adapter import Adapter
from composer_masking.families.records import BOTH_SIDES, FLAT
from composer_masking.heads.base import DenseHead, Head
from composer_masking.masks import DECODER_KEYS
from composer_masking.plan.costs import Budget, Costs, Rounding
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import AsGiven, Layout, Microbatch, Padded
from composer_masking.plan.packed import Packed
from composer_masking.plan.rows import ENCODER_KEYS
from composer_masking.plan.trimmed import WIDTH_MULTIPLE, Trimmed

KNOWN_INPUTS = ENCODER_KEYS | {"labels", *DECODER_KEYS}


@dataclass(frozen=True)
class Choice:
    """How to run one batch. The last two are as ``make_plan`` takes them."""

    layout: Layout
    gather_multiple: int | None
    may_chunk: bool


class Stages:
    """Chooses each batch's layout, and each microbatch's head.

    Reasons that hold for a whole run are looked for once, and those of a batch in each step.
    ``runners`` has the model's own, then those of any frozen models.
    """

    def __init__(
        self,
        host: Host,
        adapter: Adapter,
        weighting: WeightingOptions,
        skipping: SkipOptions,
        runners: Sequence[ModelRunner],
    ) -> None:
        self._host, self._adapter, self._runners = host, adapter, runners
        self._weighting, self._skipping = weighting, skipping
        self._allowed: dict[str, bool] = {}
        self._keeps_every_logit = False
        #: For each stage that has been off, the latest reason.
        self.reasons: dict[str, str] = {}
        #: The stages that the latest choice has on.
        self.in_use: tuple[str, ...] = ()

    def choose(self, sources: Sequence[ExampleBatch], budget: Budget, *, may_skip: bool) -> Choice:
        """Choose for all the pieces of a batch."""
        host, wanted, runners, source = self._host, self._skipping, self._runners, sources[0]
        multiple, trims = host.positions_multiple, self.trims(sources)
        gathers = self.gathers() and self._allows("sparse_logits", self._batch_reasons(sources, 1))
        chunks = (
            gathers
            and may_skip
            and self.chunks()
            and self._allows("chunk_logits", self._missing_inputs(source))
        )
        # What the model is passed, such as a batch's images, need not come one to a row.
        stays_whole = any(map(self.unknown_inputs, sources)) and all(
            len(each.examples) <= budget.rows_of(each) for each in sources
        )
        layout: Layout = AsGiven() if host.cuts_batches or stays_whole else Padded(multiple)
        if trims and may_skip:
            is_compiled = any(runner.is_compiled for runner in runners)
            layout = cheapest_layout(
                source,
                [runner.adapter for runner in runners],
                wanted,
                Rounding(multiple, is_compiled, budget.positions),
                lambda: gathers and self._removes_padding(sources[1:]),
                is_sharded=host.is_sharded,
                is_on_cpu=host.device.type == "cpu",
            )
        if isinstance(layout, Flat):
            keeps_keys = wanted.keep_keys and self._run_allows("keep_keys", self._why_not_keep())
            holds_logits = not (chunks or self._merges_logits())
            layout = replace(layout, keeps_keys=keeps_keys, holds_logits=holds_logits)
        is_on = {
            "trim_padding": trims and may_skip,
            "sparse_logits": gathers and may_skip,
            "remove_padding": isinstance(layout, Flat | Packed),
            "share_prefixes": isinstance(layout, Flat) and layout.shares_prefixes,
            "keep_keys": isinstance(layout, Flat) and layout.keeps_keys,
            "chunk_logits": chunks,
            "balance_ranks": trims and may_skip and len(sources) == 1 and self.balances(),
        }
        self.in_use = tuple(stage for stage in is_on if is_on[stage])
        return Choice(layout, multiple if gathers and may_skip else None, chunks)

    def trims(self, sources: Sequence[ExampleBatch]) -> bool:
        """Return whether these examples may be regrouped, and run at another width."""
        reasons = self._batch_reasons(sources, self._host.positions_multiple)
        return self.may_trim(sources[0].shifts) and self._allows("trim_padding", reasons)

    def may_trim(self, shifts: bool) -> bool:
        """Return whether the models allow that. The next two say the same of the head's stages."""
        return (
            self._skipping.trim_padding
            and self._run_allows("trim_padding", self._why_not_trim(shifts))
            and all(
                self._allows("trim_padding", _in(runner, runner.found_at_run_time("trim_padding")))
                for runner in self._runners
            )
        )

    def gathers(self) -> bool:
        return (
            self._skipping.sparse_logits
            and self._run_allows("sparse_logits", self._adapter.why_not_gather())
            and self._allows("sparse_logits", self._runners[0].found_at_run_time("sparse_logits"))
        )

    def chunks(self) -> bool:
        return (
            self.gathers()
            and self._skipping.chunk_logits
            and self._run_allows("chunk_logits", self._why_not_chunk())
            and self._allows("chunk_logits", self._runners[0].hooks.hooks_on_the_logits())
        )

    def unpacks(self) -> bool:
        """Return whether documents that the model keeps apart may run flat, each as an example."""
        is_wanted = self._skipping.remove_padding and self._skipping.sparse_logits
        is_possible = (
            self._adapter.layout_without_padding and self._runners[0].keeps_documents_apart
        )
        return bool(is_wanted and is_possible) and self._removes_padding([])

    def unknown_inputs(self, source: ExampleBatch) -> list[str]:
        """Return the keys of a batch that a model reads, and that no layout knows how to cut."""
        batch = source.batch if isinstance(source.batch, Mapping) else {}
        adapters = [self._adapter, *(runner.adapter for runner in self._runners[1:])]
        keys = {key for adapter in adapters for key in adapter.reaching_the_model(batch)}
        return sorted(key for key in keys - KNOWN_INPUTS if batch[key] is not None)

    def reconsider(self) -> None:
        """Look again for reasons against the stages that are on, after a start-up check."""
        self._allowed = {stage: False for stage, is_on in self._allowed.items() if not is_on}

    def balances(self) -> bool:
        """Return whether rows may move between ranks. Every rank gets the same answer."""
        is_wanted = self._skipping.balance_ranks and self._skipping.trim_padding
        # A loss of the user's own may look its rows up in something that only their rank has.
        is_possible = self._host.ranks.size > 1 and not self._adapter.has_own_loss
        return is_wanted and is_possible and self._run_allows("balance_ranks", ())

    def head(self, runner: ModelRunner, microbatch: Microbatch) -> Head:
        """Return the cheapest head for a microbatch. Its plan knows the trained model's limits."""

        def allows(stage: str, reasons: Iterable[str]) -> bool:
            if runner.role is None:
                return True
            name = f"the {runner.role}'s {stage}"
            if name not in self._allowed:
                self._allowed[name] = self._allows(name, _in(runner, reasons))
            late = runner.found_at_run_time(stage) if stage == "sparse_logits" else ()
            return self._allowed[name] and self._allows(name, _in(runner, late))

        is_dense = microbatch.gathered_positions is None
        if is_dense and not microbatch.may_chunk:
            return DenseHead()
        if not allows("sparse_logits", runner.adapter.why_not_gather()):
            return DenseHead()
        may_chunk = microbatch.may_chunk and allows("chunk_logits", runner.why_not_chunk())
        if may_chunk and runner.gains_by_chunking(microbatch):
            return runner.chunked_head
        if microbatch.merged_positions and not may_chunk:
            return runner.merged_head
        return DenseHead() if is_dense else runner.sparse_head

    def turn_off(self, stage: str, reason: str) -> None:
        self._allowed[stage] = self._allows(stage, [reason])

    def keep_every_logit(self, reason: str) -> None:
        """Have the model compute its own loss, from one row of logits for each target."""
        self._keeps_every_logit = True
        if self._skipping.chunk_logits:
            self.turn_off("chunk_logits", reason)

    def _merges_logits(self) -> bool:
        """Return whether the targets of a shared position may share one row of logits."""
        adapter, is_watched = self._adapter, any(self._runners[0].hooks.hooks_on_the_logits())
        has_outputs = adapter.transformer is not None and adapter.transformer.returns_a_mapping
        is_plain = adapter.is_cross_entropy and has_outputs
        return is_plain and not (is_watched or self._keeps_every_logit)

    def _removes_padding(self, sources: Sequence[ExampleBatch]) -> bool:
        is_allowed = self._run_allows("remove_padding", self._why_not_remove_padding())
        return is_allowed and all(map(self._adapter.can_rearrange, sources))

    def _run_allows(self, stage: str, reasons: Iterable[str]) -> bool:
        if stage not in self._allowed:
            of_the_host = self._host.unsupported_reasons(stage, self._adapter)
            self._allowed[stage] = self._allows(stage, chain(reasons, of_the_host))
        return self._allowed[stage]

    def _allows(self, stage: str, reasons: Iterable[str]) -> bool:
        reason = next(iter(reasons), None)
        if reason is not None:
            self.reasons[stage] = reason
            self._host.warn(
                f"skip_masked_tokens: {stage} is off, because {reason}. That costs only speed.",
                topic=stage,
            )
        return reason is None

    def _batch_reasons(self, sources: Sequence[ExampleBatch], width_multiple: int) -> Iterator[str]:
        if sources[0].has_row_labels:
            yield "each row has one label, which may depend on any position"
        for source in sources:
            yield from (f"the model is passed {key!r}" for key in self.unknown_inputs(source))
        if any(width % width_multiple for source in sources for width in source.widths):
            yield f"fp8 needs the loader's width to be a multiple of {width_multiple}"

    def _missing_inputs(self, source: ExampleBatch) -> Iterator[str]:
        if self._adapter.has_decoder and not set(DECODER_KEYS[1:]) & source.batch.keys():
            yield "the model needs its labels, as the batch has no decoder_input_ids"

    def _why_not_trim(self, shifts: bool) -> Iterator[str]:
        yield from self._adapter.why_not_regroup()
        for runner in self._runners:
            yield from _in(runner, runner.adapter.why_not_trim(shifts=shifts))

    def _why_not_remove_padding(self) -> Iterator[str]:
        yield from self._changed_terms()
        for runner in self._runners:
            if runner.adapter.layout_without_padding is not self._adapter.layout_without_padding:
                yield f"the {runner.role} cannot run the same layout"
            yield from _in(runner, runner.why_not_remove_padding())

    def _why_not_keep(self) -> Iterator[str]:
        for runner in self._runners:
            yield from _in(runner, runner.why_not_keep_keys())

    def _why_not_chunk(self) -> Iterator[str]:
        yield from self._changed_terms()
        yield from self._runners[0].why_not_chunk()

    def _changed_terms(self) -> Iterator[str]:
        if self._weighting.terms.keys() - self._adapter.known_terms.keys():
            yield "terms changes what the model's loss is a mean over"


def cheapest_layout(
    source: ExampleBatch,
    adapters: Sequence[Adapter],
    skipping: SkipOptions,
    rounding: Rounding,
    may_remove_padding: Callable[[], bool],
    *,
    is_sharded: bool,
    is_on_cpu: bool = False,
) -> Layout:
    """Return the cheapest layout for models that may all be trimmed. The trained one is first.

    ``may_remove_padding`` is asked only if that model has such a layout, as it may warn.
    """
    transformer, kind = adapters[0].transformer, adapters[0].layout_without_padding
    trimmed = Trimmed(
        trims_left=all(adapter.family.trimming in (BOTH_SIDES, FLAT) for adapter in adapters),
        rounding=replace(rounding, multiple=max(WIDTH_MULTIPLE, rounding.multiple)),
        costs=Costs.of(
            transformer and transformer.layer_config, is_sharded=is_sharded, is_on_cpu=is_on_cpu
        ),
    )
    is_allowed = skipping.remove_padding and source.shifts and kind and may_remove_padding()
    if not (is_allowed and all(adapter.can_rearrange(source) for adapter in adapters)):
        return trimmed
    if kind is Packed:
        return Packed(trimmed)
    is_relative = all(adapter.family.has_relative_positions for adapter in adapters)
    flat = Flat(trimmed, skipping.share_prefixes, is_relative, rounding, skipping.keep_keys)
    transformers = filter(None, (adapter.transformer for adapter in adapters))
    return replace(flat, spares_scores=any(each.holds_scores for each in transformers))


def _in(runner: ModelRunner, reasons: Iterable[str]) -> Iterator[str]:
    return (f"in the {runner.role} {why}" if runner.role else why for why in reasons)
