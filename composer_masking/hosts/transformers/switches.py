"""Set parts of a Trainer aside for a while: its forwards, its mixed precision or its metrics."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from composer_masking.hosts.transformers.refusals import is_sft
from composer_masking.models.facts import ModelFacts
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


@contextmanager
def metrics_set_aside(trainer: Any) -> Iterator[dict[str, list[float]]]:
    """Yield TRL's training metrics, which start empty and are thrown away."""
    if not is_sft(trainer):
        yield {}
        return
    saved = trainer._metrics, trainer._total_train_tokens
    trainer._metrics = {mode: defaultdict(list) for mode in trainer._metrics}
    try:
        yield trainer._metrics["train"]
    finally:
        trainer._metrics, trainer._total_train_tokens = saved


def _inner_forward(module: nn.Module) -> Any:
    return vars(module).get("_original_forward" if is_accelerated(module) else "forward")
