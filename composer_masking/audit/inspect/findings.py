"""What `inspect` reports: each kind of finding, and the cure that this config does not have yet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from composer_masking.audit.inspect.spans import Span
from composer_masking.data.notes import LIST_THEM, WARNINGS

_OURS = "use the loader masked_finetuning"
# What is looked for, then what follows a count of one, and a larger count.
KINDS = {
    "needs_algorithm": ("rows that the run would refuse", *["loader would be refused."] * 2),
    "answers_cut": (
        "cut answers",
        "answer is cut by truncation, so the model does not see how it ends.",
        "answers are cut by truncation, so the model does not see how they end.",
    ),
    "prompts_cut": ("cut prompts", "prompt is cut short.", "prompts are cut short."),
    "prompts_without_room": (
        "prompts that leave no room to sample",
        "prompt is skipped, as max_new_tokens does not fit behind it.",
        "prompts are skipped, as max_new_tokens does not fit behind them.",
    ),
    "rows_dropped": (
        "dropped rows",
        "row is dropped: it is too long, or its prompt or its answer is empty.",
        "rows are dropped: they are too long, or the prompt or the answer is empty.",
    ),
    "answers_too_long": (
        "answers that splitting cannot save",
        "row has an answer that is left out, as it does not fit even without the oldest turns.",
        "rows have an answer that is left out, as it does not fit even without the oldest turns.",
    ),
    "answers_empty": (
        "empty answers",
        "row has an answer without any text, which teaches the model to say nothing.",
        "rows have an answer without any text, which teaches the model to say nothing.",
    ),
    "sides_equal": (
        "pairs of equal answers",
        "pair has the same answer on both sides, and teaches nothing.",
        "pairs have the same answer on both sides, and teach nothing.",
    ),
    "rows_copied": ("many copies of a row", *["rows are each one of five or more copies."] * 2),
    "also_trained": (
        "held-out prompts that are trained",
        "row has a prompt that is also trained, so its loss looks better than it is.",
        "rows have a prompt that is also trained, so their loss looks better than it is.",
    ),
    "turns_untrained": (
        "untrained turns",
        "assistant turn is not trained, as target_responses is last.",
        "assistant turns are not trained, as target_responses is last.",
    ),
    "text_dropped": (
        "text that never reaches the tokens",
        "answer has text that never reaches the tokens.",
        "answers have text that never reaches the tokens.",
    ),
    "context_dropped": (
        "messages or tools that the template leaves out",
        "row has a message or tools that the chat template leaves out of the prompt.",
        "rows have a message or tools that the chat template leaves out of the prompt.",
    ),
    "prompt_differs": (
        "answers that do not follow inference's prompt",
        "row has an answer that does not follow the whole prompt that inference gives.",
        "rows have an answer that does not follow the whole prompt that inference gives.",
    ),
    "prompt_left_open": (
        "prompts that their answer does not close",
        "row has an answer that does not close what its prompt opens, such as <think>.",
        "rows have an answer that does not close what its prompt opens, such as <think>.",
    ),
    "no_end_token": (
        "answers that no token stops",
        "row has an answer that ends without a special token, so nothing teaches a stop.",
        "rows have an answer that ends without a special token, so nothing teaches a stop.",
    ),
    "end_token_inside": (
        "end tokens inside a call",
        "row has an end-of-turn token inside a tool call, where generation would stop.",
        "rows have an end-of-turn token inside a tool call, where generation would stop.",
    ),
    "template_borrowed": (
        "chats without a template",
        "row is written in llm-foundry's ChatML, as the tokenizer has no chat template.",
        "rows are written in llm-foundry's ChatML, as the tokenizer has no chat template.",
    ),
    "special_token_misplaced": (
        "doubled or stray special tokens",
        "row has a BOS or an end token that is doubled, or stands where none belongs.",
        "rows have a BOS or an end token that is doubled, or stands where none belongs.",
    ),
    "special_token_in_text": (
        "special tokens spelt out in the text",
        "row spells out a special token, which becomes that token.",
        "rows spell out a special token, which becomes that token.",
    ),
    "boundary_split": (
        "tokens split between a prompt and its answer",
        "row's prompt and answer, tokenized apart, split what would be one token.",
        "rows' prompts and answers, tokenized apart, split what would be one token.",
    ),
    "column_ignored": (
        "ignored weights and masks",
        "column of weights or masks is dropped by the loader.",
        "columns of weights or masks are dropped by the loader.",
    ),
    "column_unread": (
        "other columns that are not read",
        "column is not read by the loader.",
        "columns are not read by the loader.",
    ),
    "unknown_key_trained": (
        "unknown keys that are trained",
        "unknown key of a message is written into its answer by the template, and trained.",
        "unknown keys of a message are written into its answer by the template, and trained.",
    ),
    "setting_ignored": (
        "settings without effect",
        "setting has no effect.",
        "settings have no effect.",
    ),
    "eos_never_trained": (
        "EOS tokens that are never trained",
        "EOS token is never trained: the loader masks it along with padding, as pad == eos.",
        "EOS tokens are never trained: the loader masks them along with padding, as pad == eos.",
    ),
    "rows_without_targets": (
        "examples without a target",
        "example has no target.",
        "examples have no target.",
    ),
    "labelled_padding": (
        "labels on padding",
        "label is on padding or right after it.",
        "labels are on padding or right after it.",
    ),
    "documents_attend": (
        "packed rows that see each other",
        "row or document is packed behind an unrelated one, and can attend to it.",
        "rows or documents are packed behind an unrelated one, and can attend to it.",
    ),
    "packing_leftovers": (
        "targets left in the packer",
        "target is left in the packer, untrained, when the epoch ends.",
        "targets are left in the packer, untrained, when the epoch ends.",
    ),
    "rows_repeated": (
        "repeated rows",
        "row is repeated to fill the last batch on every rank.",
        "rows are repeated to fill the last batch on every rank.",
    ),
    "last_batch_dropped": (
        "a dropped last batch",
        "row is left out of each epoch, as it does not fill a last batch.",
        "rows are left out of each epoch, as they do not fill a last batch.",
    ),
}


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
class RowReport:
    """What one row of a file becomes."""

    where: str
    loader: str  # The key in the config of the first loader that names the file.
    is_held_out: bool
    #: Its examples, of which a dropped row has none.
    samples: list[list[Span]]
    sample_titles: list[str]
    notes: list[str]


@dataclass
class LoaderReport:
    loader: str  # Its key in the config.
    batches: int
    rows: int  # Format version 1 gives this name to the number of examples.
    is_complete: bool
    totals: dict[str, int]
    per_row: dict[str, dict[str, int]]
    skipping: dict[str, int]
    #: The positions of the body that would also run without gradients, for their keys.
    no_grad_positions: int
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
    """The train loader's report, which holds those of the evaluation loaders."""

    eval_loaders: list[LoaderReport] = field(default_factory=list)

    @property
    def has_findings(self) -> bool:
        return any(loader.findings for loader in (self, *self.eval_loaders))


class FindingCounts:
    """How often each kind was seen, and one case of it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.looked_for: set[str] = set()
        #: For a kind that was seen in a batch, tokens by which its row can be found.
        self.unplaced: dict[str, Sequence[int]] = {}
        self._first: dict[str, Finding] = {}
        self.loses_every_row = False

    def add(
        self,
        kind: str,
        count: int = 1,
        *,
        where: str | None = None,
        example: str | None = None,
        tokens: Sequence[int] | None = None,
        cure: str | None = None,
    ) -> None:
        self.looked_for.add(kind)
        if count <= 0:
            return
        self.counts[kind] += count
        if kind not in self._first:
            self._first[kind] = Finding(kind, 0, "", cure or "", where, example)
            self.unplaced.update({} if tokens is None else {kind: tokens})

    def place(self, where: str, sequences: Sequence[Sequence[int]]) -> None:
        """Give ``where`` to each case whose tokens are among these."""
        for kind, tokens in list(self.unplaced.items()):
            if any(_holds(sequence, tokens) for sequence in sequences):
                self._first[kind].where = where
                del self.unplaced[kind]

    def findings(self, loader: str, has_weighting: bool) -> Iterator[Finding]:
        for kind, (_, one, several) in KINDS.items():
            if count := self.counts[kind]:
                description = one if count == 1 else several
                cure = self._first[kind].cure or _cure(kind, loader, has_weighting)
                if kind == "last_batch_dropped" and self.loses_every_row:
                    description += " Every row is dropped."
                    cure = "set drop_last: false, or lower the batch size"
                yield replace(self._first[kind], count=count, description=description, cure=cure)


def _holds(sequence: Sequence[int], tokens: Sequence[int]) -> bool:
    # A row of the text loader holds several documents.
    starts = (at for at, token in enumerate(sequence) if token == tokens[0])
    return bool(tokens) and any(sequence[at : at + len(tokens)] == tokens for at in starts)


def _cure(kind: str, loader: str, has_weighting: bool) -> str:
    swap = _OURS if loader == "finetuning" else None

    def either(*cures: str | None) -> str:
        return ", or ".join(filter(None, cures))

    weighting = None if has_weighting else "add loss_token_weighting"
    return {
        **{note: cure for note, (_, cure) in WARNINGS.items()},
        "answers_cut": "raise max_seq_len",
        "prompts_cut": "raise max_seq_len",
        "prompts_without_room": "raise max_seq_len, or lower max_new_tokens",
        "rows_dropped": "raise max_seq_len, or mend those rows",
        "rows_copied": "keep one of each, and give it a weight if it should count for more",
        "also_trained": "take those rows out of one side, or use validation_fraction",
        "turns_untrained": either("set target_responses: all", swap),
        "text_dropped": "use a tokenizer and a chat template that keep it, or take it out",
        "context_dropped": "use a chat template that writes them, or take them out",
        "special_token_misplaced": either(swap, "take it out of the text, if it is there"),
        "boundary_split": "end the prompt where a token ends; a space belongs to the answer",
        "column_ignored": (
            "name it weight or loss_mask, and keep it through any preprocessing_fn"
            if loader == "masked_finetuning"
            else f"{_OURS}, which reads weight and loss_mask"
        ),
        "column_unread": LIST_THEM,
        "unknown_key_trained": LIST_THEM,
        "setting_ignored": "take it out",
        "eos_never_trained": "give the tokenizer a pad_token of its own, under tokenizer.kwargs",
        "rows_without_targets": either(
            weighting and f"{weighting}, as stock logs NaN for a microbatch of them",
            "remove those rows",
        ),
        "labelled_padding": either(
            weighting and f"{weighting}, as stock trains on them", "pad on the right"
        ),
        "documents_attend": either("set isolate_documents: true in loss_token_weighting", swap),
        "packing_leftovers": either(swap, "lower packing_ratio"),
        "rows_repeated": either(swap, "make the number of rows a multiple of the world size"),
        "last_batch_dropped": "set drop_last: false",
    }[kind]
