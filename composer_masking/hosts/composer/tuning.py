"""Run an objective under Composer: give it its models as verbs, and log its samples."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer import Logger, State

from composer_masking.batches import Batch
from composer_masking.config import StepOptions
from composer_masking.distributed import on_rank_zero
from composer_masking.engine.planner import Planner
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.verbs import Verbs
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.host import ComposerHost, declared_replicas
from composer_masking.models.driver import ModelDriver
from composer_masking.objectives.base import Context, Objective
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.plan.plan import Plan
from composer_masking.terminal import printable

#: Gives the size of a microbatch, and whether anything may be skipped. A retry changes both.
Limits = Callable[[], tuple[Budget, bool]]


class ComposerVerbs(Verbs):
    """The policy of a run with an objective, and any reference. All ranks must build it."""

    _limits: Limits

    def __init__(self, state: State, options: StepOptions, policy: ModelRunner) -> None:
        self._state, self.host, self._samplers = state, ComposerHost(state), {}
        self.objective: Objective = options.objective
        runners, reference = [policy], options.reference
        if frozen := reference and reference.load(state, policy.driver):
            runners.append(frozen.runner(self.host, options.skipping))
            self.vocabulary = reference.vocabulary
        if self.objective.spec.value_head is not None:
            policy.keep_hidden_states()  # Before any pass is compiled.
        weighting = replace(options.weighting, terms={})
        self._planner = Planner(self.host, policy.driver, weighting, options.skipping, runners)

    @property
    def driver(self) -> ModelDriver:
        return self._planner.runners[self._model_number].driver

    def begin(self, limits: Limits) -> None:
        """Have the objective begin a step or an evaluation, on the loader that is being read."""
        state, self._limits, reference = self._state, limits, None
        if (dataset_info := dataset_info_of(state.dataloader)) is None:
            raise MaskingError(
                f"{self.objective.name} reads its rows through the loader masked_finetuning",
                "set the loader's name to that",
            )
        if len(self._planner.runners) > 1:
            reference = copy(self)
            reference._model_number = 1
        is_training = state.dataloader is state.train_dataloader
        context = Context(
            self,
            reference,
            tokenizer=dataset_info.tokenizer,
            end_token=dataset_info.end_token,
            seed=state.rank_zero_seed,
            step=int(state.timestamp.batch) if is_training else None,
            max_seq_len=dataset_info.max_seq_len,
            width_multiple=dataset_info.pad_to_multiple_of,
            fields=dataset_info.columns,
            label_weights=dataset_info.labels,
            replicas=declared_replicas(state),
        )
        self.objective.begin(context)

    def close(self) -> None:
        for reference in self._planner.runners[1:]:
            reference.close()

    def _lent(self) -> AbstractContextManager[Planner]:
        return nullcontext(self._planner)

    def _plan_scoring(self, planner: Planner, mappings: Sequence[Batch]) -> Plan:
        (batch,), (budget, may_skip) = mappings, self._limits()
        planner.measure(lambda: batch)
        return planner.plan(
            batch, budget, lambda rows: [planner.read(rows)], may_skip=may_skip, may_move=False
        )


def log_completions(
    state: State, logger: Logger, objective: Objective, loader: str = "train"
) -> None:
    """Log a step's or an evaluation's samples, if they are due. All ranks must call."""
    if not (isinstance(objective, OnPolicy) and objective.samples):
        return
    interval, path = objective.options.completions_interval, objective.options.completions_file
    step = int(state.timestamp.batch)
    if loader == "train" and step % (interval or 1) and step != 1:
        return
    rows: list[dict[str, Any]] = [
        {
            "step": step,
            "row": sample.where,
            "prompt": sample.prompt,
            "completion": sample.completion,
            "finished": sample.is_finished,
            "reward": sample.reward,
            **{f"reward/{name}": value for name, value in sample.rewards.items()},
        }
        for sample in objective.samples
    ]
    if interval:
        cells = [list(map(_as_text, row.values())) for row in rows]
        logger.log_table(list(rows[0]), cells, f"completions/{loader}")
    if path:
        labelled = [{"run": state.run_name, "loader": loader, **row} for row in rows]
        on_rank_zero(lambda: _append(Path(path).expanduser(), labelled))


def _as_text(cell: Any) -> Any:
    return printable(cell, keep="\n\t") if isinstance(cell, str) else cell


def _append(path: Path, rows: list[dict[str, Any]]) -> None:
    def escaped(character: str) -> str:
        return character if printable(character) == character else json.dumps(character)[1:-1]

    lines = ("".join(map(escaped, json.dumps(row, ensure_ascii=False))) for row in rows)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
    except OSError as error:
        raise MaskingError(f"cannot write completions_file: {error}", "mend the path") from error
