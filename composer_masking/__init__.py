"""One right gradient per batch, however it is cut into microbatches and spread over devices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use: the tensor functions do not need Composer, and `--help` does not need torch.
_MODULES = {
    "algorithms.distillation": ["Distillation"],
    "algorithms.loss_token_weighting": ["LossTokenWeighting"],
    "algorithms.skip_masked_tokens": ["SkipMaskedTokens"],
    "callbacks.token_count_monitor": ["TokenCountMonitor"],
    "counting": ["get_num_tokens_in_batch"],
    "data_spec": ["build_data_spec"],
    "errors": ["MaskingError"],
    "masks": ["build_loss_mask"],
    "metrics": ["GroupedMean", "LossPerSource", "MaskedMean"],
    "objectives.distillation": ["distillation_loss"],
    "objectives.kto": ["estimate_kl_baseline", "kto_loss"],
    "objectives.logprobs": ["token_logprobs"],
    "objectives.ppo": ["estimate_advantages", "ppo_policy_loss", "ppo_value_loss"],
    "reductions": ["masked_mean", "masked_var", "masked_whiten", "reduce_loss"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module(f"{__name__}.testing")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
