"""What `check` is asked, and what it finds, as plain values."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CheckRequest:
    path: Path
    overrides: list[str]
    steps: int = 2
    rows: int | None = None
    microbatch_sizes: tuple[int, ...] = ()
    world_size: int = 1
    shrink: bool = False
    keeps_compile: bool = False
    shift_labels: bool | None = None
    read_remote: bool = False
    with_weights: bool = False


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
    microbatches: int = 0  # The most on any rank.
    skips: bool = True  # False if skip_masked_tokens was left out, to get another cut.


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
    not_covered: list[str] = field(default_factory=list)
    #: The ways to skip work that the replays used.
    ran: list[str] = field(default_factory=list)
    #: After a failure: whether the cuts differ from each other, and not only from the reference.
    depends_on_the_cut: bool | None = None
    #: With `--plot`, each scored position's weight times the number of targets.
    weights: dict[str, Any] | None = None
