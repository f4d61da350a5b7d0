"""Distillation from a frozen teacher: its loss per token, and its term in a step."""

import math

import torch
from torch import Tensor

from composer_masking.config import DIVERGENCES, DistillationOptions
from composer_masking.distributed import is_under_fsdp
from composer_masking.errors import MaskingError, choose, require_positive
from composer_masking.heads.base import LossSpec, ScoredLogits, TargetIndex
from composer_masking.models.driver import ModelDriver
from composer_masking.models.vocabulary import shared_vocabulary
from composer_masking.reductions import expand_mask, require_same_shape, widest_float


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    divergence: str = "forward_kl",
) -> Tensor:
    """Return ``T² · KL(teacher ‖ student)`` at each position, in float32 or wider; 0 where masked.

    The logits are (..., vocabulary) and ``mask`` is aligned with them. For a causal model, pass
    ``logits[:, :-1]`` with ``build_loss_mask(batch)[:, 1:]``. With no mask every position counts.
    No gradient flows to the teacher. ``reverse_kl`` is ``KL(student ‖ teacher)``, and
    ``jensen_shannon`` the mean of each one's KL from the mean of the two.

    >>> student, teacher = torch.zeros(2, 2), torch.tensor([[0.0, -torch.inf], [torch.nan, 1.0]])
    >>> distillation_loss(student, teacher, torch.tensor([1, 0]))
    tensor([0.6931, 0.0000])
    """
    require_positive("temperature", temperature)
    divergence = choose("divergence", divergence, DIVERGENCES)
    if student_logits.shape[-1] != teacher_logits.shape[-1]:
        raise MaskingError(
            f"the student's vocabulary has {student_logits.shape[-1]} entries but the teacher's "
            f"has {teacher_logits.shape[-1]}",
            "cut any padding off both",
        )
    require_same_shape(student_logits=student_logits, teacher_logits=teacher_logits)
    dtype = widest_float(student_logits, teacher_logits)
    teacher_logits = teacher_logits.detach()
    if mask is not None:
        keep = expand_mask(mask, student_logits.shape[:-1], "student_logits")[..., None] != 0
        student_logits = torch.where(keep, student_logits, 0)
        teacher_logits = torch.where(keep, teacher_logits, 0)
    student = (student_logits.to(dtype) / temperature).log_softmax(-1)
    teacher = (teacher_logits.to(dtype) / temperature).log_softmax(-1)
    if divergence == "forward_kl":
        return temperature**2 * _kl(teacher, student)
    if divergence == "reverse_kl":
        return temperature**2 * _kl(student, teacher)
    is_possible = (student != -math.inf) | (teacher != -math.inf)
    middle = torch.logaddexp(student.where(is_possible, 0), teacher) - math.log(2)
    return temperature**2 * (_kl(teacher, middle) + _kl(student, middle)) / 2


def _kl(first: Tensor, second: Tensor) -> Tensor:
    # Of log-probabilities. A token that the first rules out adds nothing, and not NaN.
    is_possible = first != -math.inf
    return (first.exp() * (first.where(is_possible, 0) - second.where(is_possible, 0))).sum(-1)


class Distiller:
    """The term that a teacher adds to a student's own loss. FSDP may have sharded the teacher."""

    def __init__(
        self, options: DistillationOptions, student: ModelDriver, teacher: ModelDriver
    ) -> None:
        self._options, self.is_sharded = options, is_under_fsdp(teacher.model)
        self._num_tokens = shared_vocabulary(student, teacher, "teacher")

    def loss_spec(self, teacher_logits: ScoredLogits | None, scale: Tensor | float) -> LossSpec:
        """Return one microbatch's losses. One without targets needs no ``teacher_logits``."""
        options, real = self._options, slice(self._num_tokens)

        def losses(logits: Tensor, index: TargetIndex) -> Tensor:
            assert teacher_logits is not None
            return distillation_loss(
                logits[:, real],
                teacher_logits(index)[:, real],
                temperature=options.temperature,
                divergence=options.divergence,
            )

        return LossSpec(1 - options.alpha, losses, options.alpha, scale)
