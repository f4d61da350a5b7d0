"""What the commands find, as plain values. `--json` prints these."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1


@dataclass
class Comparison:
    """One step at one microbatch size. Errors are relative to the reference."""

    step: int
    microbatch_size: int
    gradient_error: float
    loss: float
    reference_loss: float
    loss_errors: dict[str, float]
    passed: bool


@dataclass
class Cause:
    kind: str
    explanation: str
    cure: str
    yaml: str | None = None


@dataclass
class CheckReport:
    passed: bool
    world_size: int
    precision: str
    rounding_noise: float
    tolerance: float
    rows: list[int]
    targets: list[int]
    comparisons: list[Comparison]
    causes: list[Cause]
    cut_dependent: list[str]
    replaced: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: With `--plot`, each scored position's weight times the number of targets.
    weights: dict[str, Any] | None = None


@dataclass
class Span:
    kind: str  # input, prompt, trained or padding
    tokens: int
    text: str


@dataclass
class Finding:
    kind: str
    count: int
    description: str
    cure: str


@dataclass
class InspectReport:
    batches: int
    rows: int
    is_complete: bool
    totals: dict[str, int]
    per_row: dict[str, dict[str, int]]
    skipping: dict[str, int]
    findings: list[Finding]
    samples: list[list[Span]]
    notes: list[str] = field(default_factory=list)


def to_json(report: CheckReport | InspectReport) -> str:
    command = "check" if isinstance(report, CheckReport) else "inspect"
    fields = {"format_version": FORMAT_VERSION, "command": command, **asdict(report)}
    return json.dumps(_without_nan(fields), indent=2, allow_nan=False)


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so both become null."""
    if isinstance(value, dict):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
