"""Show what a policy wrote: as a table in Composer's loggers, and in a JSONL file."""

import json
from pathlib import Path
from typing import Any

from composer import Logger, State

from composer_masking.distributed import on_rank_zero
from composer_masking.errors import MaskingError
from composer_masking.objectives.base import Objective
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.terminal import printable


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
