"""What a pass over some rows has found: enough to describe them, and to warn once of each loss."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from composer_masking.data.settings import MAX_SOURCES
from composer_masking.data.token_rows import TokenRow
from composer_masking.errors import MaskingError, counted, quote
from composer_masking.plan.contents import UNNAMED, Kind

_MAX_NOTES = 256
# What happened to the rows, and the cure.
_WARNINGS = {
    "answers_cut": ("cut an answer short", "raise max_seq_len, or set too_long: drop"),
    "prompts_cut": ("cut the prompt short", "raise max_seq_len, or set too_long: drop"),
    "rows_too_long": ("dropped a row that is too long", "raise max_seq_len"),
    "rows_empty": ("dropped a row whose prompt or answer is empty", "mend or remove such rows"),
    "special_token_in_text": (
        "found a special token's spelling in the text, where it becomes that token",
        "take it out, unless that is meant",
    ),
    "context_dropped": (
        "saw the chat template leave the tools or a message out of the prompt",
        "use a template that writes them",
    ),
    "template_borrowed": (
        "used llm-foundry's ChatML, as the tokenizer has no chat template",
        "set tokenizer.kwargs.chat_template to the one that inference will use",
    ),
    "no_end_token": (
        "saw the chat template end a turn without a special token, so nothing teaches a stop",
        "end each turn with one",
    ),
}


@dataclass
class Summary:
    rows: int = 0  # Those that are kept.
    tokens: int = 0
    #: These two hold where each was first seen.
    kinds: dict[str, str] = field(default_factory=dict)
    weighted: dict[str, str] = field(default_factory=dict)
    sources: dict[str, bool] = field(default_factory=dict)  # Whether a row or the config named it.
    columns: dict[str, None] = field(default_factory=dict)
    end_token: int | None = None
    #: For each kind of note and its column, how often it was made, and where first.
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, text: str) -> "Summary":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def add(self, row: TokenRow) -> None:
        for note in row.notes:
            self._note(":".join(note), 1, row.where)
        self._kind(row.kind.value, row.where)
        if not row.examples:
            return
        self.rows += 1
        self.tokens += sum(len(example.input_ids) for example in row.examples)
        self._source(UNNAMED if row.source is None else row.source, row.source is not None)
        if row.weight not in (0, 1):
            self.weighted.setdefault("row", row.where)
        if any(not set(example.weights) <= {0, 1} for example in row.examples):
            self.weighted.setdefault("target", row.where)
        if row.kind == Kind.PROMPTS:
            self.columns.update(dict.fromkeys(json.loads(row.columns)))
            self.end_token = self.end_token if row.end_token is None else row.end_token

    def join(self, later: "Summary") -> None:
        self.rows, self.tokens = self.rows + later.rows, self.tokens + later.tokens
        self.weighted = {**later.weighted, **self.weighted}
        self.columns.update(later.columns)
        self.end_token = self.end_token if later.end_token is None else later.end_token
        for kind, where in later.kinds.items():
            self._kind(kind, where)
        for name, is_named in later.sources.items():
            self._source(name, is_named)
        for note, (count, where) in later.notes.items():
            self._note(note, count, where)

    def warnings(self) -> Iterator[str]:
        ignored = []
        for note, (count, where) in self.notes.items():
            kind, _, column = note.partition(":")
            if kind == "column_ignored":
                ignored.append(f"{quote(column)} (first in {where})")
            elif kind in _WARNINGS:
                what, cure = _WARNINGS[kind]
                times = counted(count, "row")
                yield f"masked_finetuning {what} ({times}, first {where}); {cure}"
        if ignored:
            yield f"masked_finetuning ignores these columns: {', '.join(ignored)}"

    def _note(self, note: str, count: int, where: str) -> None:
        # Each row may have keys of its own.
        if note in self.notes or len(self.notes) < _MAX_NOTES or note.endswith(":"):
            before, first = self.notes.get(note, (0, where))
            self.notes[note] = before + count, first

    def _kind(self, kind: str, where: str) -> None:
        self.kinds.setdefault(kind, where)
        judged = {Kind.PAIRS.value, Kind.LABELLED.value}
        for other, first in self.kinds.items():
            if other != kind and not {kind, other} <= judged:
                raise MaskingError(
                    f"{where} has {kind}, but {first} has {other}; one loader trains one "
                    "objective, so give the row what it lacks, or remove it"
                )

    def _source(self, name: str, is_named: bool) -> None:
        self.sources[name] = self.sources.get(name, False) or is_named
        if len(self.sources) > MAX_SOURCES:
            raise MaskingError(
                f"with {quote(name)}, the rows name more than the limit of {MAX_SOURCES} sources; "
                "use fewer, or list source in the loader's ignore_columns"
            )
