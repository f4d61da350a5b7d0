"""Eight ragged rows in each layout that the library has to get right."""

import torch

from tests.support.tiny import VOCAB

X = -100
WIDTH = 32
LENGTHS = [5, 32, 9, 17, 3, 12, 26, 7]
PROMPTS = [3, 4, 8, 2, 1, 9, 20, 2]


def _tokens(seed, width=WIDTH):
    return torch.randint(2, VOCAB, (8, width), generator=torch.Generator().manual_seed(seed))


def _before(ends, width=WIDTH):
    return torch.arange(width) < torch.tensor(ends)[:, None]


def causal(lengths=LENGTHS, seed=0):
    real = _before(lengths)
    input_ids = _tokens(seed) * real
    labels = input_ids.masked_fill(~real | _before(PROMPTS), X)
    return {"input_ids": input_ids, "attention_mask": real.long(), "labels": labels}


def without_targets(rows):
    batch = causal()
    batch["labels"][list(rows)] = X
    return batch


def labelled_padding():
    batch = causal()
    return {**batch, "labels": batch["input_ids"].clone()}


def only_padding_labelled():
    batch = causal()
    return {**batch, "labels": _tokens(1).masked_fill(batch["attention_mask"] == 1, X)}


def pad_is_eos():
    batch = causal()
    batch["input_ids"].masked_fill_(~_before([length - 1 for length in LENGTHS]), 1)
    return {**batch, "labels": batch["input_ids"].clone()}


def left_padded():
    batch = {key: value.flip(1) for key, value in causal().items()}
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, X)}


def with_loss_mask(batch, kind="fractional"):
    draws = torch.rand(batch["labels"].shape, generator=torch.Generator().manual_seed(2))
    masks = {
        "binary": draws > 0.4,
        "fractional": draws * (draws > 0.2),
        "per_row": torch.tensor([1.0, 0.25, 3.0, 0.0, 2.0, 1.0, 0.5, 7.0]),
        "tiny": draws * 1e-30,
        "constant": torch.full_like(draws, 0.5, dtype=torch.bfloat16),
    }
    return {**batch, "loss_mask": masks[kind]}


def with_foundry_counts(batch):
    """Add the per-row counts that llm-foundry's collators cache."""
    from llmfoundry.data.utils import LossGeneratingTokensCollatorWrapper, get_tokens_per_batch_func

    return LossGeneratingTokensCollatorWrapper(lambda _: dict(batch), get_tokens_per_batch_func())(
        []
    )


def stale_counts():
    batch = with_foundry_counts(causal())
    batch["labels"][1, 6:] = X
    batch["labels"][3] = X
    return batch


def packed(marker="sequence_id"):
    batch = labelled_padding()
    document = (torch.arange(WIDTH) >= 4).long() + (torch.arange(WIDTH) >= 11)
    if marker == "position_ids":
        positions = torch.arange(WIDTH) - torch.tensor([0, 4, 11])[document]
        return {**batch, "position_ids": positions.repeat(8, 1)}
    return {**batch, "sequence_id": torch.where(batch["attention_mask"] == 1, document, -1)}


def unpacked():
    """The documents of ``packed``, each in a row of its own."""
    documents = [
        row[start:end]
        for row, length in zip(causal()["input_ids"], LENGTHS, strict=True)
        for start, end in [(0, min(4, length)), (4, min(11, length)), (11, length)]
        if start < end
    ]
    labels = torch.nn.utils.rnn.pad_sequence(documents, True, X)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def shared_prefixes(left_padding=False):
    """A tree with every kind of branch: long and short, nested, repeated, and ending in another."""
    lengths, tokens = [30, 26, 14, 22, 22, 10, 19, 6], _tokens(6)
    for row, parent, length in [
        (1, 0, 12),
        (2, 0, 12),
        (3, 1, 17),
        (4, 3, 22),
        (5, 0, 10),
        (6, 0, 2),
    ]:
        tokens[row, :length] = tokens[parent, :length]
    real = _before(lengths)
    labels = tokens.masked_fill(~real | _before([12, 3, 12, 19, 8, 5, 1, 2]), X)
    batch = {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}
    if not left_padding:
        return batch
    columns = (torch.arange(WIDTH) + torch.tensor(lengths)[:, None]) % WIDTH
    return {key: value.gather(1, columns) for key, value in batch.items()}


def dense():
    return {"input_ids": _tokens(3), "labels": _tokens(3)}


def seq2seq(decoder_width=WIDTH, decoder_keys=True):
    batch = causal()
    real = _before([11, 2, 20, 1, 6, 14, 3, 9], decoder_width)
    batch["labels"] = _tokens(4, decoder_width).masked_fill(~real, X)
    if decoder_keys:
        batch["decoder_attention_mask"] = real
        batch["decoder_input_ids"] = batch["labels"].clamp(min=0).roll(1, 1)
    return batch


def seq2seq_with_labelled_padding():
    batch = seq2seq()
    return {**batch, "labels": batch["labels"].clamp(min=0)}


def masked_lm():
    batch = causal()
    chosen = (_tokens(5) % 3 == 0) & (batch["attention_mask"] == 1)
    chosen[::2, 0] = True
    labels = batch["input_ids"].masked_fill(~chosen, X)
    return {**batch, "input_ids": batch["input_ids"].masked_fill(chosen, 1), "labels": labels}
