"""YAML ``distillation``."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.errors import MaskingError, require_number, yaml_key
from composer_masking.loss.distillation import DistillationObjective
from composer_masking.objectives.distillation import require_temperature
from composer_masking.trainer.options import StepOptions


class Distillation(StepAlgorithm):
    """Train on ``(1 - alpha) · cross-entropy + alpha · T² · KL(teacher ‖ student)``.

    Both terms use the same targets and weights, and each is logged. Without ``LossTokenWeighting``
    beside it, that algorithm's defaults apply.

    Args:
        teacher: A ComposerModel, a Hugging Face model, or an llm-foundry model config. It is
            frozen, and stays out of the optimizer and the checkpoint.
        temperature: T, which softens both distributions.
        alpha: The weight of the teacher, from 0 to 1.

    >>> Distillation({"name": "hf_causal_lm", "pretrained_model_name_or_path": "gpt2"})
    Distillation(teacher='gpt2', temperature=1.0, alpha=0.5)
    """

    @yaml_key("distillation")
    def __init__(
        self,
        teacher: nn.Module | Mapping[str, Any],
        *,
        temperature: float = 1.0,
        alpha: float = 0.5,
    ) -> None:
        require_temperature(temperature)
        require_number("alpha", alpha, 0, 1)
        if isinstance(teacher, nn.Module):
            name = type(teacher).__name__
        elif isinstance(teacher, Mapping) and "name" in teacher:
            name = teacher.get("pretrained_model_name_or_path", teacher["name"])
        else:
            raise MaskingError(
                f"teacher is {teacher!r}; give a model, or a model config such as "
                "{name: hf_causal_lm, pretrained_model_name_or_path: ...}"
            )
        self.temperature = temperature
        self.alpha = alpha
        self.objective = DistillationObjective(teacher, temperature=temperature, alpha=alpha)
        super().__init__(teacher=name, temperature=temperature, alpha=alpha)

    def configure(self, options: StepOptions) -> None:
        options.objectives.append(self.objective)
