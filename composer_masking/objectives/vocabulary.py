"""Whether a trained model and a frozen one can be compared, token for token."""

import warnings
from collections.abc import Sequence
from typing import Any

from composer_masking.errors import MaskingError
from composer_masking.families.adapter import Adapter

REFERENCE_ROLES = ("policy", "reference")

TEACHER_ROLES = ("student", "teacher")

# Without both tokenizers, embeddings may differ by this many entries of padding.
_MOST_PADDING = 1024


def require_same_kind(trained: Adapter, frozen: Adapter, roles: Sequence[str]) -> None:
    """Refuse a causal model beside a seq2seq one. Both must have been measured."""
    if trained.transformer is None or frozen.transformer is None:
        return
    shifts = {adapter.loss_shift for adapter in (trained, frozen)} - {None}
    has_one_decoder = trained.transformer.has_decoder != frozen.transformer.has_decoder
    if has_one_decoder or len(set(map(bool, shifts))) > 1:
        raise MaskingError(
            f"the {roles[0]} is a {trained.transformer.name} but the {roles[1]} a "
            f"{frozen.transformer.name}",
            "both must be causal, or both seq2seq",
        )


def shared_vocabulary(trained: Adapter, frozen: Adapter, roles: Sequence[str]) -> int | None:
    both = trained, frozen
    sizes = [
        adapter.transformer.config.get_text_config().vocab_size
        for adapter in both
        if adapter.transformer
    ]
    return compare_vocabularies(
        sizes, [getattr(adapter.model, "tokenizer", None) for adapter in both], roles
    )


def compare_vocabularies(
    sizes: Sequence[int], tokenizers: Sequence[Any], roles: Sequence[str]
) -> int | None:
    """Return how many entries are real tokens, or None if the two embeddings have one size."""
    known = [tokenizer for tokenizer in tokenizers if tokenizer is not None]
    tokens = [
        {number: token for token, number in tokenizer.get_vocab().items()} for tokenizer in known
    ]
    if len(known) == 2:
        # Chat models rename their special tokens, which leaves the rest of the ids comparable.
        special = {number for tokenizer in known for number in tokenizer.added_tokens_decoder}
        ours, theirs = tokens
        for number in sorted(ours.keys() & theirs.keys() - special):
            if ours[number] != theirs[number]:
                raise MaskingError(
                    f"the vocabularies differ: id {number} is {ours[number]!r} for the {roles[0]} "
                    f"but {theirs[number]!r} for the {roles[1]}",
                    f"use a {roles[1]} with the {roles[0]}'s tokenizer",
                )
    if len(set(sizes)) < 2:
        return None
    num_tokens = max((max(vocabulary) + 1 for vocabulary in tokens), default=max(sizes))
    if num_tokens > min(sizes) or (len(known) < 2 and max(sizes) - min(sizes) > _MOST_PADDING):
        raise MaskingError(
            f"the {roles[0]}'s vocabulary has {sizes[0]} entries but the {roles[1]}'s has "
            f"{sizes[1]}, and no tokenizer shows the rest to be padding",
            f"use a {roles[1]} with the {roles[0]}'s tokenizer, saved beside it",
        )
    if len(known) < 2:
        warnings.warn(
            f"only one of the {roles[0]} and the {roles[1]} has a tokenizer, so their tokens were "
            f"not compared; entries from {num_tokens} on are taken for padding",
            stacklevel=2,
        )
    return num_tokens
