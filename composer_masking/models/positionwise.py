"""Find the parts of any decoder that treat each position alone, and run them on distinct ones."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from composer_masking.models.facts import ModelFacts
from composer_masking.patching import full_name
from composer_masking.plan.layout import Copies

_LINEAR_FORWARDS = (
    "torch.nn.modules.linear.Linear.forward",
    "transformers.pytorch_utils.Conv1D.forward",
    "bitsandbytes.nn.modules.Linear4bit.forward",
    "peft.tuners.lora.layer.Linear.forward",
    "peft.tuners.lora.bnb.Linear4bit.forward",
)
_BETWEEN_LINEARS = (
    "torch.nn.modules.activation.",
    "torch.nn.modules.dropout.",
    "transformers.activations.",
)
# Copies of a position differ by rounding at most. Two positions differ by about their size.
_SAME = 0.05


def find_positionwise(
    facts: ModelFacts, copies: Copies, forward: Callable[[], Any]
) -> list[nn.Module]:
    """Return the linear layers, MLPs and experts that get one input for each position.

    A name or a shape is only a guess, so ``forward`` runs rows with these ``copies``. A module
    counts if each call gives it equal inputs for them.
    """
    verdicts: dict[nn.Module, bool] = {}
    copies = copies.to(facts.module.device)
    # Padding has a place too, where its inputs are others.
    is_token = copies.places.diff(prepend=copies.places[:, :1] - 1).flatten() != 0

    def judge(module: nn.Module, args: tuple[Any, ...], named: Any, output: Any) -> None:
        is_alike = bool(args) and all(_is_per_position(x, copies) for x in (args[0], output))
        if is_alike:
            inputs = args[0].flatten(0, -2).float()
            shared = inputs[copies.firsts][copies.places.flatten()]
            is_alike = bool((shared - inputs)[is_token].norm() < _SAME * inputs[is_token].norm())
        verdicts[module] = verdicts.get(module, True) and is_alike

    judge.is_positionwise = True  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for module in _candidates(
            facts.module, {*facts.towers, facts.module.get_output_embeddings()}
        ):
            stack.enter_context(module.register_forward_hook(judge, with_kwargs=True))
        forward()
    return [module for module, is_alike in verdicts.items() if is_alike]


@contextmanager
def on_distinct_positions(modules: Collection[nn.Module], copies: Copies) -> Iterator[None]:
    """Have these modules run only the first copy of each position, and give its result to all."""
    gathered: set[nn.Module] = set()

    def gather(value: Any) -> Any:
        if not _is_per_position(value, copies):
            return value
        firsts = value.flatten(0, -2).index_select(0, copies.firsts)
        return firsts if value.ndim == 2 else firsts[None]

    def before(module: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        gathered.discard(module)
        if not (args and _is_per_position(args[0], copies)):
            return None
        gathered.add(module)
        return tuple(map(gather, args)), {name: gather(value) for name, value in named.items()}

    def after(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if module not in gathered:
            return None
        spread = output.flatten(0, -2).index_select(0, copies.places.flatten())
        return spread if output.ndim == 2 else spread.unflatten(0, copies.places.shape)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after, prepend=True))
        yield


def _candidates(module: nn.Module, left_out: Collection[Any]) -> Iterator[nn.Module]:
    """Yield the outermost modules that are linear, or an MLP or experts of such parts alone."""
    for name, child in module.named_children():
        kind, parts = type(child).__name__, list(child.children())
        is_a_block = kind.endswith("MLP") and not any(True for _ in child.parameters(recurse=False))
        is_plain = all(
            _is_linear(part) or full_name(type(part)).startswith(_BETWEEN_LINEARS) for part in parts
        )
        if child in left_out:
            continue
        if _is_linear(child) or (is_plain and (is_a_block or kind.endswith("Experts"))):
            yield child
        elif "experts" not in name or "shared" in name:  # One expert gets tokens in any order.
            yield from _candidates(child, left_out)


def _is_linear(module: nn.Module) -> bool:
    return full_name(type(module).forward) in _LINEAR_FORWARDS


def _is_per_position(value: Any, copies: Copies) -> bool:
    shapes = copies.places.shape, (copies.places.numel(),)
    return isinstance(value, Tensor) and value.shape[:-1] in shapes
