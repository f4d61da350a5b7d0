"""Evaluation skips what training skips, and scores each row once."""

import contextlib

import pytest
import torch
from composer import Callback, Evaluator, Trainer
from composer.utils import dist
from torch.utils.data import DataLoader, StackDataset

from tests.hosts.composer.support import models
from tests.hosts.composer.support.shims import fsdp_config, fsdp_on_cpu
from tests.hosts.composer.support.training import exact
from tests.support import batches, reference, tiny
from tests.support.runs import TOLERANCE

ROWS = {
    "llama": (batches.shared_prefixes(), "causal"),
    "t5": (batches.seq2seq(), "seq2seq"),
}


def first_rows(name, count):
    return {key: value[:count] for key, value in ROWS[name][0].items()}


def evaluate(name, num_rows, batch_size, *, fsdp=None, callbacks=()):
    """Return the metrics, and the number of positions in each pass of the model."""
    model, rows, positions = (
        models.build_model(name),
        StackDataset(**first_rows(name, num_rows)),
        [],
    )
    loader = DataLoader(rows, batch_size, sampler=dist.get_sampler(rows, shuffle=False))
    with fsdp_on_cpu(fsdp) if fsdp else contextlib.nullcontext():
        trainer = Trainer(
            model=model,
            optimizers=torch.optim.SGD(model.parameters(), lr=0.0),
            algorithms=exact(skip=True),
            callbacks=list(callbacks),
            progress_bar=False,
            parallelism_config=fsdp_config() if fsdp else None,
        )
        model.model.get_input_embeddings().register_forward_hook(
            lambda _, args, output: positions.append(args[0].numel())
        )
        names = ["LanguageCrossEntropy", "TokenAccuracy"]
        trainer.eval(
            Evaluator(
                label="eval", dataloader=loader, device_eval_microbatch_size=2, metric_names=names
            )
        )
        metrics = {key: float(value) for key, value in trainer.state.eval_metric_values.items()}
        samples = int(trainer.state.eval_timestamp.sample)
        trainer.close()
    return {**metrics, "samples": samples}, positions


def expected(name, num_rows):
    batch, kind = first_rows(name, num_rows), ROWS[name][1]
    targets = reference.list_targets(batch, kind)
    logits = reference.forward(reference.in_float64(models.build_model(name)), batch).logits
    scores = reference.predictions(logits, targets, kind)
    hits = [
        each.argmax() == batch["labels"][target.row, target.column]
        for each, target in zip(scores, targets, strict=True)
    ]
    loss = sum(reference.cross_entropies(scores, targets, batch)) / len(targets)
    metrics = {"LanguageCrossEntropy": float(loss), "TokenAccuracy": float(sum(hits) / len(hits))}
    return pytest.approx({**metrics, "samples": num_rows}, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "num_rows", "batch_size"),
    [("llama", 8, 4), ("llama", 7, 4), ("llama", 7, 3), ("llama", 5, 1), ("t5", 7, 4)],
)
def test_each_row_is_scored_once(on_ranks, name, num_rows, batch_size):
    for metrics, _ in on_ranks(evaluate, name, num_rows, batch_size):
        assert metrics == expected(name, num_rows)


@pytest.mark.parametrize("batch_size", [3, 4])
@pytest.mark.parametrize("fsdp", [1, 2])
def test_sharded_ranks_with_a_repeated_row(two_ranks, fsdp, batch_size):
    for metrics, _ in two_ranks.run(evaluate, "llama", 7, batch_size, fsdp=fsdp, timeout=60):
        assert metrics == expected("llama", 7)


def test_it_runs_only_the_prefixes_that_the_targets_need():
    _, positions = evaluate("llama", 4, 4)
    assert positions[-1] == reference.count_prefixes(first_rows("llama", 4))


def test_a_callback_that_may_read_the_outputs_gets_whole_rows():
    shapes = []

    class Reads(Callback):
        def eval_after_forward(self, state, logger):
            shapes.append(tuple(state.outputs.shape))

    with pytest.warns(UserWarning, match="evaluation skips nothing, because Reads may read"):
        metrics, _ = evaluate("llama", 8, 4, callbacks=[Reads()])
    assert metrics == expected("llama", 8)
    assert shapes == [(2, batches.WIDTH, tiny.VOCAB)] * 4
