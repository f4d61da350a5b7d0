"""What Composer's State tells the engine: the device, the precision, the ranks and the readers."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from composer import Callback, DataSpec, Event, State
from composer.core import Precision, get_precision_context
from composer.core.data_spec import default_split_batch
from composer.distributed.shared_utils import generate_oom_hook
from composer.utils import dist
from torchmetrics import Metric

from composer_masking.config import Stage
from composer_masking.distributed import Ranks
from composer_masking.engine.host import Host
from composer_masking.errors import WarnOnce
from composer_masking.hosts.composer.drivers import stock_owner
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.hosts.composer.outputs import is_standard
from composer_masking.models.driver import ModelDriver
from composer_masking.patching import full_name, inherits
from composer_masking.plan.columns import tensors_in
from composer_masking.plan.dataset_info import max_seq_len_of
from composer_masking.plan.plan import Plan

# Transformer Engine's fp8 layers refuse any other number of positions.
FP8_MULTIPLE = 16
_AUTOCAST_DTYPES = {
    Precision.AMP_FP16: torch.float16,
    Precision.AMP_BF16: torch.bfloat16,
    Precision.AMP_FP8: torch.bfloat16,
}
_SAM = "composer.algorithms.sam.sam.SAM"
_READS_POSITIONS = "llmfoundry.callbacks.loss_perp_v_len_callback.LossPerpVsContextLengthLogger"
_LOSS_EVENTS = (
    Event.BEFORE_FORWARD,
    Event.AFTER_FORWARD,
    Event.BEFORE_LOSS,
    Event.AFTER_LOSS,
    Event.BEFORE_BACKWARD,
)
_EVALUATION_EVENTS = (Event.EVAL_BEFORE_FORWARD, Event.EVAL_AFTER_FORWARD, Event.EVAL_BATCH_END)
# The callbacks of these packages leave evaluation's outputs alone, but for those below.
_KNOWN_PACKAGES = ("composer.", "llmfoundry.", "composer_masking.")
_READS_EVALUATION = (
    "composer.callbacks.image_visualizer.ImageVisualizer",
    "llmfoundry.callbacks.eval_output_logging_callback.EvalOutputLogging",
)


class ComposerHost(Host):
    """Composer's Host, for the batches of ``data_spec`` if one is given.

    ``readers`` yields whatever else reads a microbatch or its logits, and may rely on their shapes.
    """

    name, sampling_option = "skip_masked_tokens", "sampling_batch_size"
    reads_logits_late = True

    def __init__(
        self,
        state: State,
        data_spec: DataSpec | None = None,
        readers: Callable[[], Iterable[str]] = tuple,
        *,
        is_quiet: bool = False,
    ) -> None:
        super().__init__(state.model, ranks_of(state))
        self._state, self._link, self._readers = state, TrainerLink.of(state), readers
        self.warn = WarnOnce(is_quiet=True) if is_quiet else self._link.warn
        self.is_sharded, kept = state.fsdp_enabled, self._link.start_up_results
        self.start_up_results = {} if kept is None else kept
        self.cuts_batches = (
            data_spec is not None and data_spec.split_batch is not default_split_batch
        )
        self._data_spec, self.optimizers = data_spec, state.optimizers
        self._has_transforms = data_spec is not None and has_microbatch_transforms(data_spec)
        self.positions_multiple = FP8_MULTIPLE if state.precision == Precision.AMP_FP8 else 1

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _AUTOCAST_DTYPES.get(self._state.precision)

    def autocast(self, *, allows_fp8: bool = True) -> AbstractContextManager[Any]:
        state = self._state
        return get_precision_context(state.precision, state.precision_config, allows_fp8)

    def to_device(self, batch: Any) -> Any:
        return self._state.device.batch_to_device(batch)

    def transform(self, batch: Any) -> Any:
        return batch if self._data_spec is None else self._data_spec.microbatch_transforms(batch)

    @property
    def scaler(self) -> Any:
        return self._state.scaler if self._state.precision == Precision.AMP_FP16 else None

    @property
    def max_seq_len(self) -> int:
        # A size that was found by trying says what fits at the batch's own width, and no more.
        is_found = self._state.auto_microbatching or self._link.evaluator_finds_its_size
        return 0 if is_found else max_seq_len_of(self._state.dataloader)

    def obstacles(self, stage: Stage, driver: ModelDriver) -> Iterator[str]:
        state, degree = self._state, tensor_parallel_degree(self._state)
        if stage == "trim_padding":
            if self.cuts_batches:
                yield "the DataSpec has a split_batch of its own"
            if self._has_transforms:
                yield "the DataSpec's microbatch_transforms may rely on the padded width"
            if declared_replicas(state) % degree:
                yield "tensor-parallel ranks need equal shapes, and the loader sets no replication"
            yield from self._readers()
        elif stage == "sparse_logits":
            layer_plan = getattr(state.tp_config, "layer_plan", None) or {}
            head = driver.output_embedding
            for name, module in driver.model.named_modules():
                if module is head and name.replace("._fsdp_wrapped_module", "") in layer_plan:
                    yield "the LM head is split by tensor parallelism"
            yield from self._readers()
        elif stage == "balance_ranks":
            if max(declared_replicas(state), degree) > 1:
                yield "several ranks hold the same rows"
            if any(inherits(algorithm, _SAM) for algorithm in state.algorithms):
                yield "SAM's step depends on which rows each rank holds"
        else:
            for algorithm in state.algorithms:
                if algorithm.backwards_create_graph:
                    yield f"{type(algorithm).__name__} needs second derivatives"
            if degree > 1:
                yield "tensor parallelism may split a microbatch by its rows or columns"

    def batch_checksum(self) -> int:
        checksum, state = 0, self._state
        for value in tensors_in(state.batch) if tensor_parallel_degree(state) > 1 else ():
            raw = value.detach().cpu().flatten().contiguous().view(torch.uint8)
            checksum = zlib.crc32(raw.numpy().tobytes(), checksum)
        return checksum

    def before_collective(self) -> None:
        if self._state.dataloader is self._state.train_dataloader:
            retry_if_any_rank_is_out_of_memory(self._state)
            self.bound.meet()


def ranks_of(state: State) -> Ranks:
    device = state.device.tensor_to_device(torch.zeros(0)).device
    return Ranks.world(device) if dist.get_world_size() > 1 else Ranks(device)


def retry_if_any_rank_is_out_of_memory(state: State) -> None:
    """Meet any rank that is out of memory. It waits in a collective of Composer's, not in ours."""
    if state.auto_microbatching and dist.get_world_size() > 1:
        generate_oom_hook(state.device)()


def has_microbatch_transforms(data_spec: DataSpec) -> bool:
    transforms = (spec.microbatch_transforms for spec in (data_spec, DataSpec([])))
    return len({id(getattr(transform, "__func__", transform)) for transform in transforms}) > 1


def count_replicas(state: State, plan: Plan) -> int:
    """Return how many ranks held each row in this step."""
    # llm-foundry gives tensor-parallel ranks different rows unless the loader replicates them.
    in_group = tensor_parallel_degree(state) if tensor_parallel_rows_agree(state, plan) else 1
    return max(declared_replicas(state), in_group)


def declared_replicas(state: State) -> int:
    """Return what the loader says. Asked anew each time, as a callback may swap it."""
    loader, world_size = state.dataloader, dist.get_world_size()
    streamed = getattr(getattr(loader, "dataset", None), "replication", None) or 1
    num_shards = getattr(getattr(loader, "sampler", None), "num_replicas", world_size)
    return max(streamed, world_size // num_shards)


def tensor_parallel_degree(state: State) -> int:
    return getattr(state.tp_config, "tensor_parallel_degree", 1)


def tensor_parallel_rows_agree(state: State, plan: Plan) -> bool:
    degree, prints = tensor_parallel_degree(state), [rank.fingerprint for rank in plan.ranks]
    # Composer makes tensor parallelism the last axis of its mesh: a group's ranks are neighbours.
    return all(value == prints[rank - rank % degree] for rank, value in enumerate(prints))


def readers_of_training(state: State, driver: ModelDriver) -> Iterator[str]:
    for callback in state.callbacks:
        if inherits(callback, _READS_POSITIONS) or getattr(callback, "needs_full_batch", False):
            yield f"{type(callback).__name__} reads every position"
    for algorithm in state.algorithms:
        if any(algorithm.match(event, state) for event in _LOSS_EVENTS):
            yield f"{type(algorithm).__name__} may change the outputs or the loss"
    if not (driver.has_own_loss and getattr(driver.model, "supports_trimming", False)):
        yield from _metrics(state.train_metrics or {}, "train", driver)


def readers_of_evaluation(
    state: State, driver: ModelDriver, metrics: Mapping[str, Metric]
) -> Iterator[str]:
    for callback in state.callbacks:
        if _may_read_evaluation(callback):
            yield f"{type(callback).__name__} may read the batch or the outputs of an evaluation"
    for algorithm in state.algorithms:
        is_ours = full_name(type(algorithm)).startswith("composer_masking.")
        if not is_ours and any(algorithm.match(event, state) for event in _EVALUATION_EVENTS):
            yield f"{type(algorithm).__name__} may change an evaluation"
    if not stock_owner(driver.model, "eval_forward"):
        yield f"{type(driver.model).__name__} has an eval_forward of its own"
    yield from _metrics(metrics, "eval", driver)


def _metrics(metrics: Mapping[str, Metric], kind: str, driver: ModelDriver) -> Iterator[str]:
    model = driver.model
    for name, metric in metrics.items():
        if not is_standard(metric):
            yield f"the {kind} metric {name} may read unscored positions"
        if not (stock_owner(model, "eval_forward") and stock_owner(model, "update_metric")):
            yield f"{type(model).__name__} updates its metrics in a way of its own"


def _may_read_evaluation(callback: Callback) -> bool:
    names = ["run_event", *(event.value for event in _EVALUATION_EVENTS)]
    is_known = all(full_name(getattr(callback, name)).startswith(_KNOWN_PACKAGES) for name in names)
    return not is_known or any(inherits(callback, name) for name in _READS_EVALUATION)
