"""What differs between model families. Told from class names, so transformers stays optional."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.step.options import StepOptions

_STOCK_WRAPPERS = ("HuggingFaceModel", "BaseHuggingFaceModel", "ComposerMPTCausalLM")
_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel")
_UNSHIFTED_SUFFIXES = ("ForMaskedLM", "ForTokenClassification")
# Called causal, but their own loss scores label t at position t: the data must come shifted.
_UNSHIFTED_DECODERS = frozenset(
    "bart bigbird_pegasus blenderbot blenderbot-small cpmant flaubert marian mbart mvp pegasus "
    "plbart prophetnet trocr whisper xlm xlnet".split()
)
ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def class_names(value: object) -> list[str]:
    return [cls.__name__ for cls in type(value).__mro__]


class ModelFamily:
    """One model, seen through the questions that a step has to ask of it."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        # The first match lies inside any FSDP or LoRA wrapper, and outside the bare backbone.
        self.transformer: Any = next(
            (module for module in model.modules() if "PreTrainedModel" in class_names(module)), None
        )
        self.config: Any = getattr(self.transformer, "config", None)
        self.model_type: str | None = getattr(self.config, "model_type", None)
        self.is_encoder_decoder = bool(getattr(self.config, "is_encoder_decoder", False))
        self.has_stock_loss = self.is_stock("forward") and self.is_stock("loss")

    def is_stock(self, method: str) -> bool:
        """Whether the ComposerModel takes ``method`` unchanged from Composer or llm-foundry."""
        function: Any = getattr(self.model, method, None)
        while hasattr(function, "_torchdynamo_orig_callable"):
            function = function._torchdynamo_orig_callable
        return getattr(function, "__qualname__", "").rpartition(".")[0] in _STOCK_WRAPPERS

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.transformer.forward).parameters

    @property
    def transformer_shifts(self) -> bool | None:
        """Whether the Hugging Face model's own loss shifts its labels; None if it is not known."""
        if self.is_encoder_decoder or self.model_type in _UNSHIFTED_DECODERS:
            return False
        names = class_names(self.transformer)
        if any(name.endswith(_UNSHIFTED_SUFFIXES) for name in names):
            return False
        return True if any(name.endswith(_CAUSAL_SUFFIXES) for name in names) else None

    @property
    def shifts(self) -> bool | None:
        """Whether the ComposerModel's loss shifts its labels; None if it cannot tell."""
        declared = getattr(self.model, "shift_labels", None)
        if "HuggingFaceModel" not in class_names(self.model):
            return declared if isinstance(declared, bool) else None
        # Here the attribute steers only the metrics. llm-foundry sets it to True for T5, and
        # Composer to False for any class that it does not know.
        if self.transformer_shifts is not None:
            return self.transformer_shifts
        return True if declared else None

    def build_rule(self, options: StepOptions) -> MaskRule:
        name = type(self.transformer if self.has_stock_loss else self.model).__name__
        shifts = self.shifts if options.shift_labels is None else options.shift_labels
        if shifts is None:
            raise MaskingError(
                f"cannot tell whether the loss of {name} shifts its labels; set shift_labels in "
                "loss_token_weighting: true for a causal model, false for seq2seq or masked LM"
            )
        if self.has_stock_loss and self.transformer_shifts not in (None, shifts):
            raise MaskingError(
                f"shift_labels is {shifts}, but the loss of {name} "
                f"{'does not shift' if shifts else 'shifts'} its labels; leave shift_labels out"
            )
        knows_architecture = self.has_stock_loss or self.is_encoder_decoder
        return MaskRule(
            shift_labels=shifts,
            ignore_index=options.ignore_index,
            mask_document_boundaries=options.mask_document_boundaries,
            is_encoder_decoder=self.is_encoder_decoder if knows_architecture else None,
        )

    def ignored_label(self, rule: MaskRule) -> int:
        """The label that makes this model's loss skip a position."""
        return IGNORE_INDEX if self.has_stock_loss else rule.ignore_index

    def decoder_inputs(self, labels: Tensor) -> Tensor | None:
        """What a seq2seq model would derive from these labels; None if it does not say."""
        for owner in (self.model, self.transformer):
            prepare = getattr(owner, "prepare_decoder_input_ids_from_labels", None)
            if prepare is not None:
                return prepare(labels=labels)
        start = getattr(self.config, "decoder_start_token_id", None)
        pad = getattr(self.config, "pad_token_id", None)
        if start is None or pad is None:
            return None
        inputs = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)
        return inputs.masked_fill(inputs == IGNORE_INDEX, pad)

    def router_loss(self, outputs: Any) -> Tensor | None:
        """The load-balancing loss, with its coefficient, that an MoE has folded into its loss."""
        if not (self.has_stock_loss and isinstance(outputs, Mapping)):
            return None
        balance = outputs.get("aux_loss")
        for name in ROUTER_COEFFICIENTS:
            if isinstance(balance, Tensor) and hasattr(self.transformer, name):
                return getattr(self.transformer, name) * balance
        return None

    @property
    def has_router_loss(self) -> bool:
        return bool(getattr(self.config, "output_router_logits", False)) or self.uses_megablocks

    @property
    def uses_megablocks(self) -> bool:
        ffn_config = getattr(self.config, "ffn_config", None)
        return isinstance(ffn_config, Mapping) and ffn_config.get("ffn_type", "").startswith("mb_")


def call_without_labels(family: ModelFamily, batch: Mapping[str, Any]) -> Any:
    """Run a ComposerModel or a bare Hugging Face model, sparing it its loss where that is safe."""
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    if family.has_stock_loss:
        return family.model(inputs)
    if family.transformer is not None and not hasattr(family.model, "eval_forward"):
        return family.model(**{key: each for key, each in inputs.items() if family.accepts(key)})
    return family.model(dict(batch))


def find_logits(outputs: Any) -> Tensor:
    """Return the (rows, positions, vocabulary) tensor among a model's outputs."""
    if isinstance(outputs, Mapping):
        candidates = [outputs.get("logits")]
    elif isinstance(outputs, tuple | list) and not hasattr(outputs, "logits"):
        candidates = list(outputs)
    else:
        candidates = [getattr(outputs, "logits", outputs)]
    for candidate in candidates:
        if isinstance(candidate, Tensor) and candidate.ndim == 3:
            return candidate
    raise MaskingError(
        f"the model's outputs (a {type(outputs).__name__}) hold no logits of shape (rows, "
        "positions, vocabulary), which loss_mask weights, sequence reductions and distillation "
        "need; return them from forward(), alone or under 'logits'"
    )


def freeze_beside(model: nn.Module, frozen: nn.Module, role: str) -> None:
    """Freeze a teacher or a reference, unless that would also freeze part of ``model``."""
    trained = set(map(id, model.parameters()))
    if any(id(parameter) in trained for parameter in frozen.parameters()):
        raise MaskingError(
            f"the {role} shares parameters with the trained model, and freezing it would freeze "
            "them; pass a copy, such as copy.deepcopy(model)"
        )
    frozen.requires_grad_(False).eval()
