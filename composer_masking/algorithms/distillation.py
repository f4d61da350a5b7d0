"""YAML ``distillation``."""

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.errors import choose, require_number, require_positive, yaml_key
from composer_masking.loss.distillation import DistillationObjective
from composer_masking.loss.frozen import ModelOrConfig, name_of
from composer_masking.objectives.distillation import DIVERGENCES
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
        divergence: ``forward_kl`` as above, ``reverse_kl`` or ``jensen_shannon``.

    >>> Distillation({"name": "hf_causal_lm", "pretrained_model_name_or_path": "gpt2"})
    Distillation(teacher='gpt2', temperature=1.0, alpha=0.5)
    """

    @yaml_key("distillation")
    def __init__(
        self,
        teacher: ModelOrConfig,
        *,
        temperature: float = 1.0,
        alpha: float = 0.5,
        divergence: str = "forward_kl",
    ) -> None:
        self.temperature = require_positive("temperature", temperature)
        self.divergence = choose("divergence", divergence, DIVERGENCES)
        require_number("alpha", alpha, 0, 1)
        self.alpha, name = alpha, name_of("teacher", teacher)
        self.objective = DistillationObjective(
            teacher, temperature=temperature, alpha=alpha, divergence=self.divergence
        )
        # Checkpoints hold the repr, so it names the divergence only where that is not the first.
        other = {} if self.divergence == DIVERGENCES[0] else {"divergence": self.divergence}
        super().__init__(teacher=name, temperature=temperature, alpha=alpha, **other)

    def configure(self, options: StepOptions) -> None:
        options.objectives.append(self.objective)
