"""What a loader loses without a word."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from composer_masking.audit.inspect.report import Finding
from composer_masking.batches import Batch
from composer_masking.masks import MaskRule

_FINDINGS = {
    "eos_never_trained": (
        "EOS tokens are never trained: the loader masks them along with padding, as pad == eos.",
        "give the tokenizer a pad_token of its own, under tokenizer.kwargs",
    ),
    "answers_cut": (
        "answers are cut by truncation, so the model does not see how they end.",
        "raise max_seq_len; with skip_masked_tokens, short rows then cost no more",
    ),
    "rows_dropped": (
        "rows are dropped: the prompt fills max_seq_len, or the prompt or the answer is empty.",
        "raise max_seq_len, or mend those rows",
    ),
    "rows_without_targets": (
        "rows have no target. In stock, a microbatch of such rows logs NaN.",
        "add loss_token_weighting, or remove those rows",
    ),
    "labelled_padding": (
        "labels are on padding or right after it. Stock trains on them.",
        "add loss_token_weighting, which masks them",
    ),
    "packing_leftovers": (
        "targets are left in the packer, untrained, when the epoch ends.",
        "lower packing_ratio, or remove it and add skip_masked_tokens",
    ),
    "rows_repeated": (
        "rows are repeated to fill the last batch on every rank.",
        "set drop_last: true, or make the number of rows a multiple of the world size",
    ),
    "last_batch_dropped": (
        "rows are left out of each epoch, as they do not fill a last batch.",
        "set drop_last: false, or shuffle so that other rows are left out each time",
    ),
}


class Losses:
    """Counts by kind, filled in from the examples, the batches and the loader's length."""

    def __init__(self, tokenizer: Any, rule: MaskRule) -> None:
        self.tokenizer, self.rule = tokenizer, rule
        self.counts: Counter[str] = Counter()
        self._packer: Any = None

    def watch(self, loader: Any) -> None:
        """See each example before the fine-tuning collator truncates or packs it."""
        owner, slot = loader, "collate_fn"
        while (collator := getattr(owner, slot, None)) is not None:
            if type(collator).__name__ == "Seq2SeqFinetuningCollator":
                setattr(owner, slot, self._watching(collator))
                return
            if type(collator).__name__ == "BinPackCollator":
                self._packer = collator
            owner, slot = collator, "base_collator"

    def add_batch(self, batch: Batch, scored: Tensor, real: Tensor) -> None:
        labelled = batch["labels"] != self.rule.ignore_index
        shift = int(self.rule.shifts(batch))
        self.counts["rows_without_targets"] += int((~scored.any(1)).sum())
        on_padding = ~(real & real.roll(shift, 1))
        self.counts["labelled_padding"] += int((labelled & on_padding)[:, shift:].sum())
        eos = self.tokenizer.eos_token_id
        if shift and eos == self.tokenizer.pad_token_id:
            is_lost = (batch["input_ids"] == eos) & real & ~labelled
            self.counts["eos_never_trained"] += int((is_lost[:, 1:] & labelled[:, :-1]).sum())
        if self._packer is not None:
            self.counts["packing_leftovers"] -= int(labelled[:, 1:].sum())

    def add_last_batch(
        self, num_rows: int, batch_size: int, world_size: int, drop_last: bool
    ) -> None:
        if drop_last:
            self.counts["last_batch_dropped"] = num_rows % (batch_size * world_size)
        else:
            self.counts["rows_repeated"] = -num_rows % world_size

    def findings(self, *, is_complete: bool) -> Iterator[Finding]:
        for kind, (description, cure) in _FINDINGS.items():
            # Before the epoch ends, leftovers may yet be trained.
            if self.counts[kind] > 0 and (is_complete or kind != "packing_leftovers"):
                yield Finding(kind, self.counts[kind], description, cure)

    def _watching(self, collator: Any) -> Callable[[list[Any]], Batch]:
        from llmfoundry.data.finetuning import collator as stitching

        def labels_of(example: Any) -> list[int]:
            eos = self.tokenizer.eos_token_id
            if not collator.decoder_only_format:
                return stitching.stitch_turns_encoder_decoder(example["turns"], eos)[1]
            targets = collator.target_prompts, collator.target_responses
            return stitching.stitch_turns_decoder_only(example["turns"], *targets, eos)[1]

        def collate(examples: list[Any]) -> Batch:
            lengths = (len(labels_of(example)) for example in examples)
            self.counts["answers_cut"] += sum(length > collator.max_seq_len for length in lengths)
            batch = collator(examples)
            if self._packer is not None:
                labelled = batch["labels"][:, 1:] != self.rule.ignore_index
                self.counts["packing_leftovers"] += int(labelled.sum())
            return batch

        return collate
