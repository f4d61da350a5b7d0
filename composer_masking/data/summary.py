"""What a pass over some rows has found: enough to describe them, and to warn once of each loss."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from composer_masking.data.notes import ABOUT_COLUMNS, LIST_THEM, WARNINGS
from composer_masking.data.settings import MAX_SOURCES, Reading, Source
from composer_masking.data.tokenizing import TokenRow
from composer_masking.errors import MaskingError, MaskingWarning, NeedsSetting, counted, quote
from composer_masking.plan.dataset_info import UNNAMED, RowKind, SourceTargets

_MAX_NOTES = 256
_SUMMED = "rows tokens targets lost useful_rows held_out_rows desirable undesirable".split()


@dataclass
class Summary:
    """The counts and the notes of some rows, from which the loader's warnings are made."""

    rows: int = 0  # Those that are kept.
    tokens: int = 0
    targets: int = 0
    lost: int = 0
    #: The least ``max_seq_len`` that would lose no target.
    needed_length: int = 0
    #: The rows that have something to train on, and how many of those are held out.
    useful_rows: int = 0
    held_out_rows: int = 0
    #: The weight of the desirable answers, and of the undesirable ones.
    desirable: float = 0
    undesirable: float = 0
    #: These two hold where each was first seen.
    kinds: dict[str, str] = field(default_factory=dict)
    weighted: dict[str, str] = field(default_factory=dict)
    sources: dict[str, bool] = field(default_factory=dict)  # Whether a row or the config named it.
    columns: dict[str, None] = field(default_factory=dict)
    end_token: int | None = None
    #: For each length that prompts without an answer need, how many do. JSON's keys are text.
    prompt_lengths: dict[str, int] = field(default_factory=dict)
    #: For each kind of note and its detail, how often it was made, and where first.
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable["Summary"]) -> "Summary":
        whole = cls()
        for part in parts:
            whole._join(part)
        return whole

    def add(self, row: TokenRow) -> None:
        for note in row.notes:
            self._note(":".join(note), 1, row.where)
        self._kind(row.kind.value, row.where)
        self.lost += row.lost
        self.needed_length = max(self.needed_length, row.needed_length)
        if row.kind == RowKind.PROMPTS and row.needed_length:
            self._count_prompts({str(row.needed_length): 1})
        if not row.examples:
            return
        self.rows += len(row.pieces())
        self.targets += row.targets
        share = row.weight / max(len(row.desirable), 1)
        self.desirable += share * row.desirable.count(True)
        self.undesirable += share * row.desirable.count(False)
        if row.targets or row.kind == RowKind.PROMPTS:
            self.useful_rows += 1
            self.held_out_rows += row.is_held_out
        self.tokens += sum(len(example.input_ids) for example in row.examples)
        self._source(UNNAMED if row.source is None else row.source, row.source is not None)
        if row.weight not in (0, 1):
            self.weighted.setdefault("row", row.where)
        if any(not set(example.weights) <= {0, 1} for example in row.examples):
            self.weighted.setdefault("target", row.where)
        if row.kind == RowKind.PROMPTS:
            self.columns.update(dict.fromkeys(json.loads(row.columns)))
        self.end_token = self.end_token if row.end_token is None else row.end_token

    def targets_of(self, source: Source) -> SourceTargets:
        lengths = {int(length): count for length, count in self.prompt_lengths.items()}
        return SourceTargets(source.label, self.targets, self.lost, self.needed_length, lengths)

    def require_targets(self, source: Source, reading: Reading) -> None:
        """Refuse a source that would vanish from the run."""
        if not self.useful_rows:
            why = [part for note in self.problems() for part in note]
            if self.lost:
                why.append(f"max_seq_len: {self.needed_length} would keep every target")
            problem = f"no row is left to train on in {source.label}"
            if not why:
                raise MaskingError(problem, "give a row a weight above 0")
            raise MaskingError(f"{problem}. The loader {why[0]}", "; ".join(why[1:]))
        if self.useful_rows == self.held_out_rows:
            raise MaskingError(
                f"validation_fraction {reading.validation_fraction:g} holds out all of "
                f"{source.label}, which has {counted(self.useful_rows, 'row')}",
                "lower it, choose another shuffle_seed, or add rows",
            )

    def _join(self, later: "Summary") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.needed_length = max(self.needed_length, later.needed_length)
        self.weighted = {**later.weighted, **self.weighted}
        self.columns.update(later.columns)
        self._count_prompts(later.prompt_lengths)
        self.end_token = self.end_token if later.end_token is None else later.end_token
        for kind, where in later.kinds.items():
            self._kind(kind, where)
        for name, is_named in later.sources.items():
            self._source(name, is_named)
        for note, (count, where) in later.notes.items():
            self._note(note, count, where)

    def warnings(self) -> Iterator[MaskingWarning]:
        for problem, cure in self.problems():
            yield MaskingWarning(f"masked_finetuning {problem}", cure, "masked_finetuning")

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield what the loader does to some rows that may not be meant, each with its cure."""
        columns: dict[str, list[str]] = {kind: [] for kind in ABOUT_COLUMNS}
        for note, (count, where) in self.notes.items():
            kind, _, detail = note.partition(":")
            if kind in columns:
                columns[kind].append(f"{quote(detail)} (first in {where})")
            elif kind in WARNINGS:
                what, cure = WARNINGS[kind]
                times = counted(count, "row")
                yield f"{what} ({times}, first {where})", detail or cure
        for kind, names in columns.items():
            if names:
                yield f"{ABOUT_COLUMNS[kind]}: {', '.join(names)}", LIST_THEM

    def _count_prompts(self, lengths: dict[str, int]) -> None:
        for length, count in lengths.items():
            self.prompt_lengths[length] = self.prompt_lengths.get(length, 0) + count

    def _note(self, note: str, count: int, where: str) -> None:
        # Each row may have keys of its own.
        if note in self.notes or len(self.notes) < _MAX_NOTES or note.partition(":")[0] in WARNINGS:
            before, first = self.notes.get(note, (0, where))
            self.notes[note] = before + count, first

    def _kind(self, kind: str, where: str) -> None:
        self.kinds.setdefault(kind, where)
        judged = {RowKind.PAIRS.value, RowKind.LABELLED.value}
        for other, first in self.kinds.items():
            if other != kind and not {kind, other} <= judged:
                raise MaskingError(
                    f"{where} has {kind}, but {first} has {other}",
                    "one loader trains one objective, so give the row what it lacks, or remove it",
                )

    def _source(self, name: str, is_named: bool) -> None:
        self.sources[name] = self.sources.get(name, False) or is_named
        if len(self.sources) > MAX_SOURCES:
            raise NeedsSetting(
                f"with {quote(name)}, the rows name more than the limit of {MAX_SOURCES} sources",
                "use fewer, or list source in the loader's ignore_columns",
            )
