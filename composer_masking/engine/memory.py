"""What a model's training takes in memory, and what a device has left for it."""

import math
import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from composer_masking.distributed import local_part
from composer_masking.engine.comparison import with_fewer_gradients
from composer_masking.engine.host import Host
from composer_masking.errors import MaskingError, describe_error
from composer_masking.heads.base import find_logits
from composer_masking.models.driver import ModelDriver
from composer_masking.models.linear_parts import vocabulary_of
from composer_masking.models.switches import in_mode, without_checkpointing
from composer_masking.precision import narrowest

# The length of the rows that are measured.
_WIDTH = 64
# A backward pass works on about this many layers' worth of tensors, beside the saved ones.
_WORKING_LAYERS = 3
# The bytes of a logit, over all the copies that a loss makes of it, and a chunk's targets.
_LOGIT_BYTES, _CHUNK_TARGETS = 14, 512
# The allocator cannot use every byte. On a CPU it keeps more, and running out is fatal.
_USABLE_ON_A_GPU, _USABLE_ON_A_CPU = 0.9, 0.5
# An optimizer's state for each byte of weights, by a part of its name. Any other is Adam's.
_STATES = {"8bit": 0.5, "adafactor": 0.1, "sgd": 1, "lion": 1, "muon": 1}
_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Footprint:
    """The bytes that a training pass takes, apart from the weights and their gradient."""

    fixed: float
    #: For each position, without and with activation checkpointing.
    position: float
    checkpointed_position: float
    #: For each pair of a query and a key in one layer, where attention holds its scores.
    score: float
    layers: int
    kept_position: float
    logits: float  # Of one position.

    @classmethod
    def measure(cls, host: Host, driver: ModelDriver) -> "Footprint":
        """Count what a few made-up rows save for backward. All ranks must call."""
        facts, head = driver.facts, driver.output_embedding
        if facts is None or head is None:
            raise _unmeasurable(f"{driver.name} is no Hugging Face language model")
        width = min(_WIDTH, (facts.max_position or 2 * _WIDTH) // 2)
        try:
            shapes = (1, width), (2, width), (1, 2 * width)
            one, two, long = (_saved_bytes(host, driver, *shape) for shape in shapes)
        except Exception as error:
            raise _unmeasurable(f"on a made-up row it failed: {describe_error(error)}") from error
        vocabulary, hidden = vocabulary_of(head) or facts.config.vocab_size, facts.hidden_size
        layers = getattr(facts.layer_config, "num_hidden_layers", 1)
        saved, keys = max(two - one, width) / width, 2 * math.prod(facts.attention_shape[1:])
        types = [each.dtype for each in driver.model.parameters() if each.is_floating_point()]
        itemsize = narrowest([*types, host.autocast_dtype or torch.float32]).itemsize
        working = saved * _WORKING_LAYERS / layers
        head_gradient = sum(each.numel() * itemsize for each in _trained([head]))
        return cls(
            fixed=max(2 * one - two, 0)
            + _LOGIT_BYTES * _CHUNK_TARGETS * vocabulary
            + 2 * head_gradient,
            position=saved + working,
            checkpointed_position=working + 4 * hidden * layers,
            score=max(long - two, 0) / (2 * width**2 * layers),
            layers=layers,
            # Each has a gradient in float32, and one layer's backward pass reads them all.
            kept_position=facts.num_attention_layers * keys * (itemsize + 4) + 12 * hidden,
            logits=_LOGIT_BYTES * vocabulary,
        )

    def of_a_position(self, scores: int, *, checkpoints: bool) -> float:
        """Return the bytes of a position that has so many attention scores in each layer."""
        if checkpoints:
            return self.checkpointed_position + _WORKING_LAYERS * self.score * scores
        return self.position + (self.layers + _WORKING_LAYERS) * self.score * scores


def room_for_a_pass(host: Host, model: nn.Module) -> float:
    """Return the bytes that will be free once the gradient and the optimizer's state exist."""
    trained = list(_trained([model]))
    to_come = sum(local_part(each).nbytes for each in trained if each.grad is None)
    # Many microbatches in half precision are added up in a second copy.
    to_come += sum(local_part(each).nbytes for each in trained if each.itemsize == 2)
    states = max(map(_states_to_come, host.optimizers), default=2)
    states *= sum(local_part(each).nbytes for each in trained)
    share = _USABLE_ON_A_GPU if host.device.type == "cuda" else _USABLE_ON_A_CPU
    return share * (free_bytes(host.device) - to_come - states)


def free_bytes(device: torch.device) -> float:
    """Return how much more this process may allocate on a device."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        most = min(free + torch.cuda.memory_reserved(device), allowed)
        return most - torch.cuda.memory_allocated(device)
    shared = min(psutil.virtual_memory().available, *_free_in_cgroups(), float("inf"))
    shared /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    is_limited = limit != resource.RLIM_INFINITY
    return min(shared, limit - psutil.Process().memory_info().vms) if is_limited else shared


def is_out_of_memory(error: BaseException) -> bool:
    # Only a GPU's allocator has a class for it. A CPU's, and CUDA's libraries, have only words.
    says_so = any(words in str(error) for words in ("DefaultCPUAllocator", "out of memory"))
    has_the_class = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return has_the_class or (says_so and isinstance(error, RuntimeError))


def _free_in_cgroups() -> Iterator[int]:
    """Yield what is left under each limit of a container or of a job, on Linux."""
    versions = [
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for _, limit, used, droppable in (each for each in versions if each[0] == controller):
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                with suppress(OSError, ValueError):  # It has no such file, or its limit is "max".
                    most, taken = (int((folder / name).read_text()) for name in (limit, used))
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield most - taken + int(counts.get(droppable, 0))


def _states_to_come(optimizer: torch.optim.Optimizer) -> float:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32)
    name = f"{type(optimizer).__name__.lower()}{bits}bit"
    if optimizer.state or optimizer.defaults.get("momentum") == 0 and "sgd" in name:
        return 0
    return next((states for part, states in _STATES.items() if part in name), 2)


def _trained(modules: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    return (each for module in modules for each in module.parameters() if each.requires_grad)


def _saved_bytes(host: Host, driver: ModelDriver, rows: int, width: int) -> int:
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and not isinstance(tensor._base, nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    model = driver.model
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(host.dry_run(model))
        stack.enter_context(in_mode(model, training=True))
        stack.enter_context(without_checkpointing(model))
        stack.enter_context(torch.enable_grad())
        # Equal rows reach the same experts, whose weights then count only once.
        tokens = (torch.arange(width, device=host.device) % 7 + 3).repeat(rows, 1)
        names = ["input_ids", *["decoder_input_ids"] * bool(driver.has_decoder)]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = driver.forward_without_loss(dict.fromkeys(names, tokens))
        if host.is_sharded and (logits := find_logits(outputs)).requires_grad:
            with with_fewer_gradients(model):  # FSDP ends a pass only in backward.
                logits.sum().backward()
                model.zero_grad(set_to_none=True)
    return sum(storages.values())


def _unmeasurable(reason: str) -> MaskingError:
    return MaskingError(
        f"max_positions is auto, but the model cannot be measured, as {reason}", "give a number"
    )
