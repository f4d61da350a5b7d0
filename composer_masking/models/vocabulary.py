"""Whether a trained model and a frozen one can be compared, token for token."""

from collections.abc import Sequence
from typing import Any

from composer_masking.errors import MaskingError, warn
from composer_masking.models.driver import ModelDriver

# For the role of each frozen model, that of the trained one.
_TRAINED = {"reference": "policy", "teacher": "student"}
# Without both tokenizers, embeddings may differ by this many entries of padding.
_MOST_PADDING = 1024


def require_same_kind(trained: ModelDriver, frozen: ModelDriver, role: str) -> None:
    """Refuse a causal model beside a seq2seq one. Both must have been measured."""
    if trained.facts is None or frozen.facts is None:
        return
    shifts = {driver.loss_shift for driver in (trained, frozen)} - {None}
    has_one_decoder = trained.facts.has_decoder != frozen.facts.has_decoder
    if has_one_decoder or len(set(map(bool, shifts))) > 1:
        raise MaskingError(
            f"the {_TRAINED[role]} is a {trained.facts.name} but the {role} a {frozen.facts.name}",
            "both must be causal, or both seq2seq",
        )


def shared_vocabulary(trained: ModelDriver, frozen: ModelDriver, role: str) -> int | None:
    both = trained, frozen
    sizes = [driver.facts.config.get_text_config().vocab_size for driver in both if driver.facts]
    return compare_vocabularies(
        sizes, [getattr(driver.model, "tokenizer", None) for driver in both], role
    )


def compare_vocabularies(sizes: Sequence[int], tokenizers: Sequence[Any], role: str) -> int | None:
    """Return how many entries are real tokens, or None if the two embeddings have one size."""
    known = [tokenizer for tokenizer in tokenizers if tokenizer is not None]
    tokens = [
        {number: token for token, number in tokenizer.get_vocab().items()} for tokenizer in known
    ]
    if len(known) == 2:
        # Chat models rename their special tokens, which leaves the rest of the ids comparable.
        special = {number for tokenizer in known for number in tokenizer.added_tokens_decoder}
        trained, frozen = tokens
        for number in sorted(trained.keys() & frozen.keys() - special):
            if trained[number] != frozen[number]:
                raise MaskingError(
                    f"the vocabularies differ: id {number} is {trained[number]!r} for the "
                    f"{_TRAINED[role]} but {frozen[number]!r} for the {role}",
                    f"use a {role} with the {_TRAINED[role]}'s tokenizer",
                )
    if len(set(sizes)) < 2:
        return None
    num_tokens = max((max(vocabulary) + 1 for vocabulary in tokens), default=max(sizes))
    if num_tokens > min(sizes) or (len(known) < 2 and max(sizes) - min(sizes) > _MOST_PADDING):
        raise MaskingError(
            f"the {_TRAINED[role]}'s vocabulary has {sizes[0]} entries but the {role}'s has "
            f"{sizes[1]}, and no tokenizer shows the rest to be padding",
            f"use a {role} with the {_TRAINED[role]}'s tokenizer, saved beside it",
        )
    if len(known) < 2:
        warn(
            f"only one of the {_TRAINED[role]} and the {role} has a tokenizer, so their tokens "
            "were not compared",
            f"entries from {num_tokens} on are taken for padding",
        )
    return num_tokens
