"""One right gradient per batch, however it is cut into microbatches and spread over devices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use: the tensor functions do not need Composer, and `--help` does not need torch.
_MODULES = {
    "algorithms.distillation": ["Distillation"],
    "algorithms.kto_reference": ["KTOReference"],
    "algorithms.loss_token_weighting": ["LossTokenWeighting"],
    "algorithms.skip_masked_tokens": ["SkipMaskedTokens"],
    "callbacks.token_count_monitor": ["TokenCountMonitor"],
    "counting": ["get_num_tokens_in_batch", "get_token_counts"],
    "data.loader": ["build_masked_finetuning_loader"],
    "data_spec": ["build_data_spec"],
    "errors": ["MaskingError"],
    "masks": ["build_loss_mask"],
    "metrics": ["GroupedMean", "LossPerSource", "MaskedMean"],
    "models.dropout": ["disable_dropout"],
    "models.kto": ["KTOModel"],
    "models.ppo": ["PPOModel", "PPORollouts"],
    "models.scoring": ["collate_completions", "score_labels"],
    "objectives.distillation": ["distillation_loss"],
    "objectives.kto": ["estimate_kl_baseline", "kto_loss"],
    "objectives.logprobs": ["token_logprobs"],
    "objectives.ppo": ["estimate_advantages", "ppo_policy_loss", "ppo_value_loss"],
    "reductions": ["masked_mean", "masked_var", "masked_whiten", "reduce_loss"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)

if TYPE_CHECKING:
    from composer_masking.algorithms.distillation import Distillation as Distillation
    from composer_masking.algorithms.kto_reference import KTOReference as KTOReference
    from composer_masking.algorithms.loss_token_weighting import (
        LossTokenWeighting as LossTokenWeighting,
    )
    from composer_masking.algorithms.skip_masked_tokens import SkipMaskedTokens as SkipMaskedTokens
    from composer_masking.callbacks.token_count_monitor import (
        TokenCountMonitor as TokenCountMonitor,
    )
    from composer_masking.counting import get_num_tokens_in_batch as get_num_tokens_in_batch
    from composer_masking.counting import get_token_counts as get_token_counts
    from composer_masking.data.loader import (
        build_masked_finetuning_loader as build_masked_finetuning_loader,
    )
    from composer_masking.data_spec import build_data_spec as build_data_spec
    from composer_masking.errors import MaskingError as MaskingError
    from composer_masking.masks import build_loss_mask as build_loss_mask
    from composer_masking.metrics import GroupedMean as GroupedMean
    from composer_masking.metrics import LossPerSource as LossPerSource
    from composer_masking.metrics import MaskedMean as MaskedMean
    from composer_masking.models.dropout import disable_dropout as disable_dropout
    from composer_masking.models.kto import KTOModel as KTOModel
    from composer_masking.models.ppo import PPOModel as PPOModel
    from composer_masking.models.ppo import PPORollouts as PPORollouts
    from composer_masking.models.scoring import collate_completions as collate_completions
    from composer_masking.models.scoring import score_labels as score_labels
    from composer_masking.objectives.distillation import distillation_loss as distillation_loss
    from composer_masking.objectives.kto import estimate_kl_baseline as estimate_kl_baseline
    from composer_masking.objectives.kto import kto_loss as kto_loss
    from composer_masking.objectives.logprobs import token_logprobs as token_logprobs
    from composer_masking.objectives.ppo import estimate_advantages as estimate_advantages
    from composer_masking.objectives.ppo import ppo_policy_loss as ppo_policy_loss
    from composer_masking.objectives.ppo import ppo_value_loss as ppo_value_loss
    from composer_masking.reductions import masked_mean as masked_mean
    from composer_masking.reductions import masked_var as masked_var
    from composer_masking.reductions import masked_whiten as masked_whiten
    from composer_masking.reductions import reduce_loss as reduce_loss


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module(f"{__name__}.testing")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
