"""Train through the real Trainer, on whatever ranks are running, and report what happened."""

import functools
import gc
import itertools
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from composer import Callback, DataSpec, Evaluator, Trainer
from composer.callbacks import NaNMonitor
from composer.loggers import LoggerDestination
from composer.utils import collect_env, dist
from llmfoundry.data.utils import get_tokens_per_batch_func
from streaming.base.shared import prefix
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_masking import LossTokenWeighting, SkipMaskedTokens, TokenCountMonitor
from tests.support import kernels
from tests.support.models import build_model
from tests.support.reference import relative_error

TOLERANCE = 1e-5

# Each Trainer would list Composer's installed files, and each collection walk the imported stack.
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)
gc.freeze()
gc.set_threshold(20_000)
# `streaming` numbers its shared memory across the machine, so each pytest worker gets a range.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
prefix._each_prefix_int = functools.partial(itertools.count, 10_000 * (1 + _WORKER))


class Logs(LoggerDestination):
    def __init__(self):
        self.values = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.values[key].append(value.item() if torch.is_tensor(value) else value)


def flatten(model, what=lambda parameter: parameter):
    """All trainable parameters, or their gradients, unsharded and in one vector."""

    def whole(parameter):
        value = what(parameter)
        value = torch.zeros_like(parameter) if value is None else value
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().flatten()

    with FullyShardedDataParallel.summon_full_params(model, with_grads=True, writeback=False):
        return torch.cat([whole(each) for each in model.parameters() if each.requires_grad]).cpu()


class Probe(Callback):
    """``shapes`` are those of the inputs that the model really got."""

    def __init__(self, reads_logits=True):
        self.reads_logits = reads_logits
        self.gradients, self.shapes, self.logit_shapes = [], [], []

    def before_forward(self, state, logger):
        def note_shape(model, args):
            inputs = args[0]["input_ids"] if isinstance(args[0], Mapping) else args[0][0]
            self.shape = tuple(inputs.shape)

        self.hook = state.model.register_forward_pre_hook(note_shape)

    def after_forward(self, state, logger):
        self.hook.remove()
        self.shapes.append(self.shape)
        if self.reads_logits and getattr(state.outputs, "logits", None) is not None:
            self.logit_shapes.append(tuple(state.outputs.logits.shape[:2]))

    def after_train_batch(self, state, logger):
        self.gradients.append(flatten(state.model, lambda parameter: parameter.grad))


@dataclass
class Run:
    gradients: list
    logs: dict
    shapes: list
    logit_shapes: list
    weights_moved: bool
    time: dict
    warnings: list = field(default_factory=list)
    error: Exception | None = None

    def last(self, key):
        return self.logs[key][-1]

    def warned(self, text):
        return sum(text in message for message in self.warnings)


def rank_rows(batch, replicas=1, cut=None):
    """This rank's rows: equal shares in order, or split in two at ``cut``."""
    num_shards, shard = dist.get_world_size() // replicas, dist.get_global_rank() // replicas
    size = len(batch["input_ids"] if isinstance(batch, Mapping) else batch[0]) // num_shards
    rows = slice(shard * size, (shard + 1) * size)
    if cut is not None and num_shards == 2:
        rows = slice(cut, None) if shard else slice(cut)
    if isinstance(batch, tuple):
        return tuple(value[rows] for value in batch)
    return {key: value[rows] for key, value in batch.items()}


def exact(skip=False, **options):
    return [LossTokenWeighting(**options), *([SkipMaskedTokens()] if skip else [])]


def evaluator(batch, **spec_options):
    loader = DataSpec([batch], **spec_options)
    return Evaluator(
        label="eval",
        dataloader=loader,
        device_eval_microbatch_size=3,
        metric_names=["LanguageCrossEntropy"],
    )


def make_trainer(model, loader, *, microbatch_size=3, lr=0.0, **options):
    options.setdefault("max_duration", "1ep")
    options.setdefault("optimizers", torch.optim.SGD(model.parameters(), lr=lr))
    return Trainer(
        model=model,
        train_dataloader=loader,
        device_train_microbatch_size=microbatch_size,
        progress_bar=False,
        run_name="test",
        seed=7,
        **options,
    )


def train(
    model,
    batches,
    algorithms=(),
    *,
    foundry_counts=False,
    monitor=True,
    callbacks=(),
    data_spec=None,
    cut=None,
    replicas=1,
    shard=True,
    catch=(),
    prepare=None,
    reads_logits=True,
    **options,
):
    """Fit once. ``batches`` are global, and an exception of a type in ``catch`` is returned."""
    model = build_model(model)
    if catch:
        options.setdefault("lr", 1.0)  # Or no weight could move, refused or not.
    batches = batches if isinstance(batches, list) else [batches]
    loader = [rank_rows(batch, replicas, cut) if shard else batch for batch in batches]
    spec_options = dict(data_spec or {})
    if foundry_counts:
        spec_options["get_num_tokens_in_batch"] = get_tokens_per_batch_func()
    logs, probe, error = Logs(), Probe(reads_logits), None
    callbacks = [probe, *callbacks, *([TokenCountMonitor()] if monitor else [])]
    callbacks += [NaNMonitor()] if algorithms and not catch else []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(
            model,
            DataSpec(loader, **spec_options),
            algorithms=list(algorithms),
            callbacks=callbacks,
            loggers=logs,
            **options,
        )
        if prepare:
            prepare(trainer)
        before = flatten(model) if catch else None
        try:
            trainer.fit()
        except catch as raised:
            error = raised
        finally:
            trainer.engine.close()
    timestamp = trainer.state.timestamp
    return Run(
        gradients=probe.gradients,
        logs=dict(logs.values),
        shapes=probe.shapes,
        logit_shapes=probe.logit_shapes,
        weights_moved=bool(catch) and not torch.equal(before, flatten(model)),
        time={unit: int(getattr(timestamp, unit)) for unit in ("batch", "sample", "token")},
        warnings=[str(warning.message) for warning in caught],
        error=error,
    )


def train_with_flash(model, *args, **options):
    model = kernels.choose_flash(build_model(model))
    model.config._pre_quantization_dtype = torch.float32  # Or it looks for a type to cast to.
    with kernels.flash_attention():
        return train(model, *args, **options)


def assert_exact(runs, expected, tolerance=TOLERANCE):
    """Every rank has the reference's gradient and logged losses, and no NaN in any log."""
    assert runs
    for run in runs:
        assert relative_error(run.gradients[-1], expected.gradient) <= tolerance
        for name, value in expected.losses.items():
            assert relative_error(run.last(f"loss/train/{name}"), value) <= tolerance, name
        assert not nan_keys(run)


def nan_keys(run):
    return [key for key, values in run.logs.items() if not all(map(math.isfinite, values))]


def assert_refused(runs, *words):
    """Every rank stopped with an error that has these words, and no weight moved."""
    assert runs
    for run in runs:
        assert run.error is not None
        assert all(word in str(run.error) for word in words), str(run.error)
        assert not run.weights_moved
