"""`check` and `inspect` for your own tests, under Composer or a Transformers Trainer."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from composer_masking.audit.inspect.spans import Span, span_table
from composer_masking.audit.trainer import TrainerCheck, check_first_step, first_examples
from composer_masking.batches import TargetKey, by_name
from composer_masking.errors import (
    MaskingError,
    naming_what_to_install,
    require_count,
    require_positive,
)
from composer_masking.masks import get_labels
from composer_masking.terminal import make_console

if TYPE_CHECKING:
    from composer import Algorithm, DataSpec

    from composer_masking.audit.check.report import CheckReport


def assert_trainer_exact(trainer: Any, *, tolerance: float | None = None) -> TrainerCheck:
    """Raise ``AssertionError`` unless a step of a Transformers Trainer has the exact gradient.

    It runs one step's batches through ``training_step``, attached or not, without dropout or mixed
    precision. The reference is a float64 copy of the model, on one document at a time. The weights
    and the random state are left as they were.

    Args:
        tolerance: The relative error allowed. By default it follows the weights' type and size.
    """
    if tolerance is not None:
        require_positive("tolerance", tolerance)
    check = check_first_step(trainer, tolerance)
    if not check.passed:
        raise AssertionError(
            f"the trainer's step is not that of the mean loss over its targets: its gradient is "
            f"{check.gradient_error:.1e} off, where {check.tolerance:.1e} is allowed, and its loss "
            f"is {check.loss:.5f} in place of {check.reference_loss:.5f}. The usual causes are "
            "labels on padding, packed documents that attend to each other, and a mean of means"
        )
    return check


def show_trained_tokens(trainer: Any, *, samples: int = 3) -> list[list[Span]]:
    """Print the first examples of a Trainer's loader, with the text that is trained on marked.

    Each is returned as spans with a ``kind``, a number of ``tokens``, a ``text`` and a ``weight``.
    """
    examples, console = first_examples(trainer, require_count("samples", samples)), make_console()
    for number, spans in enumerate(examples, 1):
        console.print(f"Example {number}", style="bold")
        console.print(span_table(spans))
    return examples


def assert_microbatch_invariant(
    model: nn.Module,
    batch: Any,
    *,
    algorithms: Sequence["Algorithm"] = (),
    microbatch_sizes: Sequence[int] | None = None,
    data_spec: "DataSpec | None" = None,
    accumulate_train_batch_on_tokens: bool = False,
    shift_labels: bool | None = None,
    tolerance: float | None = None,
    target_key: TargetKey = None,
    **trainer_options: Any,
) -> "CheckReport":
    """Raise ``AssertionError``, naming the likely cause, unless every cut gives the exact gradient.

    A copy of ``model`` goes through the real Trainer with ``algorithms``; pass the ones that you
    train with. Under ``composer -n``, each rank passes its own rows.

    Args:
        microbatch_sizes: By default 1, 3 and the whole batch. More are tried until two cuts differ.
        data_spec: Supplies counting functions and transforms. Its loader is not read.
        shift_labels: Needed only if neither the model nor ``LossTokenWeighting`` says.
        tolerance: The relative error allowed. By default it follows the measured rounding noise.
        target_key: Where the labels are, if ``LossTokenWeighting`` does not say.
        trainer_options: Further Trainer arguments, such as ``device``. The precision is ``fp32``.

    >>> import torch, transformers
    >>> from composer.models import HuggingFaceModel
    >>> from composer_masking import LossTokenWeighting
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    >>> model = HuggingFaceModel(transformers.GPT2LMHeadModel(config))
    >>> tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    >>> batch = {"input_ids": tokens, "labels": tokens.where(tokens < 7, -100)}
    >>> assert_microbatch_invariant(model, batch, algorithms=[LossTokenWeighting()]).passed
    True
    """
    with naming_what_to_install("assert_microbatch_invariant"):
        from composer import DataSpec

        from composer_masking.audit.check.checker import Checker, read_declarations
        from composer_masking.audit.check.report import check_as_text

    data_spec = DataSpec([]) if data_spec is None else data_spec
    batch = data_spec.batch_transforms(copy.deepcopy(batch))
    declared = read_declarations(algorithms, shift_labels=shift_labels, target_key=target_key)
    num_rows = len(get_labels(by_name(batch, declared.target_key)))
    sizes = (
        sorted({1, min(3, num_rows), num_rows}) if microbatch_sizes is None else microbatch_sizes
    )
    if not sizes or min(sizes) < 1:
        raise MaskingError(f"microbatch_sizes is {sizes!r}", "give one or more positive sizes")
    checker = Checker(
        copy.deepcopy(model),
        algorithms,
        data_spec,
        declared,
        accumulate_train_batch_on_tokens=accumulate_train_batch_on_tokens,
        **{"precision": "fp32", **trainer_options},
    )
    try:
        report = checker.check([batch], sizes, tolerance=tolerance)
    finally:
        checker.replayer.close()
    if not report.passed:
        raise AssertionError(check_as_text(report))
    return report
