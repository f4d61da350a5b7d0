"""YAML ``preference_tuning``."""

import math

from composer_masking.algorithms.tuning import TuningAlgorithm, own_arguments
from composer_masking.errors import choose, require_number, require_positive, yaml_key
from composer_masking.loss.frozen import ModelOrConfig, name_of
from composer_masking.tuning.dpo import DPO
from composer_masking.tuning.kto import KTO
from composer_masking.tuning.reference import Reference


class PreferenceTuning(TuningAlgorithm):
    """Train a stock language model with DPO or KTO, on rows from ``masked_finetuning``.

    Args:
        objective: ``dpo`` or ``kto``.
        beta: What a log-ratio to the reference is multiplied by, to give a reward.
        reference: An llm-foundry model config, or a model. By default it is the model as the run
            first started, with whatever ``load_path`` or a pretrained adapter put in it.
        chosen_weight: The weight of the cross-entropy of the chosen or desirable answers.
        label_smoothing: For DPO, the chance that a pair is the wrong way round. The default is 0.
        desirable_weight, undesirable_weight: For KTO, each kind's weight. The default is 1.

    >>> PreferenceTuning("DPO", label_smoothing=0.1)
    PreferenceTuning(objective='dpo', beta=0.1, chosen_weight=0.0, label_smoothing=0.1)
    """

    @yaml_key("preference_tuning")
    def __init__(
        self,
        objective: str,
        *,
        beta: float = 0.1,
        reference: ModelOrConfig | None = None,
        chosen_weight: float = 0.0,
        label_smoothing: float | None = None,
        desirable_weight: float | None = None,
        undesirable_weight: float | None = None,
    ) -> None:
        objective = choose("objective", objective, ("dpo", "kto"))
        sides = {"desirable_weight": desirable_weight, "undesirable_weight": undesirable_weight}
        arguments = {
            "beta": require_positive("beta", beta),
            "chosen_weight": chosen_weight,
            **own_arguments(objective, "dpo", label_smoothing=label_smoothing),
            **own_arguments(objective, "kto", **sides),
        }
        for name, value in arguments.items():
            require_number(name, value, 0, 0.5 if name == "label_smoothing" else math.inf)
        named = {} if reference is None else {"reference": name_of("reference", reference)}
        self.arguments = arguments
        self.objective = (DPO if objective == "dpo" else KTO)(Reference(reference), **arguments)
        super().__init__(objective=objective, **arguments, **named)
