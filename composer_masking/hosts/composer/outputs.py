"""What Composer's callbacks and metrics get from a step, and how its metrics are logged."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from composer import Logger, State
from torch import Tensor
from torchmetrics import Metric

from composer_masking.config import IGNORE_INDEX
from composer_masking.heads.base import ChunkedPredictions, TargetScores
from composer_masking.hosts.composer.link import Metrics, TrainerLink
from composer_masking.metrics import LOGIT_ROWS, GroupedMean, LossPerSource
from composer_masking.models.driver import ModelDriver
from composer_masking.patching import full_name, patched
from composer_masking.plan.dataset_info import UNNAMED, dataset_info_of

_READS_LOSSES = (
    "composer.metrics.nlp.LanguageCrossEntropy",
    "composer.metrics.nlp.LanguagePerplexity",
    "composer_masking.metrics.LossPerSource",
)
_READS_HITS = (
    "composer.metrics.nlp.MaskedAccuracy",
    "llmfoundry.metrics.token_acc.TokenAccuracy",
)


class LazyOutputs(MutableMapping[Any, Any]):
    """Like the model's own outputs, but the logits are computed only if they are read."""

    predictions: ChunkedPredictions
    #: What the model's own loss would have been.
    own_loss: Tensor
    _values: dict[str, Any]
    _logits: Tensor | None
    _was_edited: bool

    def __init__(
        self, own: Mapping[str, Any], found: ChunkedPredictions, driver: ModelDriver
    ) -> None:
        router_loss = driver.router_loss(own)
        loss = found.means[0] if router_loss is None else found.means[0] + router_loss
        values = {**({"loss": loss} if driver.forward_returns_loss else {}), **own, "logits": None}
        vars(self).update(predictions=found, own_loss=loss, _values=values, _own=own)
        vars(self).update(_logits=None, _was_edited=False)

    def is_trained_as_computed(self, loss: Any) -> bool:
        """Return whether ``loss`` may use the gradient that the head has already taken."""
        logits, has_teacher = self._logits, len(self.predictions.means) > 1
        is_changed = loss is not self.own_loss or loss._version
        if self._was_edited or (is_changed and (has_teacher or logits is not None)):
            return False
        return logits is None or not (
            logits._version or logits._backward_hooks or logits.retains_grad
        )

    def standing_in(self, model: Any, *, for_metrics: bool) -> AbstractContextManager[None]:
        """Answer for the model's ``loss()``, or for its metrics, which would compute the logits."""
        if not for_metrics:
            return patched(model, loss=lambda *_: self.own_loss)
        return patched(
            model,
            eval_forward=lambda *_: self.predictions.scores(),
            update_metric=lambda _, scores, metric: update_metric(metric, scores),
        )

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        key = list(self)[key] if isinstance(key, int) else key
        if key == "logits" and self._values[key] is None:
            with torch.set_grad_enabled(self.own_loss.requires_grad):
                self._values[key] = vars(self)["_logits"] = self.predictions.make_logits()
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        vars(self)["_was_edited"] |= key in self._values
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self else getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def is_standard(metric: Metric) -> bool:
    """Return whether a metric is known to read only each target's loss, or whether it was a hit."""
    return full_name(type(metric)) in _READS_LOSSES + _READS_HITS


def update_metric(metric: Metric, scores: TargetScores) -> None:
    """Give a standard metric logits of two classes, from which it gets these very scores."""
    if full_name(type(metric)) in _READS_HITS:
        columns = [scores.hits.float(), (~scores.hits).float()]
    else:
        losses = scores.losses.float().clamp(min=0)
        columns = [-losses, (-torch.expm1(-losses)).log()]
    # One more position, which is ignored, keeps the tensors from being empty.
    logits = F.pad(torch.stack(columns, dim=1), (0, 0, 0, 1))[None].to(metric.device)
    labels = logits.new_zeros(logits.shape[:2], dtype=torch.long)
    labels[:, -1] = IGNORE_INDEX
    if getattr(metric, "needs_batch", False):
        rows = F.pad(scores.microbatch.targets.rows, (0, 1))[None].to(metric.device)
        metric.update({**scores.microbatch.batch, LOGIT_ROWS: rows}, logits, labels)
    else:
        metric.update(logits, labels)


def log_groups_by_name(state: State, logger: Logger, *, hide_empty_steps: bool) -> None:
    """Log each group of a metric under its own key, and optionally hide an empty step's 0 / 0."""
    link = TrainerLink.of(state)

    def log_groups_and_keep_the_rest(label: str, metrics: Metrics) -> Metrics:
        is_train = label == "train"
        plan = link.plan if is_train and hide_empty_steps else None
        had_no_targets = plan is not None and not plan.global_counts.targets
        kept = {}
        for name, metric in metrics.items():
            value = metric.compute() if had_no_targets or isinstance(metric, GroupedMean) else None
            if isinstance(metric, GroupedMean) and isinstance(value, Mapping):
                names = _source_names(state, metric)
                groups = {f"{name}/{names.get(key, key)}": mean for key, mean in value.items()}
                logger.log_metrics({f"metrics/{label}/{key}": mean for key, mean in groups.items()})
                (state.train_metric_values if is_train else state.eval_metric_values).update(groups)
            elif not (had_no_targets and isinstance(value, Tensor) and value.isnan().any()):
                kept[name] = metric
        return kept

    link.filter_metrics(log_groups_and_keep_the_rest)


def _source_names(state: State, metric: GroupedMean) -> dict[str, str]:
    # A metric named in a YAML gets no arguments, and each loader has sources of its own.
    dataset_info = dataset_info_of(state.dataloader)
    if dataset_info is None or not (
        isinstance(metric, LossPerSource) and metric.key == "source_id"
    ):
        return {}
    return {str(at): name for at, name in enumerate(dataset_info.source_names or [UNNAMED])}
