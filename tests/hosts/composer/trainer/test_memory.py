"""Automatic microbatching, with out-of-memory errors that the tests raise themselves."""

import contextlib
import gc
import weakref

import pytest
import torch
from composer import Callback
from composer.utils import dist
from llmfoundry.callbacks import ScheduledGarbageCollector

from composer_masking import Distillation, build_masked_finetuning_loader
from tests.data.support import write_jsonl
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.shims import Automatic, RunsOutOfMemory, fsdp_config, fsdp_on_cpu
from tests.hosts.composer.support.training import Logs, exact, make_trainer, train
from tests.support import batches, tiny
from tests.support.cases import WEIGHTED
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact
from tests.support.templates import byte_tokenizer

SHORT, LONG = batches.causal([8] * 8), batches.causal([32] * 8)


def out_of_memory(*_):
    raise RuntimeError("CUDA out of memory")


def is_last_rank():
    return dist.get_global_rank() == dist.get_world_size() - 1


class FailsInBackward(Automatic):
    """Notes, at the start of each try, how many of the earlier tries' activations are alive."""

    def __init__(self):
        self.activations, self.alive = [], []

    def fit_start(self, state, logger):
        super().fit_start(state, logger)
        last = [each for name, each in state.model.named_modules() if name.endswith("head")][-1]

        def hook(module, args, output):
            self.watch(state, args[0], output)

        hook.is_positionwise = True
        last.register_forward_hook(hook)

    def watch(self, state, hidden, logits):
        self.activations += [weakref.ref(hidden), weakref.ref(logits)]
        if state.device_train_microbatch_size > 2 and logits.requires_grad:
            logits.register_hook(out_of_memory)

    def before_train_batch(self, state, logger):
        self.alive.append(sum(each() is not None for each in self.activations))


@pytest.mark.parametrize(
    ("model", "algorithms"),
    [
        ("llama", []),
        ("llama", exact(skip=True)),
        ("llama", [Distillation(tiny.tiny_transformer("gpt2")), *exact(skip=True)]),
        (models.dict_loss_with_total, exact()),
    ],
    ids=["stock", "skipping", "teacher", "own_loss"],
)
def test_nothing_of_a_failed_pass_outlives_it(model, algorithms):
    watcher = FailsInBackward()
    gc.disable()  # A cycle would hold the memory until some later collection.
    try:
        run = train(model, WEIGHTED, algorithms, callbacks=[watcher], microbatch_size=8)
    finally:
        gc.enable()
    assert watcher.alive == [0, 0, 0]
    assert run.last("trainer/device_train_microbatch_size") == 2


def model_for(sharded):
    """FSDP shards each of MPT's blocks, and DDP sends Llama's buffers before a forward pass."""
    return "mpt" if sharded else "llama"


def expected_on_long_rows(sharded):
    return language_model_reference(models.build_model(model_for(sharded)), LONG)


def train_on(steps, limit, *, sharded):
    options = {"parallelism_config": fsdp_config()} if sharded else {}
    with fsdp_on_cpu() if sharded else contextlib.nullcontext():
        return train(
            model_for(sharded), steps, exact(True), callbacks=[limit], microbatch_size=4, **options
        )


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_a_size_that_has_held_on_short_rows_holds_on_long_ones(two_ranks, sharded):
    steps, limit = [SHORT] * 4 + [LONG], RunsOutOfMemory(2 * batches.WIDTH)
    runs = two_ranks.run(train_on, steps, limit, sharded=sharded, timeout=30)
    assert_exact(runs, expected_on_long_rows(sharded))
    for run in runs:
        assert run.logs["trainer/device_train_microbatch_size"] == [2] * 5
        *on_trial, trimmed, _ = run.logs["tokens/step/body_positions"]
        assert on_trial == [256] * 3
        assert trimmed <= 64


class RunsOutInALayer(Automatic):
    """On the last rank, in the middle of the forward pass under FSDP and of backward under DDP."""

    def fit_start(self, state, logger):
        super().fit_start(state, logger)
        layer = next(
            each for name, each in state.model.named_modules() if name.endswith((".mlp", ".ffn"))
        )

        def check(module, args, output):
            if is_last_rank() and output.shape[:2].numel() > 2 * batches.WIDTH:
                out_of_memory() if state.fsdp_enabled else output.register_hook(out_of_memory)

        layer.register_forward_hook(check)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_a_wider_batch_than_any_before_is_retried_on_all_ranks(two_ranks, sharded):
    narrow = {key: value[:, :8] for key, value in SHORT.items()}
    runs = two_ranks.run(
        train_on, [narrow] * 4 + [LONG], RunsOutInALayer(), sharded=sharded, timeout=30
    )
    assert_exact(runs, expected_on_long_rows(sharded))
    assert runs[0].logs["trainer/device_train_microbatch_size"] == [4, 4, 4, 4, 2]


def fits_two_rows(module, args, output):
    if is_last_rank() and len(args[0]) > 2:
        out_of_memory()


def test_a_teacher_runs_inside_the_retry(on_ranks):
    teacher = tiny.tiny_transformer("gpt2")
    expected = distillation_reference("llama", teacher, WEIGHTED, temperature=1.0, alpha=0.5)
    teacher.transformer.ln_f.register_forward_hook(fits_two_rows)
    options = {"callbacks": [Automatic()], "microbatch_size": 4}
    runs = on_ranks(train, "llama", WEIGHTED, [Distillation(teacher)], **options)
    assert_exact(runs, expected)
    assert runs[0].last("trainer/device_train_microbatch_size") == 2


class RunsOutInTheBody(Automatic):
    """Unlike ``RunsOutOfMemory``, it counts the positions of a flat row."""

    def fit_start(self, state, logger):
        super().fit_start(state, logger)
        state.model.model.model.norm.register_forward_hook(self.check)

    def check(self, module, args, output):
        if output.shape[:2].numel() > 300:
            out_of_memory()


def spec_of(path, batch_size):
    dataset = {"data_files": str(path), "max_seq_len": 512, "shuffle": False}
    return build_masked_finetuning_loader(byte_tokenizer("<|im_end|>"), batch_size, dataset)


@pytest.mark.parametrize("skips", [False, True])
def test_a_size_settles_on_rows_far_shorter_than_max_seq_len(tmp_path, skips):
    rows = [{"prompt": f"{row:02}" * 15, "response": "a" * 29} for row in range(6 * 16)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    spec = spec_of(path, 16)
    model = models.wrap(tiny.tiny_transformer("llama", vocab_size=258))
    logs = Logs()
    options = {"callbacks": RunsOutInTheBody(), "loggers": logs, "microbatch_size": 16}
    make_trainer(model, spec, algorithms=exact(skips), **options).fit()
    assert logs.values["trainer/device_train_microbatch_size"] == [4] * 6


def steps_with_composers_hooks_on(num_steps):
    class Watch(Automatic):
        def before_backward(self, state, logger):
            if state.automicrobatch_fsdp_hook_handles:
                watched.add(int(state.timestamp.batch))

    watched, generator = set(), torch.Generator().manual_seed(0)
    lengths = torch.randint(10, 33, (num_steps, 8), generator=generator).tolist()
    train_on(
        [batches.causal(each, seed) for seed, each in enumerate(lengths)], Watch(), sharded=True
    )
    return watched


@pytest.mark.parametrize("num_steps", [12, pytest.param(40, marks=pytest.mark.slow)])
def test_composers_hooks_go_off_once_a_size_holds(two_ranks, num_steps):
    first, second = two_ranks.run(steps_with_composers_hooks_on, num_steps)
    assert first == second == {0, 1, 2}


def test_batches_are_freed_without_the_collector(tmp_path):
    """llm-foundry's scheduled_gc turns it off."""

    class Watch(Callback):
        def batch_start(self, state, logger):
            seen.append(weakref.ref(state.batch["input_ids"]))
            alive.append(sum(each() is not None for each in seen))

    seen, alive = [], []
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Sky?", "response": "Blue"}] * 20)
    spec = spec_of(path, 2)
    model = models.wrap(tiny.tiny_transformer("llama", vocab_size=258))
    callbacks = [Watch(), ScheduledGarbageCollector(batch_interval=1000)]
    make_trainer(model, spec, algorithms=exact(True), callbacks=callbacks).fit()
    assert len(alive) == 10 and max(alive) <= 2
