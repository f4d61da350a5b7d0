"""What `inspect` finds, as plain values. A row is the data's, and an example is one sequence."""

from dataclasses import dataclass, field


@dataclass
class Span:
    kind: str  # input, prompt, trained or padding
    tokens: int
    text: str
    weight: float = 0.0


@dataclass
class Finding:
    kind: str
    count: int
    description: str  # It follows the count.
    cure: str
    #: One case: its file and line, and some of its text.
    where: str | None = None
    example: str | None = None


@dataclass
class LoaderReport:
    loader: str  # Its key in the config.
    batches: int
    rows: int  # Format version 1 gives this name to the number of examples.
    is_complete: bool
    totals: dict[str, int]
    per_row: dict[str, dict[str, int]]
    skipping: dict[str, int]
    findings: list[Finding]
    samples: list[list[Span]]
    sample_titles: list[str]
    data_rows: int | None
    max_seq_len: int | None
    #: For 95%, 99% and 100% of the rows, the least max_seq_len that keeps their answers whole.
    whole_at: dict[str, int]
    #: Pairs of a length, and how many rows need it.
    lengths: list[list[int]]
    sources: dict[str, dict[str, float]]
    looked_for: list[str]
    notes: list[str]


@dataclass
class InspectReport(LoaderReport):
    """The train loader's, with the others'."""

    eval_loaders: list[LoaderReport] = field(default_factory=list)

    @property
    def has_findings(self) -> bool:
        return any(each.findings for each in (self, *self.eval_loaders))
