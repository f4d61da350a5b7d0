"""`check` and `inspect` for your own tests, under Composer or a Transformers Trainer."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from composer_masking.audit.inspect.spans import Span, span_table
from composer_masking.audit.report import CheckReport, check_as_text
from composer_masking.batches import TargetKey
from composer_masking.errors import naming_what_to_install, require_count, require_positive
from composer_masking.hosts.transformers.proof import TrainerCheck, check_first_step, first_examples
from composer_masking.terminal import make_console


def assert_trainer_exact(trainer: Any, *, tolerance: float | None = None) -> TrainerCheck:
    """Raise ``AssertionError`` unless a step of a Transformers Trainer has the exact gradient.

    It runs one step's batches through ``training_step``, attached or not, without dropout or mixed
    precision. The reference is a float64 copy of the model, on one document at a time. For
    another loss than the cross-entropy, it is that loss above float64 bodies. The weights and the
    random state are left as they were.

    Args:
        tolerance: The relative error allowed. By default it follows the weights' type and size.
    """
    if tolerance is not None:
        require_positive("tolerance", tolerance)
    check = check_first_step(trainer, tolerance)
    if not check.passed:
        what = "its own loss in float64" if check.is_own_loss else "the mean loss over its targets"
        raise AssertionError(
            f"the trainer's step is not that of {what}: its gradient is "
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
    algorithms: Sequence[Any] = (),
    microbatch_sizes: Sequence[int] | None = None,
    data_spec: Any = None,
    accumulate_train_batch_on_tokens: bool = False,
    shift_labels: bool | None = None,
    tolerance: float | None = None,
    target_key: TargetKey = None,
    **trainer_options: Any,
) -> CheckReport:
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
    """
    with naming_what_to_install("assert_microbatch_invariant"):
        from composer_masking.hosts.composer.check.checker import check_batch, read_declarations

    declared = read_declarations(algorithms, shift_labels=shift_labels, target_key=target_key)
    trainer_options["accumulate_train_batch_on_tokens"] = accumulate_train_batch_on_tokens
    options = {"data_spec": data_spec, "microbatch_sizes": microbatch_sizes, "tolerance": tolerance}
    report = check_batch(model, batch, algorithms, declared, **options, **trainer_options)
    if not report.passed:
        raise AssertionError(check_as_text(report))
    return report
