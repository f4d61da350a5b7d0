"""Which ways of skipping work are exact for this run. The others are turned off, with a reason."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from composer import DataSpec, Event, State
from composer.core import Precision
from composer.core.data_spec import default_split_batch

from composer_masking.adapters.base import Adapter, stock_owner
from composer_masking.adapters.pinned import full_name, inherits
from composer_masking.loss.frozen import FrozenModel
from composer_masking.masks import DECODER_KEYS
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.padded import AsGiven, Padded
from composer_masking.plan.layouts.trimmed import ENCODER_KEYS, WIDTH_MULTIPLE, Trimmed
from composer_masking.trainer.notices import Notices
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.replicas import declared_replicas, tensor_parallel_degree

# Transformer Engine's fp8 layers refuse any other number of positions.
FP8_MULTIPLE = 16
_KNOWN_INPUTS = ENCODER_KEYS | {"labels", *DECODER_KEYS}
_LAYOUT_FREE_METRICS = (
    "composer.metrics.nlp.LanguageCrossEntropy",
    "composer.metrics.nlp.LanguagePerplexity",
    "composer.metrics.nlp.MaskedAccuracy",
    "composer_masking.metrics.LossPerSource",
    "llmfoundry.metrics.token_acc.TokenAccuracy",
)
_READS_POSITIONS = "llmfoundry.callbacks.loss_perp_v_len_callback.LossPerpVsContextLengthLogger"
_LOSS_EVENTS = (
    Event.BEFORE_FORWARD,
    Event.AFTER_FORWARD,
    Event.BEFORE_LOSS,
    Event.AFTER_LOSS,
    Event.BEFORE_BACKWARD,
)


class Stages:
    """The run's obstacles are looked for once, and each batch's in each step."""

    def __init__(
        self,
        options: StepOptions,
        adapter: Adapter,
        frozen: Sequence[FrozenModel],
        state: State,
        data_spec: DataSpec,
        notices: Notices,
    ) -> None:
        self._options, self._adapter, self._frozen = options, adapter, frozen
        self._state, self._data_spec, self._notices = state, data_spec, notices
        self._allowed: dict[str, bool] = {}

    def layout(self, source: ExampleBatch, *, may_skip: bool) -> Layout:
        multiple = self._positions_multiple
        trims = self._options.trim_padding and (
            self._run_allows("trim_padding", self._trimming_obstacles(source.shifts))
            and self._allows("trim_padding", self._batch_obstacles(source, multiple))
        )
        if self._data_spec.split_batch is not default_split_batch:
            return AsGiven()
        if not (trims and may_skip):
            return Padded(multiple)
        adapters = [self._adapter, *(each.adapter for each in self._frozen)]
        trims_left = all(each.trims_left for each in adapters)
        return Trimmed(trims_left, max(WIDTH_MULTIPLE, multiple))

    def gather_multiple(self, source: ExampleBatch, *, may_skip: bool) -> int | None:
        """What a sparse head rounds its number of positions up to; None for a dense one."""
        gathers = self._options.sparse_logits and (
            self._run_allows("sparse_logits", self._gathering_obstacles())
            and self._allows("sparse_logits", self._batch_obstacles(source, 1))
        )
        return self._positions_multiple if gathers and may_skip else None

    def gathers_in(self, frozen: FrozenModel) -> bool:
        obstacles = (f"in the {frozen.role} {why}" for why in frozen.adapter.gathering_obstacles())
        return self._run_allows(f"the {frozen.role}'s sparse_logits", obstacles)

    @property
    def _positions_multiple(self) -> int:
        return FP8_MULTIPLE if self._state.precision == Precision.AMP_FP8 else 1

    def _run_allows(self, stage: str, obstacles: Iterator[str]) -> bool:
        if stage not in self._allowed:
            self._allowed[stage] = self._allows(stage, obstacles)
        return self._allowed[stage]

    def _allows(self, stage: str, obstacles: Iterator[str]) -> bool:
        reason = next(obstacles, None)
        if reason is not None:
            self._notices.warn(
                f"skip_masked_tokens: {stage} is off, because {reason}. The gradient is still "
                "exact.",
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

    def _trimming_obstacles(self, shifts: bool) -> Iterator[str]:
        if self._data_spec.split_batch is not default_split_batch:
            yield "the DataSpec has a split_batch of its own"
        transforms = (each.microbatch_transforms for each in (self._data_spec, DataSpec([])))
        if len({id(getattr(each, "__func__", each)) for each in transforms}) > 1:
            yield "the DataSpec's microbatch_transforms may rely on the padded width"
        if declared_replicas(self._state) % tensor_parallel_degree(self._state):
            yield "tensor-parallel ranks need equal shapes, and the loader sets no replication"
        if self._adapter.has_router_loss:
            yield "an MoE router loss depends on which tokens share a microbatch"
        yield from self._adapter.trimming_obstacles(shifts=shifts)
        for frozen in self._frozen:
            for why in frozen.adapter.trimming_obstacles(shifts=shifts):
                yield f"in the {frozen.role} {why}"
        yield from self._reader_obstacles()

    def _gathering_obstacles(self) -> Iterator[str]:
        yield from self._adapter.gathering_obstacles()
        layer_plan = getattr(self._state.tp_config, "layer_plan", None) or {}
        head = self._adapter.output_embedding
        for name, module in self._adapter.model.named_modules():
            if module is head and name.replace("._fsdp_wrapped_module", "") in layer_plan:
                yield "the LM head is split by tensor parallelism"
        yield from self._reader_obstacles()

    def _reader_obstacles(self) -> Iterator[str]:
        """Whatever else reads the microbatch or its logits, and might rely on their layout."""
        state, model = self._state, self._adapter.model
        for callback in state.callbacks:
            if inherits(callback, _READS_POSITIONS) or getattr(callback, "needs_full_batch", False):
                yield f"{type(callback).__name__} reads every position"
        for algorithm in state.algorithms:
            if any(algorithm.match(event, state) for event in _LOSS_EVENTS):
                yield f"{type(algorithm).__name__} may change the outputs or the loss"
        if self._adapter.has_own_loss and getattr(model, "supports_trimming", False):
            return
        for name, metric in (state.train_metrics or {}).items():
            if full_name(type(metric)) not in _LAYOUT_FREE_METRICS:
                yield f"the train metric {name} may read unscored positions"
            if not (stock_owner(model, "eval_forward") and stock_owner(model, "update_metric")):
                yield f"{type(model).__name__} updates its metrics in a way of its own"
