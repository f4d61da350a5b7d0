"""The per-token distillation loss."""

import math

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.reductions import expand_mask, require_same_shape, widest_float


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
) -> Tensor:
    """Return ``T² · KL(teacher ‖ student)`` at each position, in float32 or wider; 0 where masked.

    The logits are (..., vocabulary) and ``mask`` is aligned with them. For a causal model, pass
    ``logits[:, :-1]`` with ``build_loss_mask(batch)[:, 1:]``. With no mask every position counts.
    No gradient flows to the teacher.

    >>> student, teacher = torch.zeros(2, 2), torch.tensor([[0.0, -torch.inf], [torch.nan, 1.0]])
    >>> distillation_loss(student, teacher, torch.tensor([1, 0]))
    tensor([0.6931, 0.0000])
    """
    require_temperature(temperature)
    require_same_vocabulary(student_logits.shape[-1], teacher_logits.shape[-1])
    require_same_shape(student_logits=student_logits, teacher_logits=teacher_logits)
    dtype = widest_float(student_logits, teacher_logits)
    teacher_logits = teacher_logits.detach()
    if mask is not None:
        keep = expand_mask(mask, student_logits.shape[:-1], "student_logits")[..., None] != 0
        student_logits = torch.where(keep, student_logits, 0)
        teacher_logits = torch.where(keep, teacher_logits, 0)
    student = (student_logits.to(dtype) / temperature).log_softmax(-1)
    teacher = (teacher_logits.to(dtype) / temperature).log_softmax(-1)
    # A token that the teacher rules out adds nothing: 0 · log 0 is 0 here, not NaN.
    log_ratio = torch.where(teacher == -math.inf, 0, teacher - student)
    return temperature**2 * (teacher.exp() * log_ratio).sum(-1)


def require_temperature(temperature: object) -> None:
    is_number = isinstance(temperature, int | float) and not isinstance(temperature, bool)
    if not (is_number and 0 < temperature < math.inf):  # type: ignore[operator]
        raise MaskingError(f"temperature is {temperature!r}; use a positive number, such as 2.0")


def require_same_vocabulary(student_size: int, teacher_size: int) -> None:
    if student_size != teacher_size:
        raise MaskingError(
            f"the student's vocabulary has {student_size} entries but the teacher's has "
            f"{teacher_size}; use a teacher with the student's tokenizer and embedding size"
        )
