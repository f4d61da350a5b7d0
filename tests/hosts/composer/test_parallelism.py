"""All three keys, under each way of running a step, against the one-process reference."""

import contextlib

import pytest
import torch
from composer.algorithms import SAM, GradientClipping
from llmfoundry.tp import ffn_tp_strategy

from composer_masking import Distillation
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.shims import (
    RunsOutOfMemory,
    fsdp_config,
    fsdp_on_cpu,
    half_precision_on_cpu,
)
from tests.hosts.composer.support.training import exact, train
from tests.support import batches, reference, tiny
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, assert_exact, nan_keys

BATCHES = {
    "uneven": batches.with_loss_mask(batches.causal([32, 31, 25, 30, 3, 10, 4, 3])),
    "empty_rank": batches.without_targets(range(4, 8)),
}
SETUPS = {
    "ddp_single": {"ddp_sync_strategy": "single_auto_sync"},
    "ddp_multi": {"ddp_sync_strategy": "multi_auto_sync"},
    "ddp_forced": {"ddp_sync_strategy": "forced_sync"},
    "fsdp1": {"parallelism_config": fsdp_config()},
    "fsdp1_checkpointing": {"parallelism_config": fsdp_config(activation_checkpointing=True)},
    "fsdp2": {"parallelism_config": fsdp_config()},
    "fsdp2_checkpointing": {"parallelism_config": fsdp_config(activation_checkpointing=True)},
    "hsdp": {
        "parallelism_config": fsdp_config(
            sharding_strategy="HYBRID_SHARD",
            data_parallel_shard_degree=2,
            data_parallel_replicate_degree=2,
        )
    },
}
every_batch = pytest.mark.parametrize("batch", BATCHES)


def expected(model, batch):
    return reference.language_model_reference(models.build_model(model), BATCHES[batch])


def assert_counts(runs, batch):
    for run in runs:
        assert run.last("tokens/step/total") == BATCHES[batch]["attention_mask"].sum()
        assert run.last("tokens/step/loss_generating") == len(
            reference.list_targets(BATCHES[batch])
        )
        assert run.logs["tokens/cumulative/total"][0] == run.last("tokens/step/total")
    assert len({len(run.shapes) for run in runs}) == 1


def train_under(setup, model, batch, algorithms=None, **options):
    is_sharded = "parallelism_config" in SETUPS[setup]
    with fsdp_on_cpu(2 if "fsdp2" in setup else 1) if is_sharded else contextlib.nullcontext():
        options = {"microbatch_size": 1, **SETUPS[setup], **options}
        return train(model, [batch] * 2, algorithms or exact(skip=True), **options)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        ("mpt", "empty_rank"),
        ("llama", "uneven"),
        pytest.param("mpt", "uneven", marks=pytest.mark.slow),
        pytest.param("llama", "empty_rank", marks=pytest.mark.slow),
        *(pytest.param("mpt_untied", batch, marks=pytest.mark.slow) for batch in BATCHES),
    ],
)
@pytest.mark.parametrize(
    "setup",
    quick_only(
        [setup for setup in SETUPS if setup != "hsdp"],
        ["ddp_single", "ddp_multi", "ddp_forced", "fsdp1_checkpointing", "fsdp2_checkpointing"],
    ),
)
def test_two_ranks(two_ranks, setup, model, batch):
    runs = two_ranks.run(train_under, setup, model, BATCHES[batch])
    assert_exact(runs, expected(model, batch))
    assert_counts(runs, batch)
    assert not runs[0].warned("is off")


@pytest.mark.parametrize("setup", ["fsdp1", "fsdp2"])
def test_sharded_distillation(two_ranks, setup):
    teacher, batch = tiny.tiny_transformer("gpt2"), BATCHES["empty_rank"]
    runs = two_ranks.run(train_under, setup, "mpt", batch, [Distillation(teacher), *exact(True)])
    assert_exact(runs, distillation_reference("mpt", teacher, batch, temperature=1.0, alpha=0.5))


@pytest.mark.slow
@every_batch
def test_hsdp(four_ranks, batch):
    runs = four_ranks.run(train_under, "hsdp", "mpt", BATCHES[batch])
    assert_exact(runs, expected("mpt", batch))
    assert_counts(runs, batch)


class Replicated(list):
    """A loader that declares its replication, as a streaming one does."""

    replication = 2
    dataset = property(lambda self: self)


def train_tensor_parallel(batch, declares_replication):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    model = models.build_model("mpt")
    styles = {"up_proj": ColwiseParallel, "down_proj": RowwiseParallel}
    plan = {
        name: styles[last]()
        for name in ffn_tp_strategy(model)
        if (last := name.rpartition(".")[2]) in styles
    }
    config = {**fsdp_config(), "tp": {"tensor_parallel_degree": 2, "layer_plan": plan}}

    def declare(trainer):
        if declares_replication:
            trainer.state.set_dataloader(Replicated(trainer.state.dataloader), "train")

    with fsdp_on_cpu():
        options = {"parallelism_config": config, "replicas": 2, "prepare": declare}
        return train(model, BATCHES[batch], exact(skip=True), microbatch_size=1, **options)


@pytest.mark.slow
@every_batch
@pytest.mark.parametrize("declares_replication", [False, True])
def test_tensor_parallelism(four_ranks, batch, declares_replication):
    runs = four_ranks.run(train_tensor_parallel, batch, declares_replication)
    assert_exact(runs, expected("mpt", batch))
    assert_counts(runs, batch)
    assert runs[0].warned("tensor-parallel ranks need equal shapes") == (not declares_replication)


def train_replicated(batch):
    def declare(trainer):
        trainer.state.set_dataloader(Replicated(trainer.state.dataloader), "train")

    return train("llama", BATCHES[batch], exact(skip=True), replicas=2, prepare=declare)


@every_batch
def test_dataset_replication(two_ranks, batch):
    runs = two_ranks.run(train_replicated, batch)
    assert_exact(runs, expected("llama", batch))
    assert_counts(runs, batch)


@every_batch
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(on_ranks, batch, use_reentrant):
    model = models.build_model("llama")
    model.model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_exact(on_ranks(train, model, BATCHES[batch], exact(skip=True)), expected("llama", batch))


def train_in_half(dtype, model, batch, skip=True):
    with half_precision_on_cpu(dtype) as prepare:
        return train(model, batch, exact(skip), prepare=prepare)


@every_batch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(on_ranks, dtype, batch):
    # With weights that the type holds exactly, all of the error is the arithmetic's.
    model = models.build_model("mpt").to(dtype).float()
    runs, right = on_ranks(train_in_half, dtype, model, BATCHES[batch]), expected(model, batch)
    assert_exact(runs, right, tolerance=2 * torch.finfo(dtype).eps)
    assert relative_error(runs[0].gradients[0], right.gradient) > TOLERANCE  # It was half.
    assert_counts(runs, batch)


def train_compiled(batch):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    options = {"compile_config": {"backend": "aot_eager"}, "microbatch_size": 2}
    run = train("llama", [BATCHES[batch]] * 4, exact(skip=True), **options)
    return run, torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@every_batch
def test_torch_compile(two_ranks, batch):
    results = [train_compiled(batch)], two_ranks.run(train_compiled, batch, timeout=600)
    for ranks in results:
        runs, graphs = zip(*ranks, strict=True)
        assert_exact(runs, expected("llama", batch))
        assert_counts(runs, batch)
        assert all(graphs)
        assert not runs[0].warned("is off")


@every_batch
def test_gradient_clipping(on_ranks, batch):
    right = expected("llama", batch)
    right = right._replace(gradient=0.01 * right.gradient / right.gradient.norm())
    algorithms = [GradientClipping("norm", 0.01), *exact(skip=True)]
    assert_exact(on_ranks(train, "llama", BATCHES[batch], algorithms), right)


@every_batch
def test_sam(on_ranks, batch):
    runs = on_ranks(train, "llama", BATCHES[batch], [SAM(rho=0.05), *exact(skip=True)])
    assert_counts(runs, batch)
    assert not nan_keys(runs[0])
    first_pass = sum(run.gradients[0] for run in runs) / len(runs)
    assert relative_error(first_pass, expected("llama", batch).gradient) <= TOLERANCE

    # Composer's SAM lets each rank climb along its own part of the gradient.
    second_pass, total_weight = (
        0,
        sum(each.weight for each in reference.list_targets(BATCHES[batch])),
    )
    for rank, run in enumerate(runs):
        rows = {key: value.chunk(len(runs))[rank] for key, value in BATCHES[batch].items()}
        model, climb = reference.in_float64(models.build_model("llama")), run.gradients[0].double()
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        weights = weights + 0.05 * climb / (climb.norm() + 1e-12)
        torch.nn.utils.vector_to_parameters(weights, model.parameters())
        share = sum(each.weight for each in reference.list_targets(rows)) / total_weight
        second_pass += share * reference.language_model_reference(model, rows).gradient
    assert all(relative_error(run.gradients[1], second_pass) <= TOLERANCE for run in runs)


def train_with_little_memory(setup, batch):
    rows = {key: value.flip(0) for key, value in BATCHES[batch].items()}
    limit = RunsOutOfMemory(batches.WIDTH)
    return train_under(setup, "llama", rows, callbacks=[limit], microbatch_size=4)


@every_batch
def test_an_out_of_memory_retry(on_ranks, batch):
    runs = on_ranks(train_with_little_memory, "ddp_single", batch)
    assert_exact(runs, expected("llama", batch))
    assert_counts(runs, batch)
    assert runs[0].last("trainer/device_train_microbatch_size") < 4


@every_batch
def test_an_out_of_memory_retry_under_fsdp(two_ranks, batch):
    runs = two_ranks.run(train_with_little_memory, "fsdp1", batch, timeout=60)
    assert_exact(runs, expected("llama", batch))
    assert_counts(runs, batch)
