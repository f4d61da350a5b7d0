"""One step of the Engine in a plain loop, on whatever ranks are running."""

import contextlib
import warnings

import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from composer_masking import Engine
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, Run, flatten, rank_rows
from tests.support.sharding import fsdp2_on_cpu
from tests.support.tiny import build_model


def bare(model):
    """A fresh Hugging Face model in training mode, out of any wrapper of Composer's."""
    model = build_model(model)
    return (model.model if hasattr(model, "eval_forward") else model).train()


def gradient_of(model):
    return flatten(model, lambda parameter: parameter.grad)


@contextlib.contextmanager
def parallel(model, setup, mesh_shape=None, head_apart=False, **options):
    """``setup`` is None, ddp or fsdp2."""
    if setup != "fsdp2":
        yield DistributedDataParallel(model, **options) if setup else model
        return
    with fsdp2_on_cpu():
        shape = mesh_shape or (torch.distributed.get_world_size(),)
        names = ("replicate", "shard")[-len(shape) :]
        mesh = torch.distributed.init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in reversed(list(model.modules())):
            is_a_layer = type(module).__name__.endswith(("DecoderLayer", "Block"))
            if is_a_layer or (head_apart and module is model.get_output_embeddings()):
                fully_shard(module, mesh=mesh, **options)
        yield fully_shard(model, mesh=mesh, **options)


def step(model, batch, *, setup=None, dtype=None, shard=True, cut=None, catch=(), **options):
    """Report as ``train`` does. Several ranks run under DDP, unless ``setup`` says otherwise."""
    model, shapes, error, logs = bare(model), [], None, {}
    setup = setup or ("ddp" if torch.distributed.is_initialized() else None)
    batch = rank_rows(batch, cut=cut) if shard else batch
    wrapping = {key: options.pop(key) for key in options.keys() & _WRAPPING_OPTIONS}

    def note_shape(module, args, inputs):
        shapes.append(tuple(inputs["input_ids"].shape))

    note_shape.is_positionwise = True
    autocast = torch.autocast("cpu", dtype, enabled=dtype is not None)
    with (
        warnings.catch_warnings(record=True) as caught,
        parallel(model, setup, **wrapping) as whole,
    ):
        warnings.simplefilter("always")
        try:
            engine = Engine(whole, **options)
            with autocast:
                engine.plan(batch)  # The start-up check runs now, and its shapes are not noted.
                with model.register_forward_pre_hook(note_shape, with_kwargs=True):
                    result = engine.forward_backward(batch)
            logs = {f"tokens/step/{key}": [count] for key, count in result.counts.items()}
            logs["loss/train/total"] = [result.loss]
        except catch as raised:
            error = raised
        has_gradient = any(parameter.grad is not None for parameter in model.parameters())
        gradients = [gradient_of(model)]
    messages = [str(warning.message) for warning in caught]
    return Run(gradients, logs, shapes, [], has_gradient, {}, messages, error)


_WRAPPING_OPTIONS = {
    "mesh_shape",
    "head_apart",
    "mp_policy",
    "find_unused_parameters",
    "static_graph",
}


def stock_gradient(model, *batches):
    """The gradient of the model's own loss, on each mapping as it is and with all its keys."""
    model.zero_grad()
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        (model(**batch).loss * count / sum(counts)).backward()
    gradient = gradient_of(model)
    model.zero_grad()
    return gradient


def assert_as_stock(model, *batches, tolerance=TOLERANCE, **options):
    """Run the engine on this very model. Returns its result, and its warnings in one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = Engine(model.train(), **options).forward_backward(list(batches))
    gradient = gradient_of(model)
    assert relative_error(gradient, stock_gradient(model, *batches)) <= tolerance
    return result, "\n".join(str(warning.message) for warning in caught)
