"""A model that is only consulted. It belongs to no module, optimizer or checkpoint."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from composer import State
from composer.core import get_precision_context
from composer.distributed import prepare_fsdp_module
from composer.distributed.prepare_distributed import parallelize_composer_model
from composer.utils import FSDPConfig, reproducibility
from torch import Tensor, nn

from composer_masking.adapters.choice import adapter_for
from composer_masking.errors import MaskingError, describe_error
from composer_masking.heads.model_pass import ModelPass
from composer_masking.patching import patched

ModelOrConfig = nn.Module | Mapping[str, Any]


class FrozenModel:
    """All ranks must make it together. One that ``is_ours`` is sharded if the trained one is."""

    def __init__(
        self,
        model: ModelOrConfig,
        role: str,
        state: State,
        beside: nn.Module,
        is_ours: bool = False,
    ) -> None:
        if isinstance(model, Mapping):
            model, is_ours = build_frozen(model, role, state), True
        freeze_beside(beside, model, role)
        self.role, self.is_sharded = role, is_ours and state.fsdp_enabled
        if self.is_sharded:
            _shard(model, role, state)
        else:
            state.device.module_to_device(model)
        self.adapter = adapter_for(model.eval())

    def scored_logits(self, batch: Any, run: ModelPass, state: State) -> Callable[[slice], Tensor]:
        """What gives the logits of any span of the targets, for a batch that is on the device."""
        with torch.no_grad(), get_precision_context(state.precision, state.precision_config):
            return run.scored_logits(batch)


def name_of(role: str, model: Any) -> str:
    """Refuses what is neither a model nor a model's config."""
    if isinstance(model, nn.Module):
        return type(model).__name__
    if isinstance(model, Mapping) and "name" in model:
        return model.get("pretrained_model_name_or_path", model["name"])
    raise MaskingError(
        f"{role} is {model!r}; give a model, or a model config such as "
        "{name: hf_causal_lm, pretrained_model_name_or_path: ...}"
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


def _shard(model: Any, role: str, state: State) -> None:
    config: Any = state.fsdp_config
    no_backward = patched(config, activation_checkpointing=False, activation_cpu_offload=False)
    # Under the trained model's seed, a copy on the meta device gets the same first weights.
    with no_backward, reproducibility.seed_context(state.rank_zero_seed):
        if not isinstance(config, FSDPConfig):
            parallelize_composer_model(model, None, config, state.precision)
            return
        handles, modules = prepare_fsdp_module(
            model, None, config, state.precision, state.device, state.auto_microbatching
        )
    # Composer removes these hooks, and puts them back, together with the trained model's.
    state.automicrobatch_fsdp_hook_handles += handles
    state.fsdp_modules.update({f"{role}.{name}": each for name, each in modules.items()})


def build_frozen(config: Mapping[str, Any], role: str, state: State) -> nn.Module:
    try:
        from llmfoundry.utils.builders import build_composer_model
        from llmfoundry.utils.config_utils import to_dict_container
    except ImportError as error:
        raise MaskingError(
            f"a {role} given as a config needs llm-foundry; install the 'foundry' extra, "
            "or pass a model"
        ) from error
    options = dict(to_dict_container(config))
    device, is_synced = options.get("init_device", "cpu"), False
    if state.fsdp_enabled:
        is_synced = getattr(state.fsdp_config, "sync_module_states", False)
    if device != "cpu" and not (device == "mixed" and is_synced):
        raise MaskingError(
            f"the {role}'s init_device is {device!r}, which would leave ranks without its "
            "weights; use 'cpu', or 'mixed' under FSDP with sync_module_states"
        )
    name, dtype = options.pop("name"), options.pop("master_weights_dtype", None)
    source = options.get("pretrained_model_name_or_path")
    # Composer would warn that the checkpoint lacks a tokenizer, but this model is in none.
    quietly = patched(logging.getLogger("composer.models.huggingface"), disabled=True)
    # Building draws random numbers, which must be alike on all ranks and move nothing else.
    with quietly, reproducibility.seed_context(state.rank_zero_seed):
        try:
            model = build_composer_model(name, options, None, master_weights_dtype=dtype)
        except OSError as error:
            raise MaskingError(
                f"cannot load {source!r}, the {role}'s pretrained_model_name_or_path: "
                f"{describe_error(error)}"
            ) from error
    model.tokenizer = load_tokenizer(source)
    return model


def load_tokenizer(name_or_path: str | None) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
    except Exception:
        # Weights are often saved without a tokenizer. The sizes are still compared.
        return None
