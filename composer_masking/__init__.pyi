from . import testing as testing
from .adapters.dropout import disable_dropout as disable_dropout
from .algorithms.distillation import Distillation as Distillation
from .algorithms.kto_reference import KTOReference as KTOReference
from .algorithms.loss_token_weighting import (
    LossTokenWeighting as LossTokenWeighting,
)
from .algorithms.policy_optimization import PolicyOptimization as PolicyOptimization
from .algorithms.preference_tuning import PreferenceTuning as PreferenceTuning
from .algorithms.skip_masked_tokens import SkipMaskedTokens as SkipMaskedTokens
from .callbacks.token_count_monitor import (
    TokenCountMonitor as TokenCountMonitor,
)
from .counting import get_num_tokens_in_batch as get_num_tokens_in_batch
from .counting import get_token_counts as get_token_counts
from .data.loader import (
    build_masked_finetuning_loader as build_masked_finetuning_loader,
)
from .data_spec import build_data_spec as build_data_spec
from .errors import MaskingError as MaskingError
from .masks import build_loss_mask as build_loss_mask
from .metrics import GroupedMean as GroupedMean
from .metrics import LossPerSource as LossPerSource
from .metrics import MaskedMean as MaskedMean
from .models.kto import KTOModel as KTOModel
from .models.ppo import PPOModel as PPOModel
from .models.ppo import PPORollouts as PPORollouts
from .models.scoring import collate_completions as collate_completions
from .models.scoring import score_labels as score_labels
from .objectives.distillation import distillation_loss as distillation_loss
from .objectives.dpo import dpo_loss as dpo_loss
from .objectives.grpo import group_advantages as group_advantages
from .objectives.grpo import kl_penalty as kl_penalty
from .objectives.kto import estimate_kl_baseline as estimate_kl_baseline
from .objectives.kto import kto_loss as kto_loss
from .objectives.logprobs import token_logprobs as token_logprobs
from .objectives.ppo import estimate_advantages as estimate_advantages
from .objectives.ppo import ppo_policy_loss as ppo_policy_loss
from .objectives.ppo import ppo_value_loss as ppo_value_loss
from .reductions import masked_mean as masked_mean
from .reductions import masked_var as masked_var
from .reductions import masked_whiten as masked_whiten
from .reductions import reduce_loss as reduce_loss

__version__: str
