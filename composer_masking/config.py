"""Every YAML key's options, each declared once with its default and its check.

The algorithms inherit these classes, and the commands check a YAML with them before PyTorch is
imported.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

from composer_masking.batches import TargetKey, require_target_key
from composer_masking.errors import (
    MaskingError,
    choose,
    require_bool,
    require_count,
    require_number,
    require_positive,
    yaml_key,
)

IGNORE_INDEX = -100
DEFAULT_SEED = 17  # llm-foundry's.
REDUCTIONS = ("token_mean", "sequence_mean", "sequence_sum")
DIVERGENCES = ("forward_kl", "reverse_kl", "jensen_shannon")
_DTYPES = ("float32", "bfloat16", "float16")

#: The registry of objectives: each one's YAML key, and under ``objectives/`` its class, or
#: its loss per pair.
OBJECTIVES = {
    "dpo": ("preference_tuning", "dpo:DPO"),
    "kto": ("preference_tuning", "kto:KTO"),
    "ipo": ("preference_tuning", "pairs:ipo"),
    "simpo": ("preference_tuning", "pairs:simpo"),
    "ppo": ("policy_optimization", "ppo:PPO"),
    "grpo": ("policy_optimization", "grpo:GRPO"),
}
#: The class of each YAML key's options.
OPTIONS: dict[str, type["Options"]] = {}


class Unit(Enum):
    """The counts that a loss can be a mean over."""

    TARGETS = "loss_generating"  # Each counts by its weight.
    TOKENS = "total"
    SEQUENCES = "sequences"
    ROWS = "rows"
    STEP = "step"  # The term is already its part of the step's loss.


@dataclass(frozen=True)
class CustomMask:
    """The weights that ``terms`` gives to the loss's entry of this name."""

    name: str


MeanOver = Unit | CustomMask
MaxPositions = int | Literal["auto"] | None
NAMED_UNITS = tuple(unit.value for unit in (Unit.TARGETS, Unit.TOKENS, Unit.SEQUENCES))


class OnlyFor(NamedTuple):
    """Marks an option that only one objective takes, and gives its default there."""

    objective: str
    default: float


def between(low: float, high: float = math.inf) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        require_number(name, value, low, high)
        return value

    return check


def _require_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise MaskingError(f"{name} is {value!r}", "use an integer, as in -100")
    return value


def _require_bound(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != "auto":
        raise MaskingError(
            f"{name} is {value!r}", "use a positive whole number without quotes, or auto"
        )
    return value if value == "auto" else require_count(name, value)


def _require_model(name: str, value: Any) -> Any:
    if not ("name" in value if isinstance(value, Mapping) else hasattr(value, "named_modules")):
        raise MaskingError(
            f"{name} is {value!r}",
            "give a model, or a model config such as {name: hf_causal_lm, "
            "pretrained_model_name_or_path: ...}",
        )
    return value


def _require_local_path(name: str, value: Any) -> str:
    if not isinstance(value, str | PurePath) or "://" in str(value):
        raise MaskingError(f"{name} is {value!r}", "give a path on this machine")
    return str(value)


def weighted_rewards(given: Any) -> list[tuple[Any, Any]]:
    """Return each function of a ``reward``, or its name, with its weight."""
    if isinstance(given, Mapping):
        return list(given.items())
    return [(each, 1.0) for each in (given if isinstance(given, list | tuple) else [given])]


def _require_rewards(name: str, given: Any) -> Any:
    rewards = weighted_rewards(given)
    if not rewards or not all(isinstance(each, str) or callable(each) for each, _ in rewards):
        raise MaskingError(
            f"{name} is {given!r}",
            "give module:function, a list of those, or a mapping from each to its weight",
        )
    for function, weight in rewards:
        require_number(f"the weight of the {name} {function}", weight, -1e30, 1e30)
    return given


def _read_terms(name: str, terms: Any) -> dict[str, Any]:
    if not isinstance(terms, Mapping) or not all(
        isinstance(over, str) or callable(over) for over in terms.values()
    ):
        raise MaskingError(
            f"{name} is {terms!r}",
            "map each entry of the loss to 'loss_generating', 'total', 'sequences', a batch key or "
            "a function",
        )
    return {
        entry: over.lower() if isinstance(over, str) and over.lower() in NAMED_UNITS else over
        for entry, over in terms.items()
    }


# An annotation's function takes an option's name and value, and returns the value or raises.
Switch = Annotated[bool, require_bool]
Positive = Annotated[float, require_positive]
Weight = Annotated[float, between(0)]
Count = Annotated[int, require_count]
ShiftLabels = Annotated[bool | None, require_bool]
IgnoreIndex = Annotated[int, _require_integer]
LabelsKey = Annotated[TargetKey, lambda _, key: require_target_key(key)]
Model = Annotated[Any, _require_model]


def checked(options: Any, given: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Return the value of each field of a dataclass whose annotation names a check, checked.

    ``where`` goes in front of a field's name in an error.
    """
    values = {}
    for option in fields(options):
        value = given.get(option.name, None if option.default is MISSING else option.default)
        for check in filter(callable, getattr(option.type, "__metadata__", ())):
            is_left_out = value is None and option.default is None
            values[option.name] = None if is_left_out else check(where + option.name, value)
    return values


@dataclass(eq=False, repr=False)
class Options:
    """The base of the option classes. It runs the checks that their annotations name."""

    key: ClassVar[str]
    section: ClassVar[str]

    def __post_init__(self) -> None:
        vars(self).update(checked(type(self), vars(self)))

    @classmethod
    def of(cls, source: "Options") -> Self:
        """Return a plain copy of these options, such as from an algorithm that inherits them."""
        return cls(**{name: getattr(source, name) for name in cls.names()})

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls)]


OptionsClass = TypeVar("OptionsClass", bound=type[Options])


@dataclass_transform(eq_default=False)
def options_for(key: str, section: str = "algorithms") -> Callable[[OptionsClass], OptionsClass]:
    """Make a dataclass of a YAML key's options, and list it in ``OPTIONS``."""

    def register(cls: Any) -> Any:
        cls = OPTIONS[key] = dataclass(cls, eq=False, repr=False)
        cls.key, cls.section, cls.__init__ = key, section, yaml_key(key)(cls.__init__)
        return cls

    return register


@options_for("loss_token_weighting")
class WeightingOptions(Options):
    """Which labels are targets, and how their losses are averaged.

    Args:
        reduction: ``token_mean``, ``sequence_mean`` or ``sequence_sum``; see ``reduce_loss``.
        shift_labels: Whether the model's loss shifts its labels. ``None`` asks the model.
        ignore_index: The label that marks a position as unscored.
        mask_document_boundaries: Drop each target that follows another document in its row.
        terms: What each named entry of the loss is a mean over: ``loss_generating`` (the default),
            ``total``, ``sequences``, a batch key that holds a mask, or a function from the batch
            to weights.
        target_key: Where the labels are: by default ``labels`` in a mapping, and 1 in a tuple.
        isolate_documents: Train the documents of a packed row as if each had a row of its own.
    """

    reduction: Annotated[str, partial(choose, allowed=REDUCTIONS)] = "token_mean"
    _: KW_ONLY
    shift_labels: ShiftLabels = None
    ignore_index: IgnoreIndex = IGNORE_INDEX
    mask_document_boundaries: Switch = False
    terms: Annotated[Any, _read_terms] = None
    target_key: LabelsKey = None
    isolate_documents: Switch = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.terms = self.terms or {}

    def over(self, entry: str) -> MeanOver | None:
        """Return what ``terms`` says that this entry of the loss is a mean over, if it names it."""
        if entry not in self.terms:
            return None
        return Unit(self.terms[entry]) if self.terms[entry] in NAMED_UNITS else CustomMask(entry)

    @property
    def custom_masks(self) -> list[CustomMask]:
        return [over for over in map(self.over, self.terms) if isinstance(over, CustomMask)]


@options_for("skip_masked_tokens")
class SkipOptions(Options):
    """Which stages of skipping may run, and how large a microbatch may be.

    Args:
        trim_padding: Group rows by length, and drop the rows and columns that nothing needs.
        sparse_logits: Run the LM head, the loss and the metrics on scored positions only.
        remove_padding: Run each microbatch as one row without padding. It needs both of the above.
        share_prefixes: In that row, run each prefix that examples have in common only once.
        chunk_logits: Compute the logits of a few targets at a time. It needs ``sparse_logits``.
        balance_ranks: Move examples between ranks to even out the work. It needs ``trim_padding``.
        keep_keys: Let a flat microbatch attend to the keys of another, so that a prefix is shared
            by a whole step and an example may be longer than a microbatch.
        max_positions: The most positions in one microbatch, in place of the trainer's size.
            ``auto`` chooses it from the memory that is free.
    """

    _: KW_ONLY
    trim_padding: Switch = True
    sparse_logits: Switch = True
    remove_padding: Switch = True
    share_prefixes: Switch = True
    chunk_logits: Switch = True
    balance_ranks: Switch = True
    keep_keys: Switch = True
    max_positions: Annotated[MaxPositions, _require_bound] = None

    @property
    def fixed_positions(self) -> int | None:
        """``max_positions``, if it is a number."""
        return None if self.max_positions == "auto" else self.max_positions

    @property
    def skips(self) -> bool:
        """Whether any stage is on. Each of the others needs one of these two."""
        return self.trim_padding or self.sparse_logits


#: One way to skip work. Each is a switch of ``SkipOptions``.
Stage = Literal[
    "trim_padding",
    "sparse_logits",
    "remove_padding",
    "share_prefixes",
    "chunk_logits",
    "balance_ranks",
    "keep_keys",
]
NO_SKIPPING = SkipOptions(trim_padding=False, sparse_logits=False)


@options_for("distillation")
class DistillationOptions(Options):
    """The teacher, and how the student is compared with it.

    Args:
        teacher: A ComposerModel, a Hugging Face model, or an llm-foundry model config. It is
            frozen, and stays out of the optimizer and the checkpoint.
        temperature: T, which softens both distributions.
        alpha: The weight of the teacher, from 0 to 1.
        divergence: ``forward_kl`` for KL(teacher ‖ student), ``reverse_kl`` or ``jensen_shannon``.
    """

    teacher: Model
    _: KW_ONLY
    temperature: Positive = 1.0
    alpha: Annotated[float, between(0, 1)] = 0.5
    divergence: Annotated[str, partial(choose, allowed=DIVERGENCES)] = "forward_kl"


@dataclass(eq=False, repr=False)
class ObjectiveOptions(Options):
    """The options of a key that chooses one of ``OBJECTIVES``."""

    objective: Any
    #: Whether the objective may be a function of the user's.
    takes_a_function: ClassVar[bool] = False

    def __post_init__(self) -> None:
        allowed = [name for name, (key, _) in OBJECTIVES.items() if key == self.key]
        if not (self.takes_a_function and (callable(self.objective) or ":" in str(self.objective))):
            allowed += ["module:function"] * self.takes_a_function
            self.objective = choose("objective", self.objective, allowed)
        #: The options that were left at None, of which some now hold their objective's default.
        self.unset = {name for name, value in vars(self).items() if value is None}
        for option in fields(self):
            for mark in getattr(option.type, "__metadata__", ()):
                if not isinstance(mark, OnlyFor):
                    continue
                if option.name not in self.unset and mark.objective != self.objective:
                    raise MaskingError(
                        f"{option.name} is for {mark.objective}, and not {self.objective}",
                        "leave it out",
                    )
                if option.name in self.unset and mark.objective == self.objective:
                    setattr(self, option.name, mark.default)
        super().__post_init__()


@options_for("preference_tuning")
class PreferenceOptions(ObjectiveOptions):
    """The options of the objectives over preferences.

    Args:
        objective: ``dpo``, ``kto``, ``ipo``, ``simpo``, or a loss per pair of your own: a function,
            or its name as ``module:function``.
        beta: What a log-ratio to the reference is multiplied by, to give a reward.
        reference: An llm-foundry model config, or a model. By default it is the model as the run
            first started, with whatever ``load_path`` or a pretrained adapter put in it.
        chosen_weight: The weight of the cross-entropy of the chosen or desirable answers.
        label_smoothing: The chance that a pair is the wrong way round.
        desirable_weight, undesirable_weight: The weight of each kind of answer.
        gamma: The margin by which SimPO wants a chosen answer's reward to lead.
    """

    takes_a_function = True

    _: KW_ONLY
    beta: Positive = 0.1
    reference: Model = None
    chosen_weight: Weight = 0.0
    label_smoothing: Annotated[float | None, between(0, 0.5), OnlyFor("dpo", 0.0)] = None
    desirable_weight: Annotated[float | None, between(0), OnlyFor("kto", 1.0)] = None
    undesirable_weight: Annotated[float | None, between(0), OnlyFor("kto", 1.0)] = None
    gamma: Annotated[float | None, between(0), OnlyFor("simpo", 0.5)] = None


@options_for("policy_optimization")
class PolicyOptions(ObjectiveOptions):
    """The options of PPO and GRPO.

    Args:
        objective: ``ppo`` or ``grpo``.
        reward: A function, or its name as ``module:function``. It gets the keywords ``prompts``,
            ``completions`` and every other column, each a list, and returns a list of numbers.
            A list of them is added up, and a mapping gives each a weight.
        reference: As for DPO. Without one, a ``kl_weight`` of 0 runs none.
        max_new_tokens, temperature: How completions are sampled, and scored.
        samples_per_prompt: The default is 8 for GRPO, and 1 for PPO.
        sampling_batch_size: How many completions a rank samples at once. The default is all.
        kl_weight: The weight of the KL penalty.
        clip_range: How far a probability ratio, or a value, may move and still be trained.
        steps_per_rollout: How many steps train on each sample, beside their own new ones.
        gamma, lam: The discount, and the decay of ``estimate_advantages``.
        value_weight, value_lr: The weight of the value loss, and the value head's learning rate.
        normalize_rewards: Divide PPO's rewards and KL penalty by the size of the rewards so far.
        completions_interval: Log a table of the samples every so many steps, and in evaluation.
        completions_file: A JSONL file that gets them too. Alone, it gets those of every step.
    """

    reward: Annotated[Any, _require_rewards]
    _: KW_ONLY
    reference: Model = None
    max_new_tokens: Count = 64
    temperature: Positive = 1.0
    samples_per_prompt: int | None = None
    sampling_batch_size: Annotated[int | None, require_count] = None
    kl_weight: Weight = 0.05
    clip_range: Weight = 0.2
    steps_per_rollout: Count = 1
    gamma: Annotated[float | None, between(0, 1), OnlyFor("ppo", 1.0)] = None
    lam: Annotated[float | None, between(0, 1), OnlyFor("ppo", 0.95)] = None
    value_weight: Annotated[float | None, between(0), OnlyFor("ppo", 0.1)] = None
    value_lr: Annotated[float | None, between(0), OnlyFor("ppo", 1e-3)] = None
    normalize_rewards: Annotated[bool | None, require_bool, OnlyFor("ppo", True)] = None
    completions_interval: Annotated[int | None, require_count] = None
    completions_file: Annotated[str | None, _require_local_path] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        default, fewest = (8, 2) if self.objective == "grpo" else (1, 1)
        samples = default if self.samples_per_prompt is None else self.samples_per_prompt
        self.samples_per_prompt = require_count("samples_per_prompt", samples, fewest)
        self.unset.discard("samples_per_prompt")


@dataclass
class StepOptions:
    """What the algorithms of a run give to the one step that they share."""

    weighting: WeightingOptions = field(default_factory=WeightingOptions)
    skipping: SkipOptions = NO_SKIPPING
    #: The run's Objective, and the objects that load its reference and its teacher.
    objective: Any = None
    reference: Any = None
    distillation: Any = None


@options_for("token_count_monitor", "callbacks")
class MonitorOptions(Options):
    """The mask rule of a run without any of the algorithms; see ``WeightingOptions``."""

    _: KW_ONLY
    shift_labels: ShiftLabels = None
    ignore_index: IgnoreIndex = IGNORE_INDEX
    target_key: LabelsKey = None


@options_for("model_export", "callbacks")
class ExportOptions(Options):
    """Where the trained model is saved for plain Transformers, and which one.

    Args:
        folder: A local folder. It gets ``model``, and under LoRA ``adapter`` too.
        keep: ``last``, or ``best`` for the one that scores best on the first evaluation loader.
        precision: ``float32``, ``bfloat16`` or ``float16``.
    """

    folder: Annotated[str, _require_local_path]
    _: KW_ONLY
    keep: Annotated[str, partial(choose, allowed=("last", "best"))] = "last"
    precision: Annotated[str, partial(choose, allowed=_DTYPES)] = "float32"


@options_for("run_summary", "loggers")
class SummaryOptions(Options):
    """The logger ``run_summary`` takes no options."""


@dataclass
class LoaderOptions(Options):
    """The options of ``masked_finetuning``. ``data/settings.py`` reads those under ``dataset``."""

    dataset: Mapping[str, Any]
    num_workers: Annotated[int, partial(require_count, low=0)] = 0
    drop_last: Switch = False
    pin_memory: bool = True
    prefetch_factor: int | None = 2
    persistent_workers: bool = True
    timeout: float = 0
    holdout: Switch = False


LoaderOptions.__init__ = yaml_key("masked_finetuning")(LoaderOptions.__init__)  # type: ignore[method-assign]
