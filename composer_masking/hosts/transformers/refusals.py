"""What in a Trainer the engine cannot reproduce. Each refusal names its cause and its cure."""

from collections.abc import Iterator
from typing import Any

from composer_masking.engine.inputs import require_language_model
from composer_masking.errors import MaskingError
from composer_masking.hosts.transformers.losses import POST_TRAINERS, is_known_code, is_trls
from composer_masking.models.facts import ModelFacts
from composer_masking.patching import inherits

_SEAMS = """
    train log get_batch_samples training_step prediction_step compute_loss compute_loss_func
    compute_loss_context_manager label_smoother _prepare_inputs _prepare_input _get_train_sampler
    """.split()
_SFT_SEAMS = ("_metrics", "_total_train_tokens")


def require_reproducible(trainer: Any) -> None:
    if not inherits(trainer, "transformers.trainer.Trainer"):
        raise MaskingError(
            f"attach got a {type(trainer).__name__}",
            "give it a transformers.Trainer or one of TRL's. Composer takes algorithms, and a "
            "loop of your own takes Engine",
        )
    for name in (*_SEAMS, *_SFT_SEAMS * is_trls(trainer, "SFT")):
        if not hasattr(trainer, name):
            raise moved_seam(f"the trainer has no {name}")
    for reasons in (_of_the_loss, _of_the_ranks, _of_the_model):
        for cause, cure in reasons(trainer):
            raise not_reproducible(cause, cure)


def not_reproducible(cause: str, cure: str) -> MaskingError:
    return MaskingError(f"attach cannot reproduce this run, because {cause}", cure)


def moved_seam(what: str) -> MaskingError:
    return MaskingError(
        f"{what}, so this release of Transformers or TRL trains in a way that attach does not know",
        "use Transformers 5.27 with TRL 1.20, or train without attach",
    )


def _of_the_loss(trainer: Any) -> Iterator[tuple[str, str]]:
    args, name = trainer.args, type(trainer).__name__
    is_from_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
    if is_from_trl and not is_trls(trainer, "SFT", *POST_TRAINERS):
        yield (
            f"it does not know {name}",
            f"of TRL's trainers it takes SFT, {', '.join(POST_TRAINERS)}",
        )
    # All of a step's batches run with its last one, so an override would see no loss or gradient.
    if not is_known_code(trainer.training_step):
        yield (
            f"this {name} has a training_step of its own",
            "take that out, or train without attach",
        )
    if (optimizer := args.optim.value).endswith(("lomo", "layerwise")):
        yield f"the optimizer {optimizer} steps in every backward pass", "use another optim"
    if trainer.accelerator.gradient_accumulation_steps != 1:
        yield "Accelerate accumulates gradients too", "set only gradient_accumulation_steps"


def _of_the_ranks(trainer: Any) -> Iterator[tuple[str, str]]:
    args, accelerator = trainer.args, trainer.accelerator
    if trainer.is_deepspeed_enabled:
        yield "it uses DeepSpeed", "use DDP or FSDP2"
    parallelism = getattr(accelerator, "parallelism_config", None)
    for short, kind in {"tp": "tensor", "cp": "context", "sp": "sequence"}.items():
        owners = (parallelism, args, trainer.model)
        if any((getattr(owner, f"{short}_size", None) or 1) > 1 for owner in owners):
            yield (
                f"it uses {kind} parallelism",
                "use DDP or FSDP2, with max_positions for long rows",
            )
    if trainer.is_fsdp_enabled and not getattr(accelerator, "is_fsdp2", False):
        yield "it uses FSDP1", "set the version in fsdp_config to 2"
    if args.n_gpu > 1 or trainer.is_model_parallel:
        yield "one process uses several GPUs", "launch it with torchrun, or show it only one"
    if getattr(args, "ddp_static_graph", None):
        yield "DDP's static graph cannot add up microbatches", "leave ddp_static_graph out"
    if args.device.type == "xla" or accelerator.mixed_precision == "fp8":
        yield (
            "XLA and fp8 need shapes that it does not make",
            "use a CPU or a GPU, in bf16 or wider",
        )


def _of_the_model(trainer: Any) -> Iterator[tuple[str, str]]:
    args, model = trainer.args, trainer.model
    require_language_model(model)
    facts = ModelFacts.inside(model)
    assert facts is not None
    if facts.module.get_output_embeddings() is None:
        yield f"{facts.name} has no LM head", "it takes causal, seq2seq and masked LMs"
    if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
        yield "the adapter adds virtual tokens", "use LoRA"
    if getattr(args, "activation_offloading", False):
        yield "it offloads activations", "turn that off, and choose the memory with max_positions"
