"""Make Composer's checkpoints hold all that was trained, and load without our callbacks' state."""

from collections.abc import Callable
from functools import partial
from typing import Any

from composer import Callback, Logger, State
from composer.models.huggingface import filter_state_dict_peft
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner

from composer_masking.patching import patched


def save_all_trained_weights(model: nn.Module) -> None:
    """Have a checkpoint of an adapter hold its trainable tokens and ``modules_to_save`` too.

    Composer keeps only LoRA's matrices and biases, so a resume would start the rest anew.
    """
    if getattr(model, "using_peft", False) and model.should_save_peft_only:
        named = model.named_parameters(remove_duplicate=False)
        trained = {name for name, each in named if each.requires_grad and "lora_" not in name}
        if trained:
            vars(model)["state_dict"] = partial(_adapter_state, model, trained)


def _adapter_state(model: Any, trained: set[str], *args: Any, **kwargs: Any) -> dict[str, Any]:
    with patched(model, should_save_peft_only=False):
        whole = type(model).state_dict(model, *args, **kwargs)
    adapter = filter_state_dict_peft(whole, model.model.active_peft_config, "default", False)
    return {name: value for name, value in whole.items() if name in adapter or name in trained}


class WithOptionalState(Callback):
    """A callback that a run may resume with, though its checkpoint was saved without it."""

    def before_load(self, state: State, logger: Logger) -> None:
        self._end_loading = _allow_missing_state(state, type(self).__qualname__)

    def after_load(self, state: State, logger: Logger) -> None:
        self._end_loading()


def _allow_missing_state(state: State, callback_name: str) -> Callable[[], None]:
    """Do not ask a sharded checkpoint for this callback's state unless it has it.

    A sharded load fails on any missing key, and autoresume drops ``load_ignore_keys``. Every other
    key stays required. Returns the function that puts the user's load planner back.
    """
    config: Any = state.fsdp_config
    if config is None or not state.fsdp_sharded_state_dict_enabled:
        return lambda: None
    config_class = type(config)
    if hasattr(config_class, "optional_callbacks"):  # Another of ours has come first.
        config.optional_callbacks.append(callback_name)
        return lambda: None
    planner: Any = config.load_planner or DefaultLoadPlanner()
    set_up_planner, names = planner.set_up_planner, [callback_name]

    def set_up_without_missing_state(state_dict: Any, metadata: Any, *args: Any) -> None:
        for name in names:
            prefix = f"state.callbacks.{name}."
            if not any(key.startswith(prefix) for key in metadata.state_dict_metadata):
                state_dict.get("state", {}).get("callbacks", {}).pop(name, None)
        set_up_planner(state_dict, metadata, *args)

    planner.set_up_planner = set_up_without_missing_state
    # FSDP2's config has a read-only load_planner, so a subclass supplies ours for both versions.
    members = {"load_planner": property(lambda _: planner), "optional_callbacks": names}
    config.__class__ = type(config_class.__name__, (config_class,), members)

    def restore() -> None:
        config.__class__ = config_class
        del planner.set_up_planner

    return restore
