"""Switch parts of a model off: its dropout, training mode or checkpointing, or PEFT's adapters."""

import copy
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from composer_masking.distributed import local_part
from composer_masking.errors import MaskingError
from composer_masking.models.modifications import runs_a_hub_kernel
from composer_masking.patching import inherits, patched

_NOISE_SETTING = re.compile("dropout|pdrop|layerdrop|drop_prob|drop_rate|drop_p$|jitter")
# LoRA adds the product of two matrices, of which these start at zero.
_ZERO_AT_FIRST, _OTHER_FACTORS = {"lora_B", "lora_embedding_A"}, {"lora_A", "lora_embedding_B"}

_SWITCHABLE = (
    "peft.tuners.tuners_utils.BaseTunerLayer",
    "peft.utils.other.AuxiliaryTrainingWrapper",
)


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout rate to 0, also those that attention layers keep as plain numbers.

    >>> layer = nn.Dropout(0.5)
    >>> disable_dropout(layer)
    >>> layer.p
    0.0
    """
    for settings, name in _rates(model):
        settings[name] = 0.0


def has_dropout(model: nn.Module, outside: Collection[nn.Module] = ()) -> bool:
    """Return whether the model drops anything now, leaving out these parts of it."""
    left_out = {id(vars(module)) for part in outside for module in part.modules()}
    rates = (settings[name] for settings, name in _rates(model) if id(settings) not in left_out)
    return model.training and any(rates)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    saved = [(settings, name, settings[name]) for settings, name in _rates(model)]
    disable_dropout(model)
    try:
        yield
    finally:
        for settings, name, rate in saved:
            settings[name] = rate


def _rates(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the attributes of each module or config that has a rate, and the rate's name."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and isinstance(getattr(module, "p", None), float):
            yield vars(module), "p"
        for owner in (module, getattr(module, "config", None)):
            settings = getattr(owner, "__dict__", {})
            for name, value in settings.items():
                if isinstance(value, float) and _NOISE_SETTING.search(name):
                    yield settings, name


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Hold a model in training or evaluation mode, and then give each module its own back."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        with ExitStack() as stack:
            for module, _ in modes:
                if vars(module).get("support_avx512bf16_for_cpu"):
                    # bitsandbytes would repack its weights for good, for a kernel without backward.
                    stack.enter_context(patched(module, support_avx512bf16_for_cpu=False))
            yield
    finally:
        # `train` also chooses the Hub's kernels, and those for inference may have no backward.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


def has_checkpointing(model: nn.Module) -> bool:
    return any(map(_checkpointing_switch, model.modules()))


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Turn activation checkpointing off: Transformers' own, and PyTorch's wrappers."""
    with ExitStack() as stack:
        for module in model.modules():
            if switch := _checkpointing_switch(module):
                stack.enter_context(patched(module, **switch))
        yield


def _checkpointing_switch(module: nn.Module) -> dict[str, Any]:
    if vars(module).get("gradient_checkpointing"):
        return {"gradient_checkpointing": False}
    return {"checkpoint_fn": operator.call} if "checkpoint_fn" in vars(module) else {}


@contextmanager
def with_narrow_windows(model: nn.Module, most: int) -> Iterator[None]:
    """Narrow each sliding window, so that short rows reach past it."""
    with ExitStack() as stack:
        for module in model.modules():
            for owner in (module, getattr(module, "config", None)):
                window = getattr(owner, "__dict__", {}).get("sliding_window")
                if type(window) is int and window > most:
                    stack.enter_context(patched(owner, sliding_window=most))
        yield


@contextmanager
def without_hub_kernels(modules: Iterable[Any]) -> Iterator[None]:
    """Have these modules run their own code, where a kernel of the Hub's has taken it all over."""
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, nn.Module) and runs_a_hub_kernel(module):
                stack.callback(setattr, module, "forward", vars(module).pop("forward"))
        yield


def freeze_beside(model: nn.Module, frozen: nn.Module, role: str) -> None:
    """Freeze a teacher or a reference, unless that would also freeze part of ``model``."""
    trained = set(map(id, model.parameters()))
    if any(id(parameter) in trained for parameter in frozen.parameters()):
        raise MaskingError(
            f"the {role} shares parameters with the trained model, and freezing it would freeze "
            "them",
            "pass a copy, such as copy.deepcopy(model)",
        )
    frozen.requires_grad_(False).eval()


def copy_to_freeze(model: Any) -> Any:
    """Copy a model as it is now. If only adapters train, the copy shares all other weights."""
    tokenizer = getattr(model, "tokenizer", None)
    kept: dict[int, Any] = {id(tokenizer): tokenizer}
    if trains_only_adapters(model):
        kept |= {id(each): copy.copy(each) for each in model.parameters() if not each.requires_grad}
    return copy.deepcopy(model, kept)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Switch a model's adapters off, without changing ``requires_grad`` as PEFT's switch does."""
    with ExitStack() as stack:
        for module in filter(_is_switchable, model.modules()):
            stack.enter_context(patched(module, _disable_adapters=True))
        yield


def _is_switchable(module: nn.Module) -> bool:
    return any(inherits(module, name) for name in _SWITCHABLE)


def _added_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield each parameter of an adapter with the name of its kind, such as ``lora_A``."""
    for module in filter(_is_switchable, model.modules()):
        for name, parameter in module.named_parameters():
            if (kind := name.partition(".")[0]) not in ("base_layer", "original_module"):
                yield kind, parameter


def trains_only_adapters(model: nn.Module) -> bool:
    """Return whether switching the adapters off undoes all training. LoRA may train biases too."""
    added = {id(parameter) for _, parameter in _added_parameters(model)}
    return bool(added) and all(
        id(parameter) in added for parameter in model.parameters() if parameter.requires_grad
    )


def adapters_are_idle(model: nn.Module) -> bool:
    """Return whether this rank's part of them is new LoRA, which changes nothing."""
    parameters = list(_added_parameters(model))
    return bool(parameters) and all(
        kind in _OTHER_FACTORS or (kind in _ZERO_AT_FIRST and not local_part(parameter).any())
        for kind, parameter in parameters
    )


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed, and leave the random state as it was."""
    with keeping_random_state(device):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            number = device.index or torch.cuda.current_device()
            torch.cuda.default_generators[number].manual_seed(seed)
        yield
