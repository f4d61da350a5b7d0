"""Let our callbacks join a run whose sharded checkpoint has no state of theirs."""

from collections.abc import Callable
from typing import Any

from composer import State
from torch.distributed.checkpoint import DefaultLoadPlanner


def allow_missing_state(state: State, callback_name: str) -> Callable[[], None]:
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
