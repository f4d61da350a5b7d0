"""YAML ``policy_optimization``."""

import math
from collections.abc import Callable
from typing import Any

from composer_masking.algorithms.tuning import TuningAlgorithm, own_arguments
from composer_masking.errors import (
    choose,
    require_count,
    require_number,
    require_positive,
    yaml_key,
)
from composer_masking.loss.frozen import ModelOrConfig, name_of
from composer_masking.tuning.grpo import GRPO
from composer_masking.tuning.ppo import PPO
from composer_masking.tuning.reference import Reference
from composer_masking.tuning.rewards import Reward
from composer_masking.tuning.rollouts import Rollouts


class PolicyOptimization(TuningAlgorithm):
    """Train a stock language model with PPO or GRPO, on prompts from ``masked_finetuning``.

    Args:
        objective: ``ppo`` or ``grpo``.
        reward: A function, or its name as ``module:function``. It gets the keywords ``prompts``,
            ``completions`` and every other column, each a list, and returns a list of numbers.
        reference: As in ``PreferenceTuning``. Without one, a ``kl_weight`` of 0 runs none.
        max_new_tokens, temperature: How completions are sampled, and scored.
        samples_per_prompt: The default is 8 for GRPO, and 1 for PPO.
        sampling_batch_size: How many completions a rank samples at once. The default is all.
        kl_weight: The weight of the distance from the reference.
        clip_range: How far a probability ratio, or a value, may move and still be trained.
        steps_per_rollout: How many steps train on each sample, beside their own new ones.
        gamma, lam: For PPO, as in ``estimate_advantages``. The defaults are 1 and 0.95.
        value_weight, value_lr: For PPO, the value loss's weight, by default 0.1, and the value
            head's learning rate, by default 0.001.
    """

    @yaml_key("policy_optimization")
    def __init__(
        self,
        objective: str,
        reward: str | Callable[..., Any],
        *,
        reference: ModelOrConfig | None = None,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        samples_per_prompt: int | None = None,
        sampling_batch_size: int | None = None,
        kl_weight: float = 0.05,
        clip_range: float = 0.2,
        steps_per_rollout: int = 1,
        gamma: float | None = None,
        lam: float | None = None,
        value_weight: float | None = None,
        value_lr: float | None = None,
    ) -> None:
        objective = choose("objective", objective, ("ppo", "grpo"))
        is_grpo = objective == "grpo"
        if samples_per_prompt is None:
            samples_per_prompt = 8 if is_grpo else 1
        if sampling_batch_size is not None:
            require_count("sampling_batch_size", sampling_batch_size)
        sampling: dict[str, Any] = {
            "max_new_tokens": require_count("max_new_tokens", max_new_tokens),
            "temperature": require_positive("temperature", temperature),
            "samples_per_prompt": require_count(
                "samples_per_prompt", samples_per_prompt, 1 + is_grpo
            ),
        }
        of_ppo = {"gamma": gamma, "lam": lam, "value_weight": value_weight, "value_lr": value_lr}
        arguments = {
            "kl_weight": kl_weight,
            "clip_range": clip_range,
            "steps_per_rollout": require_count("steps_per_rollout", steps_per_rollout),
            **own_arguments(objective, "ppo", **of_ppo),
        }
        for name, value in arguments.items():
            require_number(name, value, 0, 1 if name in ("gamma", "lam") else math.inf)
        named = {} if reference is None else {"reference": name_of("reference", reference)}
        rollouts = Rollouts(Reward(reward), sampling_batch_size=sampling_batch_size, **sampling)
        frozen = Reference(reference) if kl_weight or named else None
        self.arguments = {**sampling, **arguments}
        self.objective = (GRPO if is_grpo else PPO)(frozen, rollouts, **arguments)
        super().__init__(
            objective=objective, reward=rollouts.reward.name, **self.arguments, **named
        )
