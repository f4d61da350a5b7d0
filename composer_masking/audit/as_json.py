"""A command's report as `--json` prints it."""

import json
import math
from dataclasses import asdict
from typing import Any

FORMAT_VERSION = 1


def to_json(command: str, report: Any) -> str:
    fields = {"format_version": FORMAT_VERSION, "command": command, **asdict(report)}
    return json.dumps(_without_nan(fields), indent=2, allow_nan=False)


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so both become null."""
    if isinstance(value, dict):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
