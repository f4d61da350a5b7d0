"""What `check` finds, as plain values."""

from dataclasses import dataclass, field
from typing import Any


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
