"""The settings that the algorithms give to the one step that they share."""

from dataclasses import dataclass, field

from composer_masking.loss.objective import Objective
from composer_masking.plan.weighting import Weighting
from composer_masking.tuning.base import PolicyObjective


@dataclass
class StepOptions:
    weighting: Weighting = field(default_factory=Weighting)
    trim_padding: bool = False
    sparse_logits: bool = False
    remove_padding: bool = False
    share_prefixes: bool = False
    chunk_logits: bool = False
    balance_ranks: bool = False
    objectives: list[Objective] = field(default_factory=list)
    policy_objective: PolicyObjective | None = None
