"""A row once it is tokenized, and how it is made to fit ``max_seq_len``."""

from dataclasses import dataclass, field, replace
from typing import Any

from composer_masking.data.notes import Note
from composer_masking.data.rows import Tokens
from composer_masking.data.settings import Reading
from composer_masking.errors import MaskingError
from composer_masking.plan.contents import UNNAMED, Kind


@dataclass
class TokenRow:
    """A row without examples was dropped. Their weights leave out the row's and the source's."""

    where: str
    kind: Kind
    source: str | None
    weight: float
    examples: list[Tokens] = field(default_factory=list)
    desirable: list[bool] = field(default_factory=list)
    #: For a reward: the prompt's text, and the row's other columns as JSON.
    prompt: str = ""
    columns: str = "{}"
    end_token: int | None = None  # What ends an answer to it, if it is a chat.
    notes: list[Note] = field(default_factory=list)
    #: The least ``max_seq_len`` that would keep all its targets.
    needed_length: int = 0

    def as_stored(self) -> dict[str, Any]:
        is_prompt = self.kind == Kind.PROMPTS
        return {
            "kind": self.kind.value,
            "source": UNNAMED if self.source is None else self.source,
            "weight": self.weight,
            "examples": [vars(example) for example in self.examples],
            "desirable": self.desirable,
            "where": self.where if is_prompt else "",
            "prompt": self.prompt,
            "columns": self.columns,
        }


def fit(row: TokenRow, reading: Reading, ending: list[int]) -> TokenRow:
    """Cut or drop the row, as ``too_long`` says. A cut encoder input keeps its ``ending``."""
    limit, is_causal = reading.max_seq_len, reading.decoder_only_format

    def last_target(example: Tokens) -> int:
        places = range(len(example.labels) - 1, -1, -1)
        scored = (at for at in places if example.weights[at] and example.labels[at] >= 0)
        return next(scored, -1)

    def needed(example: Tokens) -> int:
        if row.kind == Kind.PROMPTS:
            return len(example.input_ids) + is_causal  # Room for one sampled token.
        return max(last_target(example) + 1, 0 if is_causal else len(example.input_ids))

    def cut(example: Tokens) -> Tokens:
        inputs = example.input_ids
        if not is_causal and len(inputs) > limit and inputs[-len(ending) :] == ending:
            inputs = inputs[: max(limit - len(ending), 0)] + ending
        return Tokens(inputs[:limit], example.labels[:limit], example.weights[:limit])

    whole = row.examples
    row = replace(row, needed_length=max(map(needed, whole)), notes=list(row.notes))
    row.examples = [cut(example) for example in whole]
    if row.needed_length <= limit:
        return row
    if reading.too_long == "error":
        raise MaskingError(
            f"{row.where}: it needs {row.needed_length:,} tokens, and max_seq_len is {limit:,}; "
            "raise that, or set too_long to truncate or drop"
        )
    kept = [each for each in row.examples if last_target(each) >= is_causal]
    is_lost = not kept or (row.kind == Kind.PAIRS and len(kept) < 2)
    if reading.too_long == "drop" or is_lost:
        row.examples, kind = [], "rows_too_long"
    else:
        is_answer_cut = any(last_target(example) >= limit for example in whole)
        row.examples, kind = kept, "answers_cut" if is_answer_cut else "prompts_cut"
    row.notes.append((kind, ""))
    return row
