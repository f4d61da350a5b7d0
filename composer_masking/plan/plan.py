"""A step's microbatches on this rank, and its counts over all ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from composer_masking.batches import by_name, with_values
from composer_masking.config import CustomMask, MeanOver, Unit
from composer_masking.counting import Counts
from composer_masking.errors import MaskingError
from composer_masking.plan.columns import take_rows
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layout import AsGiven, Contents, Examples, Layout, Microbatch, Outline

# Up to this many positions per target, gathering them would cost more than it saves.
DENSE_HEAD_RATIO = 1.05


@dataclass(frozen=True)
class RankStats:
    """What one rank tells the others about its step. The defaults are those of an idle rank."""

    counts: Counts = Counts()
    microbatches: float = 0
    empty_microbatches: float = 0
    fewest_targets: float = math.inf
    most_targets: float = 0
    lightest_weight: float = math.inf
    heaviest_weight: float = 0
    body_positions: float = 0
    head_positions: float = 0
    filler_body_positions: float = 0
    filler_head_positions: float = 0
    shared_positions: float = 0
    kept_positions: float = 0
    width: float = 0  # Of the loader's batch.
    bytes_sent: float = 0  # To other ranks, in balancing.
    fingerprint: float = 0  # Equal on ranks that hold the same rows, where that is asked.
    sources: float = 0  # The batches that it cuts apart, or 0 if balancing has dealt it others.
    has_another_model: float = False  # Whether the model has changed since its start-up check.

    @classmethod
    def of(
        cls,
        sources: Sequence[ExampleBatch],
        microbatches: Sequence[Outline],
        filler: Outline | None,
    ) -> "RankStats":
        targets = [microbatch.num_targets for microbatch in microbatches]
        weights = [source.weights.numpy() for source in sources if any(targets)]
        return cls(
            counts=Counts.total(source.counts for source in sources),
            width=sources[0].widths[0],
            sources=len(sources),
            microbatches=len(microbatches),
            empty_microbatches=targets.count(0),
            fewest_targets=min(targets, default=math.inf),
            most_targets=max(targets, default=0),
            lightest_weight=min(
                (float(each.min(where=each != 0, initial=math.inf)) for each in weights),
                default=math.inf,
            ),
            heaviest_weight=max((float(each.max()) for each in weights), default=0),
            body_positions=sum(
                each.body_positions - each.copied_positions for each in microbatches
            ),
            head_positions=sum(microbatch.head_positions for microbatch in microbatches),
            shared_positions=sum(microbatch.shared_positions for microbatch in microbatches),
            kept_positions=sum(each.body_positions for each in microbatches if each.is_kept),
            filler_body_positions=filler.body_positions if filler else 0,
            filler_head_positions=filler.head_positions if filler else 0,
        )

    @classmethod
    def from_numbers(cls, numbers: list[float], masks: list[CustomMask]) -> "RankStats":
        split = len(Counts().as_numbers(masks))
        return cls(Counts.from_numbers(numbers[:split], masks), *numbers[split:])

    def as_numbers(self, masks: list[CustomMask]) -> list[float]:
        _, *rest = vars(self).values()
        return [*self.counts.as_numbers(masks), *rest]


@dataclass(frozen=True)
class Microbatches(Sequence[Microbatch]):
    """Microbatches that are built whenever they are read, so that a plan holds no tensors."""

    outlines: Sequence[Outline]

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.outlines[index]
        return Microbatches(chosen) if isinstance(index, slice) else chosen.build()

    def __iter__(self) -> Iterator[Microbatch]:
        return map(Outline.build, self.outlines)


@dataclass(frozen=True)
class Plan:
    """A step's microbatches on this rank, and every rank's counts, those of replicas included."""

    sources: Sequence[ExampleBatch]
    outlines: tuple[Outline, ...]
    #: A microbatch without targets, which a rank with too few repeats to keep in step.
    filler: Outline | None
    ranks: tuple[RankStats, ...]
    reduction: str
    reorders_rows: bool = False
    extra_fillers: int = 0
    #: Under FSDP, how many passes for keys each rank makes before each microbatch.
    num_key_passes: tuple[int, ...] = ()
    #: Whether balancing has dealt this rank's rows anew, so that ``sources`` is not its own batch.
    has_arrivals: bool = False
    #: The positions of all ranks that have run once before, for a loss over groups that are split.
    scored_positions: int = 0
    #: How many groups of rows, over all ranks, each have a router loss.
    router_groups: int = 0

    def among(self, ranks: Sequence[RankStats]) -> "Plan":
        """Return this plan with the statistics of all ranks."""
        return replace(self, ranks=tuple(ranks))

    @property
    def cut(self) -> Microbatches:
        return Microbatches(self.outlines)

    @property
    def microbatches(self) -> Microbatches:
        """The cut and its fillers. FSDP and some DDP strategies hang on unequal numbers."""
        if self.filler is None:
            return self.cut
        num_fillers = self.num_microbatches - len(self.outlines)
        return Microbatches(self.outlines + (self.filler,) * num_fillers)

    @cached_property
    def key_passes(self) -> list[Microbatches]:
        """For each microbatch, the kept ones whose keys are computed just before it."""
        passes: list[list[Outline]] = [[] for _ in range(self.num_microbatches)]
        for index, outline in reversed(list(enumerate(self.outlines))):
            if outline.tree is not None and outline.is_kept:
                passes[index - outline.tree.num_readers].append(outline)
        for before, count in zip(passes, self.num_key_passes, strict=False):
            assert self.filler is not None
            before += [self.filler] * (count - len(before))
        return list(map(Microbatches, passes))

    @property
    def in_forward_order(self) -> Microbatches:
        """The cut in the order for inference, where a kept microbatch precedes its readers."""
        order = []
        for before, outline in zip(self.key_passes, self.outlines, strict=False):
            order += [each for each in before.outlines if each.is_kept]
            order += [] if outline.is_kept else [outline]
        return Microbatches(order)

    @cached_property
    def num_microbatches(self) -> int:
        return max(1, *(int(rank.microbatches) for rank in self.ranks)) + self.extra_fillers

    @property
    def keeps_groups_whole(self) -> bool:
        """Whether all tokens of each of the ``router_groups`` are in one microbatch."""
        if self.router_groups == 1:
            return len(self.ranks) == self.num_microbatches == 1
        return all(rank.microbatches <= rank.sources for rank in self.ranks)

    @property
    def counts_experts_first(self) -> bool:
        """Whether a router loss needs a pass of its own, to count the tokens of each expert."""
        return (
            bool(self.router_groups) and self.num_microbatches > 1 and not self.keeps_groups_whole
        )

    @property
    def no_grad_positions(self) -> int:
        counted = self.body_positions if self.counts_experts_first else 0
        return self.kept_positions + self.scored_positions + counted

    @cached_property
    def global_counts(self) -> Counts:
        return Counts.total(rank.counts for rank in self.ranks)

    @cached_property
    def has_equal_weights(self) -> bool:
        heaviest = max(rank.heaviest_weight for rank in self.ranks)
        return heaviest <= min(rank.lightest_weight for rank in self.ranks)

    @property
    def mean_weight(self) -> float:
        return self.global_counts.weight / (self.global_counts.targets or 1)

    def global_denominator(self, over: MeanOver) -> float:
        """Return what the weighted sum of a term over the whole batch is divided by."""
        is_per_sequence = over == Unit.TARGETS and self.reduction != "token_mean"
        return self.global_counts.of(Unit.SEQUENCES if is_per_sequence else over)

    @property
    def body_positions_by_rank(self) -> list[int]:
        return [
            int(rank.body_positions + self._fillers(rank) * rank.filler_body_positions)
            for rank in self.ranks
        ]

    @property
    def body_positions(self) -> int:
        return sum(self.body_positions_by_rank)

    @property
    def shared_positions(self) -> int:
        return sum(int(rank.shared_positions) for rank in self.ranks)

    @property
    def kept_positions(self) -> int:
        return sum(int(rank.kept_positions) for rank in self.ranks)

    @property
    def head_positions(self) -> int:
        return sum(
            int(rank.head_positions + self._fillers(rank) * rank.filler_head_positions)
            for rank in self.ranks
        )

    @property
    def empty_microbatches(self) -> int:
        return sum(int(rank.empty_microbatches) + self._fillers(rank) for rank in self.ranks)

    @property
    def targets_per_microbatch(self) -> tuple[int, int]:
        """The fewest and the most targets in a microbatch, on any rank."""
        fewest = 0 if self.empty_microbatches else min(rank.fewest_targets for rank in self.ranks)
        return int(fewest), int(max(rank.most_targets for rank in self.ranks))

    @property
    def token_counts(self) -> dict[str, int]:
        """The step's tokens on all ranks, and the positions that run for them."""
        counts = self.global_counts
        return {
            "total": int(counts.tokens),
            "loss_generating": int(counts.targets),
            "padding": int(counts.padding),
            "body_positions": self.body_positions,
            "no_grad_positions": self.no_grad_positions,
            "head_positions": self.head_positions,
            "shared_positions": self.shared_positions,
        }

    def _fillers(self, rank: RankStats) -> int:
        return 0 if self.filler is None else self.num_microbatches - int(rank.microbatches)


def make_plan(
    sources: Sequence[ExampleBatch],
    layout: Layout,
    budget: Budget,
    *,
    reduction: str = "token_mean",
    gather_multiple: int | None = None,
    may_chunk: bool = False,
    num_microbatches: int | None = None,
) -> Plan:
    """Plan a step for a rank on its own. :meth:`Plan.among` then joins it to the others.

    Args:
        sources: The device batch, or the pieces that a DataSpec has cut it into.
        gather_multiple: Let the head gather the targets' positions, in multiples of this.
        may_chunk: Let the head take a chunk of the targets at a time.
        num_microbatches: How many microbatches each rank will run, if that is known.
    """

    for source in () if isinstance(layout, AsGiven) else sources:
        # A column that cannot be cut is refused now, while the ranks still hear each other.
        take_rows(source.batch, [0], len(source.examples))

    def rounded(size: int) -> int:
        return math.ceil(size / (gather_multiple or 1)) * (gather_multiple or 1)

    def for_the_head(outline: Outline) -> Outline:
        is_dense = math.prod(outline.output_shape) <= DENSE_HEAD_RATIO * outline.num_targets
        # Rearranged inputs do not line up with the labels, so their targets are always gathered.
        gathers = outline.is_rearranged or (gather_multiple and not is_dense)
        return replace(
            outline,
            may_chunk=may_chunk,
            # The head needs one position to stay on the graph, even when nothing is scored.
            gathered_positions=rounded(max(outline.num_targets, 1)) if gathers else None,
            merged_positions=outline.merged_positions and rounded(outline.merged_positions),
        )

    def groups_of(source: ExampleBatch) -> list[Examples]:
        groups = layout.cut(source, budget)
        return (
            groups
            if num_microbatches is None
            else layout.spread(source, budget, groups, num_microbatches)
        )

    cut = tuple(
        for_the_head(layout.outline(source, group))
        for source in sources
        for group in groups_of(source)
    )
    needed = max((microbatch.body_positions for microbatch in cut), default=0)
    if budget.is_strict and needed > (budget.positions or needed):
        raise MaskingError(
            f"an example needs {needed:,} positions, but max_positions is {budget.positions:,}",
            "raise max_positions or shorten the example, as only the flat layout can cut inside an "
            "example, and only with keep_keys",
        )
    first, filler = sources[0], None
    if first.masker is not None:
        cheapest = layout.outline(first, layout.cheapest_group(first, budget))
        filler = for_the_head(_as_filler(cheapest, first, first.masker.ignored_label))
    stats = RankStats.of(sources, cut, filler)
    plan = Plan(sources, cut, filler, (stats,), reduction, layout.reorders_rows)
    return replace(plan, router_groups=int(first.needs_every_token))


def _as_filler(outline: Outline, source: ExampleBatch, ignored_label: int) -> Outline:
    """Return a microbatch with the same inputs, and with no target and no counts."""

    def lay_out() -> Contents:
        contents = outline.lay_out()
        named, values = by_name(contents.batch, source.target_key), {}
        if not source.has_row_labels and named["labels"].dtype.is_signed:
            values["labels"] = torch.full_like(named["labels"], ignored_label)
        if named.get("loss_mask") is not None:
            values["loss_mask"] = torch.zeros_like(named["loss_mask"])
        return replace(
            contents,
            batch=with_values(contents.batch, values, source.target_key),
            targets=contents.targets[:0],
            row_counts=(Counts(),) * len(contents.row_counts),
            label_weights={over: 0 * mask for over, mask in contents.label_weights.items()},
        )

    return replace(outline, lay_out=lay_out, num_targets=0, is_filler=True)
