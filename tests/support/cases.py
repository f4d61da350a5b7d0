"""Every model and batch whose gradient must be exact."""

import functools
from dataclasses import dataclass, field

from tests.support import batches, models
from tests.support.batches import causal, seq2seq, with_loss_mask, without_targets
from tests.support.reference import cross_entropy, language_model_reference


@dataclass
class Case:
    model: object
    batch: dict
    kind: str = "causal"
    options: dict = field(default_factory=dict)
    entries: dict | None = None
    unweighted: tuple = ()


def z_loss(scores, label):
    return 0.01 * scores.logsumexp(0) ** 2


CE_AND_Z = {"ce": cross_entropy, "z": z_loss}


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
    "stale_counts": Case("llama", batches.stale_counts()),
    "loss_mask": Case("llama", with_loss_mask(causal(), "binary")),
    "fractional": Case("llama", WEIGHTED),
    "per_row_weights": Case("gemma2", with_loss_mask(causal(), "per_row")),
    "tiny_weights": Case("mpt", with_loss_mask(causal(), "tiny")),
    "constant_weights": Case("qwen2", with_loss_mask(causal(), "constant")),
    "packed": Case("mpt_packed", batches.packed(), options=BOUNDARIES),
    "packed_unmasked": Case("mpt_untied", batches.packed()),
    "packed_positions": Case("llama", batches.packed("position_ids"), options=BOUNDARIES),
    "dense": Case("mpt", batches.dense()),
    "lora": Case("lora", causal()),
    "lora_head": Case("lora_head", WEIGHTED),
    "t5": Case("t5", seq2seq(), "seq2seq"),
    "t5_labelled_padding": Case("t5", batches.seq2seq_with_labelled_padding(), "seq2seq"),
    "t5_no_decoder_keys": Case("t5", with_loss_mask(seq2seq(decoder_keys=False)), "seq2seq"),
    "bart": Case("bart", with_loss_mask(seq2seq(24, False), "binary"), "seq2seq"),
    "masked_lm": Case("bert", batches.masked_lm(), "masked"),
    "own_tensor": Case(models.tensor_loss, without_targets([0, 1, 2, 3, 7])),
    "own_no_targets": Case(models.tensor_loss, without_targets(range(8))),
    "own_tuple": Case(
        models.tuple_loss,
        without_targets([2, 7]),
        entries={"loss0": cross_entropy, "loss1": z_loss},
    ),
    "own_dict": Case(models.dict_loss, without_targets([2, 7]), entries=CE_AND_Z),
    "own_total": Case(models.dict_loss_with_total, without_targets(range(4)), entries=CE_AND_Z),
    "own_guard": Case(models.constant_when_empty, without_targets([0, 1, 2, 3, 7])),
    "own_weighted_total": Case(
        models.dict_loss_with_total, WEIGHTED, entries=CE_AND_Z, unweighted=("z",)
    ),
    "own_weighted_folded": Case(
        models.folded_loss,
        WEIGHTED,
        entries={"total": lambda *target: cross_entropy(*target) + z_loss(*target)},
        unweighted=("total",),
    ),
    "own_self_weighted": Case(models.self_weighted_loss, WEIGHTED),
    "own_unreduced": Case(models.unreduced_loss, with_loss_mask(without_targets(range(4)))),
    "sequence_mean": Case("llama", without_targets([2]), options=SEQUENCE_MEAN),
    "sequence_sum": Case("llama", without_targets([2]), options=SEQUENCE_SUM),
    "sequence_mean_packed": Case(
        "mpt_packed", with_loss_mask(batches.packed()), options=SEQUENCE_MEAN | BOUNDARIES
    ),
    "sequence_sum_t5": Case("t5", with_loss_mask(seq2seq()), "seq2seq", SEQUENCE_SUM),
    "sequence_mean_own": Case(models.self_weighted_loss, WEIGHTED, options=SEQUENCE_MEAN),
}


@functools.cache
def expected_for(name):
    case = CASES[name]
    model = models.build_model(case.model)
    return language_model_reference(
        model,
        case.batch,
        case.kind,
        entries=case.entries,
        unweighted=case.unweighted,
        **case.options,
    )
