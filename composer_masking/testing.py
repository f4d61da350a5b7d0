"""The check of ``composer-masking check``, for your own test suite. It needs no llm-foundry."""

import copy
from collections.abc import Sequence
from typing import Any

from composer import Algorithm, DataSpec
from torch import nn

from composer_masking.audit.check.checker import Checker, read_declarations
from composer_masking.audit.check.report import CheckReport, check_as_text
from composer_masking.batches import TargetKey, by_name
from composer_masking.errors import MaskingError
from composer_masking.masks import get_labels


def assert_microbatch_invariant(
    model: nn.Module,
    batch: Any,
    *,
    algorithms: Sequence[Algorithm] = (),
    microbatch_sizes: Sequence[int] | None = None,
    data_spec: DataSpec | None = None,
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
    data_spec = DataSpec([]) if data_spec is None else data_spec
    batch = data_spec.batch_transforms(copy.deepcopy(batch))
    declared = read_declarations(algorithms, shift_labels=shift_labels, target_key=target_key)
    num_rows = len(get_labels(by_name(batch, declared.target_key)))
    sizes = (
        sorted({1, min(3, num_rows), num_rows}) if microbatch_sizes is None else microbatch_sizes
    )
    if not sizes or min(sizes) < 1:
        raise MaskingError(f"microbatch_sizes is {sizes!r}; give one or more positive sizes")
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
