from . import testing as testing
from .counting import get_num_tokens_in_batch as get_num_tokens_in_batch
from .counting import get_token_counts as get_token_counts
from .engine.distillation import distillation_loss as distillation_loss
from .engine.engine import Engine as Engine
from .errors import MaskingError as MaskingError
from .hosts.composer.algorithms import Distillation as Distillation
from .hosts.composer.algorithms import (
    LossTokenWeighting as LossTokenWeighting,
)
from .hosts.composer.algorithms import PolicyOptimization as PolicyOptimization
from .hosts.composer.algorithms import PreferenceTuning as PreferenceTuning
from .hosts.composer.algorithms import SkipMaskedTokens as SkipMaskedTokens
from .hosts.composer.data_spec import build_data_spec as build_data_spec
from .hosts.composer.loader import (
    build_masked_finetuning_loader as build_masked_finetuning_loader,
)
from .hosts.composer.monitor import (
    TokenCountMonitor as TokenCountMonitor,
)
from .hosts.transformers.attachment import attach as attach
from .masks import build_loss_mask as build_loss_mask
from .metrics import GroupedMean as GroupedMean
from .metrics import LossPerSource as LossPerSource
from .metrics import MaskedMean as MaskedMean
from .models.switches import disable_dropout as disable_dropout
from .objectives.dpo import dpo_loss as dpo_loss
from .objectives.grpo import group_advantages as group_advantages
from .objectives.kto import estimate_kl_baseline as estimate_kl_baseline
from .objectives.kto import kto_loss as kto_loss
from .objectives.logprobs import token_logprobs as token_logprobs
from .objectives.on_policy import kl_penalty as kl_penalty
from .objectives.on_policy import ppo_policy_loss as ppo_policy_loss
from .objectives.ppo import estimate_advantages as estimate_advantages
from .objectives.ppo import ppo_value_loss as ppo_value_loss
from .plan.columns import collate_completions as collate_completions
from .reductions import masked_mean as masked_mean
from .reductions import masked_var as masked_var
from .reductions import masked_whiten as masked_whiten
from .reductions import reduce_loss as reduce_loss

__version__: str
