"""Every Hugging Face model and batch whose gradient must be exact."""

import functools
from dataclasses import dataclass, field

from tests.support import batches, tiny
from tests.support.batches import causal, seq2seq, with_loss_mask, without_targets
from tests.support.reference import language_model_reference


@dataclass
class Case:
    model: object
    batch: dict
    kind: str = "causal"
    options: dict = field(default_factory=dict)
    entries: dict | None = None
    unweighted: tuple = ()


BOUNDARIES = {"mask_document_boundaries": True}
SEQUENCE_MEAN, SEQUENCE_SUM = {"reduction": "sequence_mean"}, {"reduction": "sequence_sum"}
WEIGHTED = with_loss_mask(causal())

CASES = {
    "prompts_masked": Case("llama", causal()),
    "one_empty_row": Case("llama", without_targets([2])),
    "empty_rank": Case("llama", without_targets(range(4))),
    "no_targets": Case("llama", without_targets(range(8))),
    "labelled_padding": Case("llama", batches.labelled_padding()),
    "only_padding_labelled": Case("llama", batches.only_padding_labelled()),
    "pad_is_eos": Case("gpt2", batches.pad_is_eos()),
    "left_padding": Case("gpt2", batches.left_padded()),
    "loss_mask": Case("llama", with_loss_mask(causal(), "binary")),
    "fractional": Case("llama", WEIGHTED),
    "per_row_weights": Case("gemma2", with_loss_mask(causal(), "per_row")),
    "constant_weights": Case("qwen2", with_loss_mask(causal(), "constant")),
    "packed_positions": Case("llama", batches.packed("position_ids"), options=BOUNDARIES),
    "lora": Case("lora", causal()),
    "lora_head": Case("lora_head", WEIGHTED),
    "t5": Case("t5", seq2seq(), "seq2seq"),
    "t5_labelled_padding": Case("t5", batches.seq2seq_with_labelled_padding(), "seq2seq"),
    "t5_no_decoder_keys": Case("t5", with_loss_mask(seq2seq(decoder_keys=False)), "seq2seq"),
    "bart": Case("bart", with_loss_mask(seq2seq(24, False), "binary"), "seq2seq"),
    "masked_lm": Case("bert", batches.masked_lm(), "masked"),
    "sequence_mean": Case("llama", without_targets([2]), options=SEQUENCE_MEAN),
    "sequence_sum": Case("llama", without_targets([2]), options=SEQUENCE_SUM),
    "sequence_sum_t5": Case("t5", with_loss_mask(seq2seq()), "seq2seq", SEQUENCE_SUM),
}


def reference_of(case, model):
    settings = {"entries": case.entries, "unweighted": case.unweighted, **case.options}
    return language_model_reference(model, case.batch, case.kind, **settings)


@functools.cache
def expected_for(name):
    return reference_of(CASES[name], tiny.build_model(CASES[name].model))
