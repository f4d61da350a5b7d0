"""Train through the real Trainer, on whatever ranks are running, and report what happened."""

import functools
import gc
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from composer import Callback, DataSpec, Evaluator, Trainer
from composer.callbacks import NaNMonitor
from composer.loggers import LoggerDestination
from composer.utils import collect_env
from llmfoundry.data.utils import get_tokens_per_batch_func
from streaming.base.shared import prefix

from composer_masking import LossTokenWeighting, SkipMaskedTokens, TokenCountMonitor
from tests.hosts.composer.support.models import build_model
from tests.support import kernels
from tests.support.runs import Run, flatten, rank_rows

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
