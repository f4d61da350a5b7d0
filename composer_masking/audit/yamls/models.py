"""See that the models of a config would be loaded as their files describe them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import huggingface_hub
import transformers
from transformers.models.auto import modeling_auto

from composer_masking.audit.yamls.reading import models_in, the_trainer
from composer_masking.errors import FOR_LATER_MODELS, MaskingError, describe_error
from composer_masking.models.misreading import (
    refusing_missing_weights,
    require_room_for,
    require_understood,
)

_FROM_THE_HUB = ("hf_causal_lm", "hf_t5")


def is_logged_in() -> bool:
    return huggingface_hub.get_token() is not None


def use_the_login(config: Mapping[str, Any]) -> None:
    """Let each model be fetched with the user's token, which llm-foundry withholds by default."""
    for _, model in models_in(config) if is_logged_in() else ():
        if model["name"] in _FROM_THE_HUB:
            model.setdefault("use_auth_token", True)


def require_sound_models(config: Mapping[str, Any]) -> None:
    """Refuse a config that is misread, or a tokenizer that is too large. No weights are loaded."""
    for where, model in models_in(config):
        name, overrides = model.get("pretrained_model_name_or_path"), model.get("config_overrides")
        if model["name"] not in _FROM_THE_HUB:
            continue
        require_known_type(name)
        try:
            loaded = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError):
            continue  # It may need its own code. Building the model says what else is wrong.
        vars(loaded).update({k: v for k, v in (overrides or {}).items() if k != "text_config"})
        require_understood(loaded, repr(name))
        if where == "model" and not model.get("allow_embedding_resizing"):
            tokenizer = config["tokenizer"]
            if tokenizer["name"] != "tiktoken":  # That one is llm-foundry's own.
                require_room_for(load_tokenizer(**tokenizer), loaded, repr(name))


def load_tokenizer(
    name: str, kwargs: Mapping[str, Any] | None = None, *, what: str = "tokenizer.name"
) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name, **kwargs or {})
    except Exception as error:
        is_later = "TokenizersBackend" in str(error) or isinstance(error, AttributeError)
        cure = (
            "if Transformers 5 has saved it, take the tokenizer of the model that it was trained "
            f"from, or {FOR_LATER_MODELS}"
        )
        problem = f"cannot load {name!r}, which is {what}: {describe_error(error)}"
        raise MaskingError(problem, cure if is_later else "") from error


def tokenizer_beside(name: str | None) -> Any:
    """Return a frozen model's tokenizer, or None. Weights are often saved without one."""
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None


def auto_class_for(config: Any) -> Any:
    """Return what this machine's trainer loads such a model with."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_multimodal and the_trainer() == "transformers":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def override(config: Any, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        current = getattr(config, key)
        if isinstance(current, transformers.PretrainedConfig):
            override(current, value)
        else:
            setattr(config, key, {**current, **value} if isinstance(current, Mapping) else value)


def require_known_type(name: str) -> None:
    """Refuse a model that needs a later Transformers, and say what to install."""
    try:
        settings, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError):
        return  # Loading it says what is wrong.
    kind = settings.get("model_type")
    if kind and kind not in transformers.CONFIG_MAPPING and "auto_map" not in settings:
        raise MaskingError(
            f"{name!r} is of type {kind!r}, which Transformers {transformers.__version__} lacks",
            FOR_LATER_MODELS if the_trainer() == "composer" else "upgrade transformers",
        )


def loading_whole_models(config: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Refuse missing weights meanwhile, unless a checkpoint is about to replace them all."""
    is_replaced = config.get("load_path") and not config["model"].get("peft_config")
    return nullcontext() if is_replaced else refusing_missing_weights()
