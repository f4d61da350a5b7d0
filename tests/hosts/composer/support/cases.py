"""Every ComposerModel and batch whose gradient must be exact: MPT and own losses too."""

import functools

from tests.hosts.composer.support import models
from tests.support import batches, cases
from tests.support.batches import causal, with_loss_mask, without_targets
from tests.support.cases import BOUNDARIES, SEQUENCE_MEAN, WEIGHTED, Case, reference_of
from tests.support.reference import cross_entropy


def z_loss(scores, label):
    return 0.01 * scores.logsumexp(0) ** 2


CE_AND_Z = {"ce": cross_entropy, "z": z_loss}


CASES = {
    **cases.CASES,
    "stale_counts": Case("llama", batches.stale_counts()),
    "tiny_weights": Case("mpt", with_loss_mask(causal(), "tiny")),
    "packed": Case("mpt_packed", batches.packed(), options=BOUNDARIES),
    "packed_unmasked": Case("mpt_untied", batches.packed()),
    "dense": Case("mpt", batches.dense()),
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
    "sequence_mean_packed": Case(
        "mpt_packed", with_loss_mask(batches.packed()), options=SEQUENCE_MEAN | BOUNDARIES
    ),
    "sequence_mean_own": Case(models.self_weighted_loss, WEIGHTED, options=SEQUENCE_MEAN),
}


@functools.cache
def expected_for(name):
    return reference_of(CASES[name], models.build_model(CASES[name].model))
