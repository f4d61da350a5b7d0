"""Keep the samples of PPO and GRPO for a person to read."""

import json
from pathlib import Path
from typing import Any

from composer_masking.distributed import on_rank_zero
from composer_masking.errors import MaskingError
from composer_masking.objectives.base import Objective
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.terminal import printable


def keep_completions(
    objective: Objective, step: int, run_name: str, loader: str
) -> tuple[list[str], list[list[Any]]] | None:
    """Write the samples that are due to their file. Return any table's columns and rows.

    All ranks must call.
    """
    if not (isinstance(objective, OnPolicy) and objective.samples):
        return None
    interval, path = objective.options.completions_interval, objective.options.completions_file
    if loader == "train" and step % (interval or 1) and step != 1:
        return None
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
    if path:
        labelled = [{"run": run_name, "loader": loader, **row} for row in rows]
        on_rank_zero(lambda: _append(Path(path).expanduser(), labelled))
    cells = [list(map(_as_text, row.values())) for row in rows]
    return (list(rows[0]), cells) if interval else None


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
