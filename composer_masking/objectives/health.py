"""What a policy's samples say about its run: the numbers that are logged, and the warnings."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from composer_masking.config import PolicyOptions
from composer_masking.errors import WarnOnce
from composer_masking.objectives.rollouts import Sample

# A warning waits for this many steps, or for this many samples.
_ENOUGH_STEPS, _ENOUGH_SAMPLES = 3, 32


def describe_samples(samples: Sequence[Sample]) -> dict[str, float]:
    """Return what is logged of all ranks' samples in a step, or in an evaluation."""
    if not samples:
        return {}
    lengths, rewards = [each.length for each in samples], [each.reward for each in samples]
    values = {
        "reward": fmean(rewards),
        "reward_std": pstdev(rewards),
        "completion_length": fmean(lengths),
        "completion_length_min": min(lengths),
        "completion_length_max": max(lengths),
        "truncated_fraction": fmean(not each.is_finished for each in samples),
    }
    if len(groups := _rewards_by_prompt(samples)) < len(samples):
        values["equal_rewards_fraction"] = fmean(len(set(group)) == 1 for group in groups)
    for name in samples[0].rewards:
        if parts := [part for each in samples if (part := each.rewards[name]) is not None]:
            values[f"reward/{name}"] = fmean(parts)
    return values


def _rewards_by_prompt(samples: Sequence[Sample]) -> list[list[float]]:
    groups: list[list[float]] = []
    for sample in samples:
        groups += [] if sample.number else [[]]
        groups[-1].append(sample.reward)
    return groups


class SampleWatch:
    """Warns once of each thing that would keep a run from learning."""

    def __init__(self, options: PolicyOptions) -> None:
        self._options, self._steps = options, 0
        self._recent: list[Sample] = []
        self._once = WarnOnce()
        self._is_first_look = True

    def observe(self, samples: Sequence[Sample]) -> None:
        self._steps += bool(samples)
        self._recent += samples
        if self._steps < _ENOUGH_STEPS and len(self._recent) < _ENOUGH_SAMPLES:
            return
        recent, self._recent, self._steps = self._recent, [], 0
        share = fmean(not each.is_finished for each in recent)
        if share > 0.5:
            self._warn(
                "unfinished",
                f"{share:.0%} of the completions are cut off at {self._options.max_new_tokens} "
                "tokens, so the reward judges unfinished answers",
                "raise max_new_tokens",
            )
        if any(each.rewards and set(each.rewards.values()) == {None} for each in recent):
            self._warn("abstain", "every reward gave None for a completion, which counts as 0")
        if self._is_first_look:  # Later, equal rewards may mean that the task has been learnt.
            self._is_first_look = False
            self._warn_of_constant_rewards(recent)

    def _warn_of_constant_rewards(self, samples: list[Sample]) -> None:
        cure = "raise temperature or samples_per_prompt, or set completions_file to see why"
        for name in samples[0].rewards:
            if len({each.rewards[name] for each in samples} - {None}) == 1:
                what = f"the reward {name} never varies in the first {len(samples)} completions"
                self._warn(f"reward {name}", f"{what}, so it teaches nothing", cure)
        is_grouped = self._options.objective == "grpo"
        groups = _rewards_by_prompt(samples) if is_grouped else [[each.reward for each in samples]]
        if all(len(set(group)) == 1 for group in groups):
            what = f"the reward never varies{' within a group' * is_grouped}"
            self._warn(
                "constant",
                f"{what} in the first {len(samples)} completions, so nothing is learnt",
                cure,
            )

    def _warn(self, topic: str, problem: str, cure: str = "") -> None:
        self._once(f"policy_optimization: {problem}", cure, key="policy_optimization", topic=topic)
