"""Which ways of skipping work are exact for this run. The others are turned off, with a reason."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from composer import DataSpec, State
from composer.core import Precision
from composer.core.data_spec import default_split_batch
from composer.utils import dist

from composer_masking.adapters.pinned import inherits
from composer_masking.heads.base import Head
from composer_masking.heads.dense import DenseHead
from composer_masking.masks import DECODER_KEYS
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.padded import AsGiven, Padded
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.rows import ENCODER_KEYS
from composer_masking.plan.shapes import Rounding
from composer_masking.trainer.layout_choice import LayoutChoice
from composer_masking.trainer.notices import Notices
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.replicas import declared_replicas, tensor_parallel_degree
from composer_masking.trainer.rig import Rig

# Transformer Engine's fp8 layers refuse any other number of positions.
FP8_MULTIPLE = 16
_KNOWN_INPUTS = ENCODER_KEYS | {"labels", *DECODER_KEYS}


@dataclass(frozen=True)
class Choice:
    """How to run one batch. The last two are as ``make_plan`` takes them."""

    layout: Layout
    gather_multiple: int | None
    may_chunk: bool


class Stages:
    """The run's obstacles are looked for once, and each batch's in each step.

    ``rigs`` has the trained model, then any frozen ones. ``readers`` are as in ``readers.py``.
    """

    def __init__(
        self,
        options: StepOptions,
        rigs: Sequence[Rig],
        state: State,
        data_spec: DataSpec,
        notices: Notices,
        readers: Callable[[], Iterable[str]],
    ) -> None:
        self._options, self._rigs, self._readers = options, rigs, readers
        self._state, self._data_spec, self._notices = state, data_spec, notices
        self._adapter = rigs[0].adapter
        self._multiple = FP8_MULTIPLE if state.precision == Precision.AMP_FP8 else 1
        self._allowed: dict[str, bool] = {}
        rounding = Rounding(self._multiple, any(rig.is_compiled for rig in rigs))
        adapters = [rig.adapter for rig in rigs]
        self._layouts = LayoutChoice(adapters, options, state.fsdp_enabled, rounding)

    def choose(self, source: ExampleBatch, *, may_skip: bool) -> Choice:
        options, trained = self._options, self._rigs[0]
        trims = options.trim_padding and (
            self._run_allows("trim_padding", self._trimming_obstacles(source.shifts))
            and all(
                self._allows("trim_padding", _in(rig, rig.late_obstacles("trim_padding")))
                for rig in self._rigs
            )
            and self._allows("trim_padding", self._batch_obstacles(source, self._multiple))
        )
        gathers = options.sparse_logits and (
            self._run_allows("sparse_logits", self._gathering_obstacles())
            and self._allows("sparse_logits", trained.late_obstacles("sparse_logits"))
            and self._allows("sparse_logits", self._batch_obstacles(source, 1))
        )
        layout: Layout = Padded(self._multiple)
        if self._data_spec.split_batch is not default_split_batch:
            layout = AsGiven()
        elif trims and may_skip:
            layout = self._layouts.choose(
                source,
                lambda: (
                    gathers and self._run_allows("remove_padding", self._rearranging_obstacles())
                ),
            )
        if not (gathers and may_skip):
            return Choice(layout, None, False)
        chunks = options.chunk_logits and (
            self._run_allows("chunk_logits", self._chunking_obstacles())
            and self._allows("chunk_logits", trained.hooks.hooks_on_the_logits())
            and self._allows("chunk_logits", self._missing_inputs(source))
        )
        return Choice(layout, self._multiple, chunks)

    def balances(self) -> bool:
        """The answer is the same on every rank, whatever its batch."""
        options = self._options
        is_wanted = options.balance_ranks and options.trim_padding and dist.get_world_size() > 1
        # A loss of the user's own may look its rows up in something that only their rank has.
        return (is_wanted and not self._adapter.has_own_loss) and self._run_allows(
            "balance_ranks", self._balancing_obstacles()
        )

    def head(self, rig: Rig, microbatch: Microbatch) -> Head:
        def allows(stage: str, obstacles: Iterable[str]) -> bool:
            """The trained model's own obstacles are behind the plan already."""
            return not rig.role or self._run_allows(
                f"the {rig.role}'s {stage}", _in(rig, obstacles)
            )

        is_dense = microbatch.gathered_positions is None
        if is_dense and not microbatch.may_chunk:
            return DenseHead()
        if not allows("sparse_logits", rig.adapter.gathering_obstacles()) or not self._allows(
            f"the {rig.role}'s sparse_logits",
            _in(rig, rig.late_obstacles("sparse_logits") if rig.role else ()),
        ):
            return DenseHead()
        may_chunk = microbatch.may_chunk and allows("chunk_logits", rig.chunking_obstacles())
        if may_chunk and rig.gains_by_chunking(microbatch):
            return rig.chunked_head
        return DenseHead() if is_dense else rig.sparse_head

    def turn_off(self, stage: str, reason: str) -> None:
        self._allowed[stage] = self._allows(stage, [reason])

    def _run_allows(self, stage: str, obstacles: Iterable[str]) -> bool:
        if stage not in self._allowed:
            self._allowed[stage] = self._allows(stage, obstacles)
        return self._allowed[stage]

    def _allows(self, stage: str, obstacles: Iterable[str]) -> bool:
        reason = next(iter(obstacles), None)
        if reason is not None:
            self._notices.warn(
                f"skip_masked_tokens: {stage} is off, because {reason}. That costs only speed.",
                topic=stage,
            )
        return reason is None

    def _batch_obstacles(self, source: ExampleBatch, width_multiple: int) -> Iterator[str]:
        if source.has_row_labels:
            yield "each row has one label, which may depend on any position"
        keys: Iterable[Any] = source.batch if isinstance(source.batch, Mapping) else ()
        passed = set(getattr(self._adapter.model, "model_forward_args", ())).intersection(keys)
        yield from (f"the model is passed {key!r}" for key in sorted(passed - _KNOWN_INPUTS))
        if any(width % width_multiple for width in source.widths):
            yield f"fp8 needs the loader's width to be a multiple of {width_multiple}"

    def _missing_inputs(self, source: ExampleBatch) -> Iterator[str]:
        if self._adapter.has_decoder and not set(DECODER_KEYS[1:]) & source.batch.keys():
            yield "the model needs its labels, as the batch has no decoder_input_ids"

    def _trimming_obstacles(self, shifts: bool) -> Iterator[str]:
        if self._data_spec.split_batch is not default_split_batch:
            yield "the DataSpec has a split_batch of its own"
        if has_microbatch_transforms(self._data_spec):
            yield "the DataSpec's microbatch_transforms may rely on the padded width"
        if declared_replicas(self._state) % tensor_parallel_degree(self._state):
            yield "tensor-parallel ranks need equal shapes, and the loader sets no replication"
        yield from self._adapter.recutting_obstacles()
        for rig in self._rigs:
            yield from _in(rig, rig.adapter.trimming_obstacles(shifts=shifts))
        yield from self._readers()

    def _gathering_obstacles(self) -> Iterator[str]:
        yield from self._adapter.gathering_obstacles()
        layer_plan = getattr(self._state.tp_config, "layer_plan", None) or {}
        head = self._adapter.output_embedding
        for name, module in self._adapter.model.named_modules():
            if module is head and name.replace("._fsdp_wrapped_module", "") in layer_plan:
                yield "the LM head is split by tensor parallelism"
        yield from self._readers()

    def _rearranging_obstacles(self) -> Iterator[str]:
        yield from self._loss_obstacles()
        if tensor_parallel_degree(self._state) > 1:
            yield "tensor parallelism may split a microbatch by its rows or columns"
        for rig in self._rigs:
            if rig.adapter.layout_without_padding is not self._adapter.layout_without_padding:
                yield f"the {rig.role} cannot run the same layout"
            yield from _in(rig, rig.rearranging_obstacles())

    def _chunking_obstacles(self) -> Iterator[str]:
        yield from self._loss_obstacles()
        if tensor_parallel_degree(self._state) > 1:
            yield "tensor parallelism may split the LM head's inputs"
        yield from self._rigs[0].chunking_obstacles()

    def _loss_obstacles(self) -> Iterator[str]:
        if any(self._options.weighting.terms.keys() - self._adapter.known_terms.keys()):
            yield "terms changes what the model's loss is a mean over"
        for algorithm in self._state.algorithms:
            if algorithm.backwards_create_graph:
                yield f"{type(algorithm).__name__} needs second derivatives"

    def _balancing_obstacles(self) -> Iterator[str]:
        if max(declared_replicas(self._state), tensor_parallel_degree(self._state)) > 1:
            yield "several ranks hold the same rows"
        if any(
            inherits(each, "composer.algorithms.sam.sam.SAM") for each in self._state.algorithms
        ):
            yield "SAM's step depends on which rows each rank holds"


def has_microbatch_transforms(data_spec: DataSpec) -> bool:
    transforms = (each.microbatch_transforms for each in (data_spec, DataSpec([])))
    return len({id(getattr(each, "__func__", each)) for each in transforms}) > 1


def _in(rig: Rig, reasons: Iterable[str]) -> Iterator[str]:
    return (f"in the {rig.role} {why}" if rig.role else why for why in reasons)
