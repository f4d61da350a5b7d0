"""What `inspect` finds, as plain values."""

from dataclasses import dataclass, field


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
