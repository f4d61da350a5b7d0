"""Which ways of skipping work are exact for this run. The others are turned off, with a reason."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from composer import DataSpec, Event, State
from composer.core.data_spec import default_split_batch

from composer_masking.masks import DECODER_KEYS, Batch
from composer_masking.step.family import ModelFamily, class_names
from composer_masking.step.options import StepOptions
from composer_masking.step.replicas import declared_replicas, tensor_parallel_degree
from composer_masking.step.rows import ENCODER_KEYS

# The tests compare gradients for every type listed here.
# These number their positions from column 0 unless given `position_ids`, so the left can go too.
TRIMS_BOTH_SIDES = frozenset(
    "cohere gemma gemma2 gemma3_text gpt2 gpt_neox gptj granite llama mistral mixtral olmo olmo2 "
    "phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe stablelm starcoder2".split()
)
TRIMS_ON_THE_RIGHT = frozenset(
    "albert bart bert bloom distilbert electra falcon marian mbart mpt mt5 opt pegasus roberta t5 "
    "xlm-roberta".split()
)
_KNOWN_INPUTS = ENCODER_KEYS | {"labels", *DECODER_KEYS}
_LAYOUT_FREE_METRICS = frozenset(
    "LanguageCrossEntropy LanguagePerplexity LossPerSource MaskedAccuracy TokenAccuracy".split()
)
_PLAIN = DataSpec([])
_LOSS_EVENTS = (
    Event.BEFORE_FORWARD,
    Event.AFTER_FORWARD,
    Event.BEFORE_LOSS,
    Event.AFTER_LOSS,
    Event.BEFORE_BACKWARD,
)


@dataclass
class Stages:
    trim_padding: bool = False
    trim_left: bool = False
    sparse_logits: bool = False
    model_inputs: frozenset[str] = frozenset()
    _told: set[str] = field(default_factory=set)

    def can_trim(self, batch: Batch) -> bool:
        return self.trim_padding and self._knows_inputs("trim_padding", batch)

    def can_gather(self, batch: Batch) -> bool:
        return self.sparse_logits and self._knows_inputs("sparse_logits", batch)

    def allows(self, stage: str, obstacles: Iterator[str]) -> bool:
        reason = next(obstacles, None)
        if reason is not None and stage not in self._told:
            self._told.add(stage)
            warnings.warn(
                f"skip_masked_tokens: {stage} is off, because {reason}. The gradient is still "
                "exact.",
                stacklevel=2,
            )
        return reason is None

    def _knows_inputs(self, stage: str, batch: Batch) -> bool:
        unknown = sorted(self.model_inputs.intersection(batch) - _KNOWN_INPUTS)
        return self.allows(stage, (f"the model is passed {key!r}" for key in unknown))


def choose_stages(
    options: StepOptions, family: ModelFamily, state: State, data_spec: DataSpec
) -> Stages:
    teacher = options.teacher.family if options.teacher else None
    stages = Stages(model_inputs=frozenset(getattr(family.model, "model_forward_args", ())))

    def trimming_obstacles() -> Iterator[str]:
        if data_spec.split_batch is not default_split_batch:
            yield "the DataSpec has a split_batch of its own"
        if _function(data_spec.microbatch_transforms) != _function(_PLAIN.microbatch_transforms):
            yield "the DataSpec's microbatch_transforms may rely on the padded width"
        if declared_replicas(state) % tensor_parallel_degree(state):
            yield "tensor-parallel ranks need equal shapes, and the loader sets no replication"
        if family.has_router_loss:
            yield "an MoE router loss depends on which tokens share a microbatch"
        yield from model_trimming_obstacles(family)
        if teacher is not None:
            yield from (f"in the teacher {why}" for why in model_trimming_obstacles(teacher))
        yield from _reader_obstacles(state, family)

    def gathering_obstacles() -> Iterator[str]:
        yield from model_gathering_obstacles(family)
        layer_plan = getattr(state.tp_config, "layer_plan", None) or {}
        head = family.transformer.get_output_embeddings()
        for name, module in family.model.named_modules():
            if module is head and name.replace("._fsdp_wrapped_module", "") in layer_plan:
                yield "the LM head is split by tensor parallelism"
        yield from _reader_obstacles(state, family)

    if options.trim_padding and stages.allows("trim_padding", trimming_obstacles()):
        stages.trim_padding = True
        stages.trim_left = all(map(_trims_left, [family, teacher] if teacher else [family]))
    if options.sparse_logits:
        stages.sparse_logits = stages.allows("sparse_logits", gathering_obstacles())
    return stages


def model_trimming_obstacles(family: ModelFamily) -> Iterator[str]:
    if not getattr(family.model, "supports_trimming", False):
        if not (family.has_stock_loss or family.model is family.transformer):
            yield (
                f"{type(family.model).__name__} has a forward or loss of its own, and does not "
                "set supports_trimming = True"
            )
        yield from _architecture_obstacles(family)
    elif family.transformer is not None:
        yield from _architecture_obstacles(family)
    config = family.config
    rope = getattr(config, "rope_scaling", None) or {}
    attention = getattr(config, "attn_config", None)
    if isinstance(attention, Mapping) and attention.get("rope"):
        rope = attention.get(f"rope_{attention.get('rope_impl')}_config") or {}
    kind = rope.get("rope_type", rope.get("type"))
    if kind in ("dynamic", "longrope", "xpos"):
        yield f"{kind} RoPE changes with the width of the batch"


def model_gathering_obstacles(family: ModelFamily) -> Iterator[str]:
    if not (family.has_stock_loss or family.model is family.transformer):
        yield f"{type(family.model).__name__} has a forward or loss of its own"
    yield from _architecture_obstacles(family)
    if family.transformer.get_output_embeddings() is None:
        yield f"{type(family.transformer).__name__} has no LM head"
    if getattr(family.transformer, "_loss_function", None) is not None:
        yield "the model has a loss_function of its own"


def _architecture_obstacles(family: ModelFamily) -> Iterator[str]:
    transformer = family.transformer
    name = type(transformer).__name__
    if family.model_type not in TRIMS_BOTH_SIDES | TRIMS_ON_THE_RIGHT:
        yield f"model type {family.model_type!r} is not among those tested"
    # Remote code and fused-kernel patches keep the model type, but not its behaviour.
    if not transformer.forward.__module__.startswith(("transformers.models.", "llmfoundry.")):
        yield f"{name}.forward is not the one that was tested"
    # Prompt and prefix tuning add positions of their own, and ignore `position_ids`.
    for module in family.model.modules():
        for adapter in getattr(module, "peft_config", {}).values():
            if adapter.peft_type != "LORA":
                yield f"the adapter is not LoRA, but has a {type(adapter).__name__}"
    if family.transformer_shifts and family.model_type in TRIMS_ON_THE_RIGHT:
        is_encoder_only = hasattr(family.config, "type_vocab_size")
        if is_encoder_only and not family.config.is_decoder:
            yield f"{name} attends in both directions"


def _reader_obstacles(state: State, family: ModelFamily) -> Iterator[str]:
    """Whatever else reads the microbatch or its logits, and might rely on their layout."""
    for callback in state.callbacks:
        reads_positions = "LossPerpVsContextLengthLogger" in class_names(callback)
        if reads_positions or getattr(callback, "needs_full_batch", False):
            yield f"{type(callback).__name__} reads every position"
    for algorithm in state.algorithms:
        is_ours = type(algorithm).__module__.startswith("composer_masking.")
        if not is_ours and any(algorithm.match(event, state) for event in _LOSS_EVENTS):
            yield f"{type(algorithm).__name__} may change the outputs or the loss"
    if getattr(family.model, "supports_trimming", False) and not family.has_stock_loss:
        return
    for name, metric in (state.train_metrics or {}).items():
        if type(metric).__name__ not in _LAYOUT_FREE_METRICS:
            yield f"the train metric {name} may read unscored positions"
        if not (family.is_stock("eval_forward") and family.is_stock("update_metric")):
            yield f"{type(family.model).__name__} updates its metrics in a way of its own"


def _function(method: object) -> object:
    return getattr(method, "__func__", method)


def _trims_left(family: ModelFamily) -> bool:
    passes_positions = family.has_stock_loss or family.model is family.transformer
    return passes_positions and family.model_type in TRIMS_BOTH_SIDES
