"""What a run logs under ``tokens/``."""

from dataclasses import dataclass

from composer_masking.distributed import Ranks
from composer_masking.plan.dataset_info import DatasetInfo
from composer_masking.plan.plan import Plan


@dataclass
class TokenLog:
    """Describes each step's tokens, and adds up those of the run."""

    total: int = 0
    loss_generating: int = 0

    def of_step(
        self, plan: Plan, dataset_info: DatasetInfo | None, ranks: Ranks, replicas: float = 1
    ) -> dict[str, float]:
        """Return the log keys of a step, whose rows ``replicas`` ranks share. All must call."""
        summed = {
            **{f"step/{key}": count for key, count in plan.token_counts.items()},
            "step/bytes_exchanged": sum(rank.bytes_sent for rank in plan.ranks),
            "microbatch/empty": plan.empty_microbatches,
        }
        step = {key: round(count / replicas) for key, count in summed.items()}
        self.total += step["step/total"]
        self.loss_generating += step["step/loss_generating"]
        fewest, most = plan.targets_per_microbatch
        rank_targets = [int(rank.counts.targets) for rank in plan.ranks]
        values = {
            **step,
            "step/effective": plan.global_counts.effective_targets / replicas,
            "microbatch/loss_generating_min": fewest,
            "microbatch/loss_generating_max": most,
            "rank/loss_generating_min": min(rank_targets),
            "rank/loss_generating_max": max(rank_targets),
            "rank/body_positions_min": min(plan.body_positions_by_rank),
            "rank/body_positions_max": max(plan.body_positions_by_rank),
            **{f"cumulative/{key}": count for key, count in vars(self).items()},
            **{
                f"source/{name}/loss_generating": round(count / replicas)
                for name, count in _targets_by_source(plan, dataset_info, ranks).items()
            },
        }
        return {f"tokens/{key}": value for key, value in values.items()}


def _targets_by_source(
    plan: Plan, dataset_info: DatasetInfo | None, ranks: Ranks
) -> dict[str, float]:
    if dataset_info is None or not dataset_info.source_names:
        return {}
    counts = [0.0] * len(dataset_info.source_names)
    for rows in plan.sources:
        for source, example in zip(rows.batch["source_id"].tolist(), rows.examples, strict=True):
            if example.is_needed:  # Or it has run on another rank, which counts it.
                counts[source] += example.counts.targets
    by_source = zip(*ranks.gather(counts), strict=True)
    return dict(zip(dataset_info.source_names, map(sum, by_source), strict=True))
