"""The model under check, and what running it shows about its labels."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.picking import pick_rows
from composer_masking.batches import by_name
from composer_masking.config import IGNORE_INDEX, WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule, get_labels

_BALANCE = "load_balancing_loss_func"
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


@dataclass(eq=False, kw_only=True)
class Declared(WeightingOptions):
    """The arguments that the user gave to the algorithms. These defaults mean no distillation."""

    temperature: float = 1.0
    alpha: float = 0.0
    divergence: str = "forward_kl"


class ModelUnderTest:
    """A ComposerModel or a bare Hugging Face model, and its mask rule.

    Every rank must build it, on its first batch. ``host`` gives the device and the precision.
    """

    def __init__(self, model: Any, declared: Declared, host: Any, batch: Any) -> None:
        self.model, self.declared, self.host = model, declared, host
        self.transformer = _transformer_in(model)
        self.config: Any = getattr(self.transformer, "config", None)
        self.is_stock = _is_bare(model) or (
            _is_wrapped(model)
            and all(
                getattr(method, "__module__", "").startswith(("composer.", "llmfoundry."))
                for method in (model.forward, model.loss)
            )
        )
        self.ignored_label = IGNORE_INDEX if self.is_stock else declared.ignore_index
        has_decoder = getattr(self.config, "is_encoder_decoder", False) and any(
            name.endswith("decoder") for name, _ in model.named_modules()
        )
        labels, shift = get_labels(by_name(batch, declared.target_key)), None
        if (_is_bare(model) or _is_wrapped(model)) and labels.ndim == 2:
            row = pick_rows(batch, [0], len(labels))
            shift = world.gather(self._cross_entropy_shift(row, has_decoder))[0]
        #: Whether the whole loss is the cross-entropy of the logits, which is then computed here.
        self.is_plain = self.is_stock and shift is not None and not declared.terms
        #: What its load-balancing loss is multiplied by. It is 0 if a replay has silenced that.
        self.router_coefficient = _router_coefficient(_transformer_in(model))

        attribute = getattr(model, "shift_labels", None)
        opinions = (
            [shift, declared.shift_labels] if self.is_stock else [declared.shift_labels, shift]
        )
        opinions += [attribute if isinstance(attribute, bool) else None]
        shifts = next((opinion for opinion in opinions if opinion is not None), None)
        if shifts is None and labels.ndim == 2 and not has_decoder:
            raise MaskingError(
                f"cannot tell whether the loss of {type(model).__name__} shifts its labels",
                "set shift_labels: true for a causal model, false for seq2seq or masked LM",
            )
        self.rule = MaskRule(
            shift_labels=bool(shifts) and labels.ndim == 2 and not has_decoder,
            ignore_index=declared.ignore_index,
            mask_document_boundaries=declared.mask_document_boundaries
            or declared.isolate_documents,
            is_encoder_decoder=True if has_decoder else False if self.is_stock else None,
        )

    @contextmanager
    def on_device(self, batch: Any) -> Iterator[Any]:
        """Yield a copy of the batch that the model may change, in the run's precision."""
        with self.host.autocast():
            yield self.host.to_device(copy.deepcopy(batch))

    def decoder_inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the decoder's inputs from the unmasked labels, if the batch has none."""
        if {"decoder_input_ids", "decoder_inputs_embeds"} & batch.keys():
            return {}
        labels = batch["labels"].where(batch["labels"] != self.declared.ignore_index, IGNORE_INDEX)
        for owner in (self.model, self.transformer):
            if prepare := getattr(owner, "prepare_decoder_input_ids_from_labels", None):
                return {"decoder_input_ids": prepare(labels=labels)}
        if getattr(self.config, "decoder_start_token_id", None) is None:
            return {}
        inputs = labels.roll(1, 1)
        inputs[:, 0] = self.config.decoder_start_token_id
        return {"decoder_input_ids": inputs.where(inputs != IGNORE_INDEX, self.config.pad_token_id)}

    def _cross_entropy_shift(self, row: Any, has_decoder: bool) -> bool | None:
        """Return the shift under which the model's loss is its logits' cross-entropy."""
        try:
            row = {**row, **(self.decoder_inputs(row) if has_decoder else {})}
            row.pop("decoder_attention_mask" if has_decoder else "attention_mask", None)
            row.pop("position_ids", None)
            with torch.no_grad(), router_logits(self.model), self.on_device(row) as row:
                logits = logits_of(self.model, row).float()
                # Each position's favourite token sets the two shifts as far apart as they can be.
                row["labels"] = logits.argmax(-1)
                outputs = _run(self.model, dict(row))
                is_the_wrappers = self.is_stock and not _is_bare(self.model)
                loss = self.model.loss(outputs, row) if is_the_wrappers else outputs["loss"]
            value = float(loss)
        except Exception:
            return None  # It has no such loss. The replay shows any real error.
        labels, width = row["labels"][0], row["labels"].shape[1]
        gaps = {
            bool(shift): abs(
                value - cross_entropies(logits[0, : width - shift], labels[shift:]).mean()
            )
            for shift in range(min(2, width))
        }
        shifts = min(gaps, key=gaps.__getitem__)
        rounding = max(1e-5, 2 * torch.finfo(loss.dtype).eps) * (1 + abs(value))
        return shifts if gaps[shifts] <= rounding else None


@contextmanager
def router_logits(model: nn.Module) -> Iterator[list[tuple[Tensor, int]]]:
    """Collect each pass's router logits, as (layers, tokens, experts), and its experts per token.

    The model's own load-balancing loss is 0 meanwhile.
    """
    passes: list[tuple[Tensor, int]] = []

    def collect(layers: Any, num_experts: int, top_k: int, mask: Tensor | None = None) -> Tensor:
        logits = torch.stack(layers).float()
        passes.append((logits if mask is None else logits[:, mask.flatten() != 0], top_k))
        return logits.new_zeros(())

    transformer = _transformer_in(model)
    with ExitStack() as stack:
        if _router_coefficient(transformer):
            stack.enter_context(mock.patch.object(_home_of(transformer), _BALANCE, collect))
        yield passes


def _router_coefficient(transformer: Any) -> float:
    config = _text_config_of(transformer)
    is_on = getattr(config, "output_router_logits", False)
    if not (is_on and hasattr(_home_of(transformer), _BALANCE)):
        return 0.0
    places = ((owner, name) for owner in (transformer, config) for name in _COEFFICIENTS)
    return next((getattr(*place) for place in places if hasattr(*place)), 0.0)


def _text_config_of(transformer: Any) -> Any:
    config = getattr(transformer, "config", None)
    return getattr(config, "text_config", None) or config


def _home_of(transformer: Any) -> Any:
    return sys.modules[inspect.unwrap(type(transformer).forward).__module__]


def silence_router_loss(model: nn.Module) -> bool:
    """Set a mixture of experts' load-balancing coefficient to 0, and return whether it has one."""
    config = _text_config_of(_transformer_in(model))
    # Switch Transformers adds it unless a call says otherwise.
    has_one = getattr(config, "model_type", None) == "switch_transformers"
    has_one |= bool(getattr(config, "output_router_logits", False))
    for module in model.modules():
        if getattr(module, "mb_args", None) is not None:
            module.mb_args.moe_loss_weight, has_one = 0.0, True  # type: ignore[union-attr]
    for name in (*_COEFFICIENTS, "router_z_loss_coef") if has_one else ():
        for owner in (_transformer_in(model), config):
            if hasattr(owner, name):
                setattr(owner, name, 0.0)
    return has_one


def logits_of(model: Any, batch: Any) -> Tensor:
    """Run a ComposerModel or a bare Hugging Face model, without labels where it needs none."""
    if isinstance(batch, Mapping):
        needs_labels = not (_is_bare(model) or _is_wrapped(model))
        batch = {key: batch[key] for key in batch if needs_labels or key != "labels"}
    logits = logits_in(_run(model, batch))
    if logits is None:
        raise MaskingError(
            f"{type(model).__name__} returns no logits", "return them under 'logits'"
        )
    return logits


def logits_in(outputs: Any) -> Tensor | None:
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    outputs = getattr(outputs, "logits", outputs)
    listed = outputs if isinstance(outputs, tuple | list) else [outputs]
    tensors = [value for value in listed if torch.is_tensor(value)]
    return max(tensors, key=lambda tensor: tensor.ndim, default=None)


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.float().log_softmax(-1)[range(len(labels)), labels.long()]


def _run(model: Any, batch: Any) -> Any:
    if not (_is_bare(model) and isinstance(batch, Mapping)):
        return model(batch)
    accepted = inspect.signature(_transformer_in(model).forward).parameters.keys()
    return model(**{key: batch[key] for key in accepted & batch.keys()})


def _is_bare(model: Any) -> bool:
    return not hasattr(model, "eval_forward") and _transformer_in(model) is not None


def _is_wrapped(model: Any) -> bool:
    """Return whether it is Composer's wrapper of a Hugging Face model."""
    return any(base.__module__ == "composer.models.huggingface" for base in type(model).__mro__)


def _transformer_in(model: nn.Module) -> Any:
    models = (module for module in model.modules() if hasattr(type(module), "base_model_prefix"))
    return next(models, None)
