"""Find the modules and patches in a model that its family's tests do not know.

They are named and not measured: a module that starts at zero passes every probe, and mixes
neighbouring positions a few steps later.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from composer_masking.patching import full_name, home_of

_STOCK_PACKAGES = {
    *sys.stdlib_module_names - {"unittest"},
    *"torch transformers llmfoundry peft einops numpy packaging typing_extensions".split(),
    *"flash_attn megablocks transformer_engine tabulate huggingface_hub kernels".split(),
}
_LIGER_LAYERS = tuple(
    f"liger_kernel.transformers.{name}."
    for name in ("rms_norm", "layer_norm", "swiglu", "geglu", "mlp", "relu_squared", "rope")
)
_STOCK_MODULES = (
    *("composer_masking.attention.", "composer_masking.engine.router."),  # They last for a pass.
    *("composer.models.", "composer.distributed.", "accelerate.hooks.", "bitsandbytes."),
    *_LIGER_LAYERS,
)
# What Liger sets on a layer, and has no part in its result.
_DESCRIPTIONS = {"_get_name", "extra_repr"}
_KNOWN_HOOKS = ("composer_masking.", "torch.distributed.", "composer.distributed.", "torch.utils.")
# These modules treat each position alone, or only hold others.
_POSITIONWISE = (
    *(f"torch.nn.modules.{name}." for name in ("linear", "dropout", "container", "sparse", "loss")),
    "torch.nn.modules.normalization.LayerNorm",
    "torch.nn.modules.normalization.RMSNorm",
    *(f"torch.nn.modules.activation.{name}" for name in ("GELU", "ReLU", "SiLU", "Tanh")),
    "transformers.activations.",
    "transformers.pytorch_utils.Conv1D",
    "peft.tuners.lora.",
    "peft.tuners.trainable_tokens.",
    "peft.tuners._buffer_dict.",
    "peft.utils.other.",
    # The 8-bit layer is not among these, as it picks its outliers from a whole microbatch.
    *(f"bitsandbytes.nn.modules.Linear{name}" for name in ("4bit", "NF4", "FP4")),
    *_LIGER_LAYERS,
)
# What llm-foundry builds its MPT of.
_MPT_PARTS = (
    "llmfoundry.models.",
    "transformers.models.llama.modeling_llama.LlamaRotaryEmbedding",
    "flash_attn.",
    "megablocks.",
    "transformer_engine.",
)
_LOSS_MODULE = "transformers.loss.loss_utils"
_SHARED_MODULES = (_LOSS_MODULE, "transformers.integrations.sdpa_attention")


class Modification(NamedTuple):
    """A module, patch or hook that the tests of a model type do not know."""

    reason: str
    #: Whether it is over before the LM head, so that gathering the head's inputs is still exact.
    is_in_the_body: bool


def find_modifications(
    model: Any, cls: type, modules: dict[str, nn.Module], config: Any
) -> Iterator[Modification]:
    """Yield the changes to a Hugging Face model, in the ``modules`` that a batch of text runs.

    ``cls`` is its class before FSDP replaced that, and ``config`` is its language model's.
    """
    head = model.get_output_embeddings()
    in_the_head = {model, *(() if head is None else head.modules())}
    inner = (type(each) for each in modules.values() if hasattr(each, "base_model_prefix"))
    bases = {base for each in (cls, *inner) for base in each.__mro__}
    family = {base.__module__ + "." for base in bases if ".models." in base.__module__}
    is_mpt = any(name.startswith("llmfoundry.") for name in family)
    known = (*_POSITIONWISE, *family, *(_MPT_PARTS if is_mpt else ()))
    made = {model, *(part for layer in modules.values() for part in _own_parts(layer))}
    patches_of: dict[type, list[str]] = {}
    for name, module in modules.items():
        kind = next(base for base in type(module).__mro__ if not _is_a_wrapper(base))
        if kind is nn.Module or getattr(module, "is_positionwise", False):
            continue
        is_in_the_body = module not in in_the_head
        if module not in made and not full_name(kind).startswith(known):
            reason = f"{name} is a {kind.__name__}, which the tests of this model type do not know"
            yield Modification(reason, is_in_the_body)
            continue
        if kind not in patches_of:
            patches_of[kind] = list(_patched({**vars(kind), "forward": kind.forward}))  # type: ignore[attr-defined]
        shadowing = vars(module).keys() & {"forward", *vars(kind)} - _DESCRIPTIONS
        if runs_a_hub_kernel(module):
            shadowing.remove("forward")
        for method in [*patches_of[kind], *_patched({key: vars(module)[key] for key in shadowing})]:
            yield Modification(f"{name or kind.__name__}.{method} has been patched", is_in_the_body)

    homes = {patched.__module__ for patched in patches_of if ".models." in patched.__module__}
    for home in [*sorted(homes), *_SHARED_MODULES, F.__name__]:
        for name in _patched(vars(sys.modules[home]) if home in sys.modules else {}):
            yield Modification(f"{home}.{name} has been patched", False)
    attention = config._attn_implementation
    registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    if attention in registered and not is_stock(registered[attention]):
        yield Modification(f"the attention function {attention!r} has been patched", True)


class Fingerprint:
    """Tells, in a tenth of the time of :func:`find_modifications`, that it would find the same."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._held: list[Any] = []

    def __reduce__(self) -> Any:
        return Fingerprint, ()  # A copy of the model has other ids.

    def has_changed(self, modules: Sequence[nn.Module], config: Any) -> bool:
        classes = {
            base: None for kind in dict.fromkeys(map(type, modules)) for base in kind.__mro__
        }
        homes = [*(cls.__module__ for cls in classes if ".models." in cls.__module__)]
        homes = [*dict.fromkeys(homes), *_SHARED_MODULES, F.__name__]
        owners = [*modules, *classes, *filter(None, map(sys.modules.get, homes))]
        registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        values = [*modules, *map(type, modules), registered.get(config._attn_implementation)]
        values += chain.from_iterable(vars(owner).values() for owner in owners)
        if (ids := list(map(id, values))) == self._ids:
            return False
        # While a function is held, no other can get its id.
        self._ids, self._held = ids, list(filter(callable, values))
        return True


def has_patched_cross_entropy() -> bool:
    """Return whether PyTorch's cross-entropy, or Transformers' call of it, has been replaced."""
    around = getattr(sys.modules.get(_LOSS_MODULE), "fixed_cross_entropy", F.cross_entropy)
    return any(_patched({"PyTorch's": F.cross_entropy, "Transformers'": around}))


def is_stock(function: Any) -> bool:
    """Return whether a function, and all that it wraps, is a known package's own code."""
    while function is not None:
        function = getattr(function, "_torchdynamo_orig_callable", function)
        home = home_of(function)
        is_known = home.partition(".")[0] in _STOCK_PACKAGES or f"{home}.".startswith(
            _STOCK_MODULES
        )
        if isinstance(function, partial) or not is_known:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def function_of(hook: Any) -> Any:
    return function_of(hook.func) if hasattr(hook, "func") else hook


def is_known_hook(hook: Any) -> bool:
    function = function_of(hook)
    is_declared = getattr(function, "is_positionwise", False)
    return is_declared or full_name(function).startswith(_KNOWN_HOOKS)


def own_convolutions(layer: nn.Module) -> list[nn.Module]:
    return [part for part in _own_parts(layer) if type(part) is nn.Conv1d]


def _own_parts(layer: nn.Module) -> Iterator[nn.Module]:
    """Yield a layer's modules of those classes of PyTorch's that its model's code makes."""
    home = next(base for base in type(layer).__mro__ if not _is_a_wrapper(base)).__module__
    for part in layer.children() if home.startswith("transformers.models.") else ():
        kind = type(part)
        if kind.__module__.startswith("torch.nn.") and kind.__name__ in _made_by(home):
            yield part


@cache
def _made_by(home: str) -> set[str]:
    return set(re.findall(r"nn\.(\w+)\(", inspect.getsource(sys.modules[home])))


def runs_a_hub_kernel(module: nn.Module) -> bool:
    """Return whether its ``forward`` is the one that Transformers has loaded from the Hub."""
    if (repository := vars(module).get("_kernel_repo")) is None or "forward" not in vars(module):
        return False
    # A patch on top of the kernel would leave that note in place.
    code = getattr(module.forward, "__code__", None)
    return (
        code is not None and code.co_qualname == f"{getattr(repository, 'layer_name', '')}.forward"
    )


def _patched(namespace: dict[str, Any]) -> Iterator[str]:
    for name, value in namespace.items():
        is_a_function = name == "__call__" or not (name.startswith("__") or name.isupper())
        if is_a_function and callable(value) and not is_stock(value):
            yield name


def _is_a_wrapper(cls: type) -> bool:
    # FSDP1 and checkpointing put a module around ours, and FSDP2 makes a subclass of it.
    return cls.__module__.startswith(("torch.distributed.", "torch._dynamo.", "abc"))
