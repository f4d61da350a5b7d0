"""A teacher or a reference model. It belongs to no module, optimizer or checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

from composer import State
from composer.distributed import prepare_fsdp_module
from composer.distributed.prepare_distributed import parallelize_composer_model
from composer.utils import FSDPConfig, reproducibility
from torch import nn

from composer_masking.errors import MaskingError, describe_error
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.models.switches import freeze_beside
from composer_masking.patching import patched

ModelOrConfig = nn.Module | Mapping[str, Any]


class FrozenModel:
    """A teacher or a reference, made by all ranks together. If it ``is_ours``, FSDP shards it."""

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
        self.driver = driver_for(model.eval())


def name_of(model: ModelOrConfig) -> str:
    if isinstance(model, Mapping):
        return model.get("pretrained_model_name_or_path", model["name"])
    return type(model).__name__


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
    state.fsdp_modules.update({f"{role}.{name}": module for name, module in modules.items()})


def build_frozen(config: Mapping[str, Any], role: str, state: State) -> nn.Module:
    try:
        from llmfoundry.utils.builders import build_composer_model
        from llmfoundry.utils.config_utils import to_dict_container

        from composer_masking.audit.yamls.models import tokenizer_beside
    except ImportError as error:
        raise MaskingError(
            f"a {role} given as a config needs llm-foundry",
            "install the 'foundry' extra, or pass a model",
        ) from error
    options = dict(to_dict_container(config))
    device, is_synced = options.get("init_device", "cpu"), False
    if state.fsdp_enabled:
        is_synced = getattr(state.fsdp_config, "sync_module_states", False)
    if device != "cpu" and not (device == "mixed" and is_synced):
        raise MaskingError(
            f"the {role}'s init_device is {device!r}, which would leave ranks without its weights",
            "use 'cpu', or 'mixed' under FSDP with sync_module_states",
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
    model.tokenizer = tokenizer_beside(source)
    return model
