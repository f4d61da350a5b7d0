"""Refuse a model that Transformers has loaded as another one than its files describe."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from composer_masking.errors import FOR_LATER_MODELS, MaskingError, counted

_SLIDING = "sliding_attention"


def require_understood(config: Any, name: str) -> None:
    """Refuse a config of a later Transformers, whose settings this one has kept but not read."""
    version = sys.modules["transformers"].__version__
    if not version.startswith("4."):
        return
    for key, cure in _unread_settings(config.get_text_config()):
        raise MaskingError(
            f"the config of {name} is from a later Transformers, and {version} does not read its "
            f"{key}, so it would train another model",
            f"{cure}, or {FOR_LATER_MODELS}",
        )


def _unread_settings(config: Any) -> Iterator[tuple[str, str]]:
    settings = vars(config)
    ropes = settings.get("rope_parameters") or {}
    for kind, rope in (
        ropes if _SLIDING in ropes or "full_attention" in ropes else {"": ropes}
    ).items():
        if rope and (missing := _unread_rope(config, rope, is_local=kind == _SLIDING)):
            yield "rope_parameters", f"add {missing} to its config.json"
    slides = [kind == _SLIDING for kind in settings.get("layer_types") or ()]
    is_unread = slides and "layer_types" not in vars(type(config)())
    if is_unread and slides != [*_sliding_layers(config, len(slides))]:
        yield "layer_types", "say the same in the keys that it had for its sliding window"
    looks_ahead = settings.get("use_bidirectional_attention") or settings.get("is_causal") is False
    if looks_ahead and "transformers.masking_utils" not in sys.modules:
        yield "attention in both directions", "take that out of its config.json"


def _unread_rope(config: Any, rope: Mapping[str, Any], *, is_local: bool) -> dict[str, Any]:
    """Return the keys of Transformers 4 that would say what ``rope`` does, where they do not."""
    scaling = {key: rope[key] for key in rope.keys() - {"rope_theta", "partial_rotary_factor"}}
    theta, share = "rope_theta", "partial_rotary_factor"
    names = {theta: "rope_local_base_freq" if is_local else theta, share: share}
    if hasattr(config, "rotary_emb_base"):  # GPT-NeoX has names of its own.
        names = {theta: "rotary_emb_base", share: "rotary_pct"}
    missing = {
        name: rope[key]
        for key, name in names.items()
        if key in rope and rope[key] != getattr(config, name, 1)
    }
    is_scaled = scaling.get("rope_type", "default") != "default"
    if is_scaled and not getattr(config, "rope_scaling", None):
        missing["rope_scaling"] = dict(sorted(scaling.items()))
    return missing


def _sliding_layers(config: Any, count: int) -> Iterator[bool]:
    """Yield whether Transformers 4.51 gives each layer the config's window."""
    period = getattr(config, "sliding_window_pattern", 2 * (config.model_type == "gemma2"))
    has_window = getattr(config, "sliding_window", None) and getattr(
        config, "use_sliding_window", True
    )
    for layer in range(count):
        if period:
            yield (layer + 1) % period != 0
        else:
            yield bool(has_window) and layer >= getattr(config, "max_window_layers", 0)


def require_room_for(tokenizer: Any, config: Any, name: str) -> None:
    size, needed = config.get_text_config().vocab_size, len(tokenizer)
    if needed > size:
        raise MaskingError(
            f"the tokenizer has {needed:,} tokens, but {name} has embeddings for only {size:,}",
            "use the model's own tokenizer, or set model.allow_embedding_resizing: true",
        )


@contextmanager
def refusing_missing_weights() -> Iterator[None]:
    """Have ``from_pretrained`` refuse a checkpoint for which it would draw weights at random."""
    from transformers import PreTrainedModel

    load = PreTrainedModel.from_pretrained.__func__

    def load_whole(cls: type, name: Any, *args: Any, **options: Any) -> Any:
        wants_info = options.pop("output_loading_info", False)
        model, info = load(cls, name, *args, output_loading_info=True, **options)
        # llm-foundry first loads a model without its weights, which leaves a tied head untied.
        head = model.get_output_embeddings() if model.config.tie_word_embeddings else None
        tied = {f"{key}.weight" for key, module in model.named_modules() if module is head}
        if missing := sorted({*info["missing_keys"]} - tied):
            raise MaskingError(
                f"the checkpoint of {name} lacks {counted(len(missing), 'weight')} of a "
                f"{cls.__name__}, such as {missing[0]}, which would be drawn at random",
                "give the checkpoint of a whole language model, with the config that was saved "
                "with it",
            )
        return (model, info) if wants_info else model

    PreTrainedModel.from_pretrained = classmethod(load_whole)
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = classmethod(load)
