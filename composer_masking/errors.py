"""The library's errors and warnings, and the checks of what a user may have mistyped."""

import difflib
import functools
import inspect
import math
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: The cure where llm-foundry's pins keep a model out.
FOR_LATER_MODELS = (
    "run pip install './core[train]' in an environment without llm-foundry, which gives the same "
    "commands on the newest Transformers"
)
_TO_INSTALL = {
    "composer": "composer-masking in place of composer-masking-core",
    "streaming": "mosaicml-streaming",
    "llmfoundry": "composer-masking with its 'foundry' extra",
}
# What Transformers, TRL, axolotl and LLaMA-Factory call our keys.
_SYNONYMS = {
    "lr": "learning_rate",
    "max_duration": "epochs num_epochs num_train_epochs max_steps steps",
    "max_seq_len": "max_length max_seq_length sequence_len cutoff_len block_size",
    "global_train_batch_size": "batch_size gradient_accumulation_steps",
    "device_train_microbatch_size": "micro_batch_size per_device_train_batch_size",
    "device_eval_batch_size": "eval_batch_size per_device_eval_batch_size",
    "t_warmup": "warmup warmup_steps warmup_ratio",
    "precision": "bf16 fp16 dtype",
    "save_folder": "output_dir",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "autoresume": "resume resume_from_checkpoint",
    "pretrained_model_name_or_path": "base_model model_name model_name_or_path",
    "r": "rank lora_r lora_rank",
    "validation_fraction": "val_set_size val_size test_size validation_split validation_size "
    "eval_size split_dataset_ratio validation_split_percentage",
    "data_files": "path data data_path train_file",
    "chat_template": "template chat_template_jinja chat_template_path",
    "target_prompts": "train_on_inputs train_on_prompt",
}
_LONGEST_LIST = 160  # Characters.
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


class MaskingError(ValueError):
    """Input or configuration that cannot be trained on exactly: the problem, and any cure.

    >>> print(MaskingError("weight is -1", "use a number from 0").at("line 3"))
    line 3: weight is -1; use a number from 0
    """

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(problem, cure)
        self.problem, self.cure = problem, cure

    def __str__(self) -> str:
        return f"{self.problem}; {self.cure}" if self.cure else self.problem

    @staticmethod
    def of(error: BaseException) -> "MaskingError":
        """Return any error as a plain one of ours, which another process can be sent and raise."""
        if isinstance(error, MaskingError):
            return MaskingError(error.problem, error.cure)
        return MaskingError(describe_error(error))

    def at(self, where: str) -> "MaskingError":
        """Return this error with its place in front."""
        return type(self)(f"{where}: {self.problem}", self.cure)


class NeedsSetting(MaskingError):
    """Data that needs a key of the loader's ``dataset``, which the cure names."""


class NotFinite(MaskingError):
    """A step's loss or gradient has NaN or infinity, or so have the model's logits."""

    #: Whether no row explains it, so that the weights themselves are likely to be ruined.
    blames_the_weights = True


class BadArgument(MaskingError, TypeError):
    """A wrong argument. It is also the TypeError that Python would have raised."""


class MaskingWarning(UserWarning):
    """A warning of this library: the problem, any cure, and any YAML key that it is about."""

    def __init__(self, problem: str, cure: str = "", key: str = "") -> None:
        super().__init__(f"{problem}; {cure}" if cure else problem)
        self.problem, self.cure, self.key = problem, cure, key


def warn(problem: str, cure: str = "", *, key: str = "") -> None:
    warnings.warn(MaskingWarning(problem, cure, key), stacklevel=3)


class WarnOnce:
    """Gives each warning once. With a ``topic``, only the first warning on it is given."""

    def __init__(self, *, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._told: set[str] = set()

    def __call__(self, problem: str, cure: str = "", *, key: str = "", topic: str = "") -> None:
        if not self._is_quiet and (topic or problem) not in self._told:
            self._told.add(topic or problem)
            warn(problem, cure, key=key)


@contextmanager
def errors_from(where: str) -> Iterator[None]:
    """Say which part of the config another library's error is about."""
    try:
        yield
    except MaskingError:
        raise
    except Exception as error:
        raise MaskingError(f"{where}: {describe_error(error)}") from error


@contextmanager
def naming_what_to_install(name: str) -> Iterator[None]:
    """Hold this around the imports of a name that needs a package which may be absent."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _TO_INSTALL:
            raise
        message = f"{name} needs {package}, which is not installed; install {_TO_INSTALL[package]}"
        raise ModuleNotFoundError(message, name=package) from None


def quote(value: object) -> str:
    """Return a value from a user's data, shortened, and with any control character spelt out."""
    return _SHORT.repr(value)


def nearest(word: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(str(word).lower(), list(known), 1, cutoff)), None)


def hint(word: object, known: Iterable[str]) -> str:
    """Name the known key that was probably meant, by its spelling or by another trainer's word.

    >>> hint("bta", ["alpha", "beta"]), hint("learning_rate", ["seed", "optimizer.lr"])
    ("did you mean 'beta'?", "did you mean 'optimizer.lr'?")
    """
    known = sorted(known)
    if close := synonym(word, known) or nearest(word, known):
        return f"did you mean {close!r}?"
    if len(", ".join(known)) > _LONGEST_LIST:
        return f"the nearest is {nearest(word, known, cutoff=0)!r}"
    return f"use one of {', '.join(known)}" if known else "leave it out"


def synonym(word: object, known: Iterable[str]) -> str | None:
    """Return the first known key, perhaps a dotted one, that ends in our word for ``word``."""
    word = str(word).lower()
    meant = [word, *(name for name, others in _SYNONYMS.items() if word in others.split())]
    return next((key for key in known if key.rpartition(".")[2] in meant), None)


def require_known(where: str, given: Iterable[Any], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise BadArgument(f"{where} has no argument {name!r}", hint(name, known))


def yaml_key(key: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make what builds this key answer a misspelt argument with the nearest right one."""

    def decorate(build: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            require_known(key, kwargs, signature.parameters.keys() - {"self"})
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise BadArgument(f"{key}: {error}") from None
            return build(*args, **kwargs)

        return checked

    return decorate


def choose(name: str, value: object, allowed: Sequence[str]) -> str:
    """Return the allowed spelling of ``value``, whatever its letter case."""
    if isinstance(value, str) and value.strip().lower() in allowed:
        return value.strip().lower()
    raise MaskingError(f"{name} is {value!r}", f"use one of {', '.join(map(repr, allowed))}")


def require_bool(name: str, value: object) -> bool:
    """Refuse anything but a real boolean: the quoted YAML string 'false' would count as true."""
    if not isinstance(value, bool):
        raise MaskingError(f"{name} is {value!r}", "use true or false, without quotes")
    return value


def require_number(name: str, value: object, low: float, high: float) -> float:
    """Refuse anything but a number in the closed range from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise MaskingError(f"{name} is {quote(value)}", f"use a number from {low:g} to {high:g}")
    return float(value)


def require_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise MaskingError(f"{name} is {value!r}", "use a positive number, such as 2.0")
    return value


def require_count(name: str, value: object, low: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < low:
        kind = "a positive whole number" if low == 1 else f"a whole number from {low}"
        raise MaskingError(f"{name} is {value!r}", f"use {kind}, without quotes")
    return value


def require_format(what: str, version: object, newest: int) -> None:
    """Refuse stored data that a later release has written."""
    if version not in range(1, newest + 1):
        raise MaskingError(
            f"{what} has format version {version}, and this release reads up to {newest}",
            "upgrade composer-masking",
        )


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "row"), counted(1200, "batch", "batches")
    ('1 row', '1,200 batches')
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def describe_error(error: BaseException) -> str:
    """Return a few lines for a person: ours as they are, others with their type and their cause."""
    if isinstance(error, MaskingError):
        return str(error)
    lines = f"{type(error).__name__}: {error}".strip().splitlines()[:6]
    if error.__cause__ is not None and str(error.__cause__) not in str(error):
        lines += f"caused by: {error.__cause__}".splitlines()[:2]
    return "\n".join(lines)
