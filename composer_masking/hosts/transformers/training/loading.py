"""Build a config's tokenizer, models and options as llm-foundry would, without it."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import peft
import torch
import transformers

from composer_masking.audit.yamls.models import (
    auto_class_for,
    load_tokenizer,
    override,
    require_sound_models,
    tokenizer_beside,
)
from composer_masking.config import DEFAULT_SEED, OPTIONS, StepOptions
from composer_masking.data.usage import require_compatible
from composer_masking.errors import MaskingError, choose, errors_from, require_known
from composer_masking.models.facts import ModelFacts
from composer_masking.models.misreading import refusing_missing_weights
from composer_masking.objectives.base import build_objective

AUTOCAST_TYPES = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}
_WEIGHT_TYPES = {
    **dict.fromkeys(["fp32", "float32"], torch.float32),
    **dict.fromkeys(["bf16", "bfloat16", "amp_bf16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16", "amp_fp16"], torch.float16),
}


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config with llm-foundry's defaults, if its models are sound."""
    stated = {key: copy.deepcopy(value) for key, value in config.items() if value is not None}
    size = stated.setdefault("device_train_microbatch_size", "auto")
    defaults: dict[str, Any] = {
        "seed": DEFAULT_SEED,
        "precision": "amp_bf16" if torch.cuda.is_available() else "fp32",
        "device_eval_batch_size": 1 if size == "auto" else size,
        "eval_interval": "1ep",
        "save_interval": "1000ba",
        "algorithms": {},
    }
    require_sound_models(stated)
    completed = defaults | stated
    return completed | {"precision": completed["precision"].strip().lower()}


def read_options(config: Mapping[str, Any]) -> StepOptions:
    """Return what the config's algorithms ask for. Its frozen models are still configs."""
    listed: dict[str, Any] = {
        name: OPTIONS[name](**arguments or {})
        for name, arguments in config["algorithms"].items()
        if name in OPTIONS
    }
    given = {"weighting": "loss_token_weighting", "skipping": "skip_masked_tokens"}
    options = StepOptions(**{key: listed[name] for key, name in given.items() if name in listed})
    options.distillation = listed.get("distillation")
    tuning: Any = listed.get("preference_tuning") or listed.get("policy_optimization")
    if tuning is not None:
        options.objective, options.reference = build_objective(tuning), tuning.reference
    require_compatible(options)
    return options


def build_tokenizer(config: Mapping[str, Any]) -> Any:
    tokenizer = load_tokenizer(**config["tokenizer"])
    if tokenizer.eos_token is None:
        raise MaskingError(f"the tokenizer {tokenizer.name_or_path!r} has no EOS", "give it one")
    return tokenizer


def build_model(
    config: Mapping[str, Any], tokenizer: Any, device: torch.device, **changes: Any
) -> Any:
    """Return the model to train, with any adapter. ``changes`` are to the config's ``model``."""
    options = {**config["model"], **changes}
    model = _load(options, config, device)
    facts = ModelFacts(model)
    for tower in facts.towers:  # The loader gives only text.
        tower.requires_grad_(False)
    torch.default_generator.manual_seed(config["seed"])
    with errors_from("the model's adapter"):
        if path := options.get("pretrained_lora_id_or_path"):
            model = peft.PeftModelForCausalLM.from_pretrained(model, path, is_trainable=True)
        if settings := options.get("peft_config"):
            model = peft.get_peft_model(model, _lora_config(settings, facts))
    patterns = (config.get("optimizer") or {}).get("disable_grad") or []
    for name, parameter in model.named_parameters():
        if re.search(patterns if isinstance(patterns, str) else "|".join(patterns) or "(?!)", name):
            parameter.requires_grad_(False)
    model.tokenizer = tokenizer
    return model.train()


def build_frozen(
    options: Mapping[str, Any], config: Mapping[str, Any], device: torch.device
) -> Any:
    """Return a teacher or a reference, which ``options`` describe."""
    model = _load(options, config, device)
    if path := options.get("pretrained_lora_id_or_path"):
        model = peft.PeftModelForCausalLM.from_pretrained(model, path)
    model.tokenizer = tokenizer_beside(options["pretrained_model_name_or_path"])
    return model.requires_grad_(False).eval()


def _load(options: Mapping[str, Any], config: Mapping[str, Any], device: torch.device) -> Any:
    """Return a model on the CPU, or in 4 bits on the device."""
    name, dtype = options["pretrained_model_name_or_path"], options.get("master_weights_dtype")
    dtype = choose("master_weights_dtype", dtype or "fp32", [*_WEIGHT_TYPES])
    attention = "flash_attention_2" if options.get("use_flash_attention_2") else None
    arguments = {
        "trust_remote_code": options.get("trust_remote_code", False),
        "attn_implementation": attention or options.get("attn_implementation") or "eager",
        "dtype": _WEIGHT_TYPES[dtype],
    }
    with errors_from(f"cannot load the model {name!r}"):
        settings = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=arguments["trust_remote_code"]
        )
        override(settings, options.get("config_overrides") or {})
        settings.use_cache = settings.get_text_config().use_cache = False
        if settings.is_encoder_decoder != (options["name"] == "hf_t5"):
            right = "hf_t5" if settings.is_encoder_decoder else "hf_causal_lm"
            raise MaskingError(f"{name!r} is no {options['name']}", f"set its name to {right}")
        torch.default_generator.manual_seed(config["seed"])
        if not options.get("pretrained", True):
            return auto_class_for(settings).from_config(settings, **arguments)
        if options.get("load_in_4bit"):
            arguments["device_map"] = {"": device}
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=AUTOCAST_TYPES.get(config["precision"], torch.float32),
            )
        with refusing_missing_weights():
            return auto_class_for(settings).from_pretrained(name, config=settings, **arguments)


def _lora_config(settings: Mapping[str, Any], facts: ModelFacts) -> Any:
    require_known("model.peft_config", settings, [each.name for each in fields(peft.LoraConfig)])
    settings = {**settings, "peft_type": "LORA", "task_type": "CAUSAL_LM"}
    if settings.get("target_modules") == "all-linear" and "exclude_modules" not in settings:
        names = "|".join(map(re.escape, _not_for_lora(facts)))
        settings |= {"exclude_modules": rf"({names})(\..*)?"} if names else {}
    return peft.LoraConfig(**settings)


def _not_for_lora(facts: ModelFacts) -> Iterator[str]:
    """Yield the towers, and the linear layers that an adapter would break or be passed over in."""
    # Mamba's fused kernel reads this one's weight itself.
    fused = [each.out_proj for each in facts.mixers if hasattr(each, "D")]
    for name, module in facts.module.named_modules():
        is_a_router = isinstance(module, torch.nn.Linear) and "Router" in type(module).__name__
        if is_a_router or module in facts.towers or module in fused:
            yield name
