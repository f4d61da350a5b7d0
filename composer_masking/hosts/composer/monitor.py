"""The callback ``token_count_monitor``, which logs what each step trained on."""

from dataclasses import replace
from typing import Any

from composer import Event, Logger, State

from composer_masking.batches import by_name
from composer_masking.config import MonitorOptions, Unit, WeightingOptions
from composer_masking.counting import Counts
from composer_masking.engine.planner import Planner
from composer_masking.errors import WarnOnce, describe_error, require_format, warn
from composer_masking.hosts.composer.algorithms import step_algorithms
from composer_masking.hosts.composer.checkpoints import WithOptionalState
from composer_masking.hosts.composer.host import (
    ComposerHost,
    count_replicas,
    ranks_of,
    retry_if_any_rank_is_out_of_memory,
)
from composer_masking.hosts.composer.link import (
    StepGenerator,
    TrainerLink,
    after,
    counts_one_token_type,
    require_supported_composer,
)
from composer_masking.hosts.composer.outputs import log_groups_by_name
from composer_masking.masks import MaskRule, has_row_labels
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import dataset_info_of, dropped_weight_columns
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.layout import AsGiven
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.train.counts import TokenLog

FORMAT_VERSION = 1
ONE_COUNT_FOR_ALL = (
    "the DataSpec's get_num_tokens_in_batch returns one number, so Composer takes every token for "
    "a loss-generating one",
    "pass composer_masking.get_token_counts, which returns each type",
)


class TokenCountMonitor(MonitorOptions, WithOptionalState):
    """Log under ``tokens/`` what each step trained on. It changes nothing about the step.

    Its arguments are those of :class:`MonitorOptions`. They apply only when none of this library's
    algorithms is in the run, as those set the mask rule.

    >>> TokenCountMonitor().state_dict()
    {'format_version': 1, 'total': 0, 'loss_generating': 0}
    """

    def __post_init__(self) -> None:
        require_supported_composer()
        super().__post_init__()
        self._weighting = WeightingOptions(**vars(MonitorOptions.of(self)))
        self._log = TokenLog()

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self._log)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_format("the checkpoint's token count", state.get("format_version"), FORMAT_VERSION)
        self._log = TokenLog(int(state["total"]), int(state["loss_generating"]))

    def fit_start(self, state: State, logger: Logger) -> None:
        for column in dropped_weight_columns(state.dataloader):
            warn(
                f"the train shards have a {column} column, which this loader drops",
                "use the loader masked_finetuning, with loss_token_weighting under algorithms",
            )
        if not step_algorithms(state):
            link = TrainerLink.of(state)
            link.restore()
            counter = StockStepCounter(state, link, self._weighting)
            link.direct_steps(lambda loop: loop.run(counter.step(loop.microbatches)))
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        if not step_algorithms(state):
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def fit_end(self, state: State, logger: Logger) -> None:
        TrainerLink.of(state).restore()

    def batch_end(self, state: State, logger: Logger) -> None:
        # Only here, as SAM and an out-of-memory retry go through a step's other events again.
        plan = TrainerLink.of(state).plan
        if plan is None:
            return
        dataset_info, replicas = dataset_info_of(state.dataloader), count_replicas(state, plan)
        logger.log_metrics(self._log.of_step(plan, dataset_info, ranks_of(state), replicas))


class StockStepCounter:
    """Counts a step that Composer weights by itself. It never changes the step, or ends the run."""

    def __init__(self, state: State, link: TrainerLink, weighting: WeightingOptions) -> None:
        self.state, self.link, self.weighting = state, link, weighting
        self.planner = Planner(ComposerHost(state), link.driver, weighting)
        self.warn = WarnOnce()

    def step(self, pieces: list[Any]) -> StepGenerator:
        yield after(Event.BEFORE_TRAIN_BATCH)
        retry_if_any_rank_is_out_of_memory(self.state)
        try:
            self.planner.measure(lambda: pieces[0], self.link.data_spec.microbatch_transforms)
            self.link.plan = self.planner.agree(lambda: self._plan_locally(pieces))
        except Exception as error:
            self.link.plan = None
            self.warn(
                "token_count_monitor logs nothing for a step that it cannot count: "
                + describe_error(error),
                topic="cannot count",
            )

    def _plan_locally(self, pieces: list[Any]) -> Plan:
        rule = self._rule(pieces[0])
        sources = [read_examples(piece, rule, self.weighting) for piece in pieces]
        plan = make_plan(sources, AsGiven(), Budget())
        (stats,) = plan.ranks
        weighed = Counts.total(self._weights_given(source, rule) for source in sources)
        counts = replace(stats.counts, weight=weighed.weight, weight_squared=weighed.weight_squared)
        counts_prompts = counts.targets + len(plan.cut) * len(sources[0].examples) < counts.tokens
        if counts_one_token_type(self.link.data_spec) or (
            self.link.accumulates_on_tokens and counts_prompts and weighed.weight == counts.tokens
        ):
            self.warn(*ONE_COUNT_FOR_ALL)
        if any(map(self._loses_its_mask, sources)):
            self.warn(
                "the batch has a loss_mask, and no algorithm applies it",
                "unless the model's own loss does, add loss_token_weighting under algorithms",
            )
        return plan.among([replace(stats, counts=counts)])

    def _loses_its_mask(self, source: ExampleBatch) -> bool:
        named = by_name(source.batch, self.weighting.target_key)
        if named.get("loss_mask") is None:
            return False
        unweighted = self._rule(source.batch).weights({**named, "loss_mask": None})
        return not source.weights.equal(unweighted.cpu().double())

    def _rule(self, batch: Any) -> MaskRule:
        driver, weighting = self.planner.driver, self.weighting
        is_per_row = has_row_labels(by_name(batch, weighting.target_key))
        if not is_per_row and driver.shifts(weighting) is None:
            self.warn(
                f"cannot tell whether {driver.name} shifts its labels, so tokens are counted as "
                "for a causal model",
                "set shift_labels in token_count_monitor",
            )
            weighting = replace(weighting, shift_labels=True)
        return driver.rule(weighting, batch)

    def _weights_given(self, source: ExampleBatch, rule: MaskRule) -> Counts:
        # Composer gives the microbatch a share, and the model spreads it evenly over every label
        # that is not ignored, whatever the masks say.
        data_spec = self.link.data_spec
        share: float
        if self.link.accumulates_on_tokens:
            share = data_spec.get_num_tokens_in_batch(source.batch, token_type=Unit.TARGETS.value)
        else:
            share = data_spec.get_num_samples_in_batch(source.batch)
        labels = by_name(source.batch, self.weighting.target_key)["labels"]
        labels = labels.reshape(len(labels), -1)[:, int(source.shifts) :]
        num_scored = int((labels != rule.ignore_index).sum())
        if not num_scored:
            return Counts()
        return Counts(weight=float(share), weight_squared=float(share) ** 2 / num_scored)
