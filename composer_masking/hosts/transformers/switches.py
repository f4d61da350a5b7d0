"""Set parts of a Trainer aside for a while: its forwards, its mixed precision or its state."""

import copy
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from composer_masking.batches import Batch
from composer_masking.engine.comparison import with_fewer_gradients
from composer_masking.models.facts import ModelFacts
from composer_masking.models.switches import keeping_random_state
from composer_masking.patching import home_of, patched

# These put in a forward that computes the cross-entropy without holding the logits.
_FUSING_PACKAGES = ("trl.", "liger_kernel.transformers.model.")


def is_accelerated(module: nn.Module) -> bool:
    """Return whether Accelerate has put its autocast around the module's ``forward``."""
    return "_original_forward" in vars(module) and home_of(module.forward).startswith("accelerate.")


def has_a_fused_loss(model: nn.Module) -> bool:
    forwards = filter(None, map(_inner_forward, model.modules()))
    return any(home_of(forward).startswith(_FUSING_PACKAGES) for forward in forwards)


@contextmanager
def own_forwards(model: nn.Module) -> Iterator[None]:
    """Set aside what Accelerate, TRL and Liger have put in place of a model's ``forward``."""
    with ExitStack() as stack:
        for module in model.modules():
            inner, attributes = _inner_forward(module), vars(module)
            is_fused = inner is not None and home_of(inner).startswith(_FUSING_PACKAGES)
            if not (is_fused or is_accelerated(module)):
                continue  # A layer's may be a kernel, which changes with the model's mode.
            stack.callback(attributes.__setitem__, "forward", attributes["forward"])
            attributes["forward"] = inner
            if is_fused or getattr(inner, "__func__", None) is type(module).forward:
                del attributes["forward"]
        yield


@contextmanager
def with_its_router_loss(trainer: Any) -> Iterator[None]:
    """Have the model's config say whether the router loss is on. TRL says so in each call."""
    facts = ModelFacts.inside(trainer.model)
    with ExitStack() as stack:
        if facts and facts.router_coefficient and hasattr(trainer, "aux_loss_enabled"):
            is_on = trainer.aux_loss_enabled
            stack.enter_context(patched(facts.config, output_router_logits=is_on))
        yield


@contextmanager
def without_mixed_precision(trainer: Any, model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(trainer.accelerator, native_amp=False))
        stack.enter_context(patched(trainer, use_cpu_amp=False))  # Transformers 4 has its own.
        for module in filter(is_accelerated, list(model.modules())):
            stack.enter_context(patched(module, forward=module._original_forward))
        yield


@contextmanager
def without_loss_scale(trainer: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if trainer.accelerator.scaler is not None:
            stack.enter_context(patched(trainer.accelerator.scaler, _enabled=False))
        yield


def autocast_type(trainer: Any) -> torch.dtype | None:
    precision = "bf16" if trainer.args.bf16 else trainer.accelerator.mixed_precision
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


def frozen_models(trainer: Any) -> dict[nn.Module, str]:
    """Return its reference and its teachers, each with its role."""
    teachers = [
        getattr(trainer, "teacher_model", None),
        *getattr(trainer, "teacher_models", {}).values(),
    ]
    roles = {getattr(trainer, "ref_model", None): "reference"} | dict.fromkeys(teachers, "teacher")
    return {
        model: role
        for model, role in roles.items()
        if isinstance(model, nn.Module) and model is not trainer.model and ModelFacts.inside(model)
    }


def start_a_step(trainer: Any, model: nn.Module) -> None:
    """Do what the trainer's own step does before it reads its batch."""
    model.train()
    if isinstance(model, FSDPModule):
        # The trainer turns that off for all but a step's last batch. The checks need it.
        model.set_requires_gradient_sync(True)
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()  # A schedule-free one swaps its weights back.


def with_prepared_inputs(trainer: Any) -> AbstractContextManager[None]:
    """Have the trainer take its batches as they are. GRPO would take them for prompts."""
    return patched(trainer, _prepare_inputs=lambda batch: batch)


def pass_over(trainer: Any, step: Callable[..., Any], model: nn.Module, batch: Batch) -> None:
    """Run the trainer's ``step`` without a loss. GRPO then moves on to its next samples."""
    nothing = torch.zeros((), device=trainer.args.device, requires_grad=True)
    with with_prepared_inputs(trainer), patched(trainer, compute_loss=lambda *_, **__: nothing):
        step(model, batch, None)


def copy_of_state(trainer: Any) -> dict[str, Any]:
    """Return the trainer's attributes, with copies of the lists in which it collects its logs."""

    def copied(value: Any) -> Any:
        if type(value) in (list, deque):
            return copy.copy(value)
        if type(value) not in (dict, defaultdict):
            return value
        result = copy.copy(value)
        result.update({key: copied(inner) for key, inner in value.items()})
        return result

    return {key: copied(value) for key, value in vars(trainer).items() if "dataset" not in key}


@contextmanager
def state_set_aside(trainer: Any) -> Iterator[dict[str, dict[str, list[float]]]]:
    """Let the trainer run and forget it. Yield TRL's metrics by mode, which start empty."""
    saved, accelerator, device = {**vars(trainer)}, trainer.accelerator, trainer.args.device
    vars(trainer).update(copy_of_state(trainer), log=lambda *_, **__: None)
    metrics = getattr(trainer, "_metrics", {})
    for of_a_mode in metrics.values():
        of_a_mode.clear()
    with ExitStack() as stack:
        stack.callback(vars(trainer).update, saved)
        stack.callback(vars(trainer).clear)
        stack.callback(setattr, accelerator, "sync_gradients", accelerator.sync_gradients)
        stack.enter_context(keeping_random_state(device))
        stack.enter_context(without_loss_scale(trainer))
        yield metrics


@contextmanager
def as_a_trial(
    trainer: Any, model: nn.Module, *, in_float32: bool = False
) -> Iterator[dict[str, dict[str, list[float]]]]:
    """Let the trainer run a tiny step and forget it. Under DDP its gradient stays on its rank."""
    with ExitStack() as stack:
        metrics = stack.enter_context(state_set_aside(trainer))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(with_fewer_gradients(model))
        if in_float32:
            stack.enter_context(without_mixed_precision(trainer, model))
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())  # It would wait for frozen weights.
        yield metrics


def _inner_forward(module: nn.Module) -> Any:
    return vars(module).get("_original_forward" if is_accelerated(module) else "forward")
