"""A run's folder, and the guard against resuming another run's checkpoints."""

import glob
import hashlib
import itertools
import json
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from composer_masking.audit.yamls.reading import (
    TRAIN_LOADER,
    files_in,
    models_in,
    places_in,
    the_trainer,
)
from composer_masking.config import weighted_rewards
from composer_masking.data.settings import READING_VERSION, is_remote
from composer_masking.errors import MaskingError, require_format
from composer_masking.lookup import file_of_module, read_template

OUTPUT = Path("output")
LOG = "train.log"
PLOT = "losses.png"
CHECKPOINTS = "checkpoints"
#: Our part of a checkpoint of the Transformers Trainer, which also marks that as ours.
OUR_STATE = "composer_masking.pt"

FORMAT_VERSION = 2

_SETTINGS, _RECORD = "settings.json", "run.json"
START_ANOTHER = "give this run another run_name, or other folders"
_KEPT_CONFIG = "# This run's config with its overrides, as `composer-masking train` has kept it.\n"
#: Each digest of something that the config only names begins so.
CONTENT = "content of "

# These change how a step is computed or watched, and not what it trains. The run's record has the
# last one.
_MAY_CHANGE = (
    *("skip_masked_tokens", "max_lost", "check_rows", "init_device", "use_auth_token"),
    "reading_version",
)
_WEIGHTS = ("*.safetensors", "*.bin")


def slug(text: str) -> str:
    """Return a name that is safe in a path, a log key and YAML.

    >>> slug("My Chats (2).v1"), slug("???")
    ('my-chats-2-v1', 'data')
    """
    return "-".join(re.findall(r"\w+", text.lower()))[:40] or "data"


def numbered(name: str) -> Iterator[Path]:
    yield OUTPUT / name
    yield from (OUTPUT / f"{name}-{number}" for number in itertools.count(2))


@dataclass
class RunRecord:
    """What a resume has to know, besides the settings. Version 1 of a run's folder had none."""

    format_version: int = FORMAT_VERSION
    reading_version: int = READING_VERSION
    trainer: str = "composer"
    #: Whether a step has not been finite. The run may then go on at another learning rate.
    has_diverged: bool = False
    #: The digests of the model as it was built.
    model: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoints: Path) -> "RunRecord":
        if not (checkpoints / _RECORD).exists():
            return cls(reading_version=1) if (checkpoints / _SETTINGS).exists() else cls()
        values = json.loads((checkpoints / _RECORD).read_text())
        require_format(repr(str(checkpoints)), values["format_version"], FORMAT_VERSION)
        return cls(**values)

    def write(self, checkpoints: Path) -> None:
        (checkpoints / _RECORD).write_text(json.dumps(asdict(self), indent=1))


class Claim(NamedTuple):
    """The folder for a run's log and model, and whether the run goes on from a local checkpoint."""

    folder: Path
    is_resumed: bool
    #: Where its checkpoints are, if it resumes by itself from there.
    checkpoints: Path | None

    def require_same_model(self, digests: dict[str, str]) -> None:
        if self.checkpoints is not None:
            record = RunRecord.read(self.checkpoints)
            _require_no_change(self.checkpoints, _changed(record.model or digests, digests))
            self.note(model=digests)

    def note(self, **values: Any) -> None:
        """Change these fields of the run's record."""
        if self.checkpoints is not None:
            replace(RunRecord.read(self.checkpoints), **values).write(self.checkpoints)


@contextmanager
def claim_folder(config: Mapping[str, Any], name: str, keep: str) -> Iterator[Claim]:
    """Claim a run's folder, which no other run may use meanwhile.

    Where the config names none, that is one which nothing has been saved in, or one in which this
    very run was interrupted.
    """
    export = (config.get("callbacks") or {}).get("model_export")
    settings = digests_of_config(config, keep)
    saved_in = str(config.get("save_folder") or "").replace("{run_name}", name)
    folders: Iterable[Path]
    if export:
        folders = [Path(export["folder"]).expanduser()]
    elif saved_in and not is_remote(saved_in):
        folders = [Path(saved_in)]
    else:
        folders = (folder for folder in numbered(name) if _is_free(folder, settings))
    for folder in folders:
        lock = FileLock(folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        except OSError as error:
            raise MaskingError(f"cannot write to {str(folder)!r}: {error.strerror}") from error
        try:
            is_guarded = may_resume(config) and not is_remote(saved_in)
            checkpoints = Path(saved_in or folder / CHECKPOINTS)
            if is_guarded:
                dataset = config[TRAIN_LOADER].get("dataset") or {}
                _require_same_run(folder, checkpoints, settings, dataset.get("reading_version"))
            is_resumed = is_guarded and _has_checkpoint(checkpoints)
            yield Claim(folder, is_resumed, checkpoints if is_guarded else None)
        finally:
            lock.release()
        return
    raise MaskingError(f"another run is using {str(folder)!r}", START_ANOTHER)


def may_resume(config: Mapping[str, Any]) -> bool:
    starts_afresh = config.get("save_overwrite") or config.get("save_weights_only")
    return bool(config.get("autoresume", not starts_afresh))


def keep_config(folder: Path, text: str) -> None:
    """Save the config in the run's folder, under a name that no file of the user's has."""
    names = itertools.chain(["config.yaml"], (f"config-{n}.yaml" for n in itertools.count(2)))
    for path in (folder / name for name in names):
        if not path.exists() or path.read_bytes().startswith(_KEPT_CONFIG.encode()):
            path.write_text(_KEPT_CONFIG + text, encoding="utf-8")
            return


def remove_checkpoints(checkpoints: Path) -> None:
    """Remove what a trainer and this command have saved there, and the folder if that was all."""
    for path in checkpoints.glob("*"):
        is_composers = re.fullmatch(r"(ep\d+-ba\d+|latest)(-rank\d+\.pt)?", path.name)
        is_a_checkpoint = is_composers or (path / OUR_STATE).exists()
        if is_a_checkpoint and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif is_a_checkpoint or path.name in (_SETTINGS, _RECORD):
            path.unlink()
    with suppress(OSError):
        checkpoints.rmdir()


def _is_free(folder: Path, settings: dict[str, str]) -> bool:
    if _has_checkpoint(checkpoints := folder / CHECKPOINTS):
        return (checkpoints / _SETTINGS).exists() and not _changed_settings(checkpoints, settings)
    is_ours = (folder / ".lock").exists() or (folder / LOG).exists()
    return not folder.exists() or (is_ours and not (folder / "model").exists())


def _has_checkpoint(checkpoints: Path) -> bool:
    return any(path.is_symlink() for path in checkpoints.glob("*"))  # The latest is linked.


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [key for key in {**now, **before} if before.get(key) != now.get(key)]


def _changed_settings(checkpoints: Path, settings: dict[str, str]) -> list[str]:
    before, record = json.loads((checkpoints / _SETTINGS).read_text()), RunRecord.read(checkpoints)
    return [
        key
        for key in _changed(before, settings)
        # Version 1 kept no such digests. Where a name has changed, another key shows that.
        if not (key.startswith(CONTENT) and not (key in before and key in settings))
        and not (key == "optimizer.lr" and record.has_diverged)
    ]


def _require_no_change(checkpoints: Path, changed: list[str]) -> None:
    if changed:
        raise MaskingError(
            f"{str(checkpoints)!r} holds a run with another {changed[0]}",
            f"{START_ANOTHER}, or remove {_SETTINGS} there to resume it all the same",
        )


def _require_same_run(
    folder: Path, checkpoints: Path, settings: dict[str, str], reading_version: int | None
) -> None:
    record, is_resumed = RunRecord.read(checkpoints), _has_checkpoint(checkpoints)
    if (folder / "model").exists() and not (is_resumed or record.has_diverged):
        raise MaskingError(
            f"a new run would replace {str(folder / 'model')!r}",
            f"{START_ANOTHER}, or remove that",
        )
    if not is_resumed:
        version = reading_version or READING_VERSION
        record = RunRecord(FORMAT_VERSION, version, the_trainer(), record.has_diverged)
    elif record.trainer != the_trainer():
        stack = "with" if record.trainer == "composer" else "without"
        raise MaskingError(
            f"{str(checkpoints)!r} holds a run of another trainer, {record.trainer}",
            f"resume it in an environment {stack} llm-foundry, or {START_ANOTHER}",
        )
    elif (checkpoints / _SETTINGS).exists():
        # A checkpoint would silently win over a new model or learning rate, and skip new rows.
        _require_no_change(checkpoints, _changed_settings(checkpoints, settings))
    else:
        record.model = {}
    checkpoints.mkdir(parents=True, exist_ok=True)
    record.write(checkpoints)
    (checkpoints / _SETTINGS).write_text(json.dumps(settings, indent=1))


def digests_of_config(config: Mapping[str, Any], keep: str) -> dict[str, str]:
    """Return a digest of each setting, and of each file that one names. A value may be a secret."""
    dataset = config[TRAIN_LOADER].get("dataset") or {}
    keys = ("model", "tokenizer", "algorithms", "optimizer", "global_train_batch_size", "seed")
    settings = {key: config.get(key) for key in keys}
    settings |= {f"{TRAIN_LOADER}.dataset": dataset, "choice of --best": keep}
    digests = {key: _digest(repr(value)) for key, value in _leaves(settings)}
    for pattern in (name for place in places_in(dataset) for name in files_in(place)):
        paths = [pattern] if Path(pattern).is_file() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        for path in filter(Path.is_file, map(Path, paths)):
            digests[f"version of {str(path)!r}"] = _digest_of_file(path)
    for what, files in _other_files(config):
        digests[CONTENT + what] = _digest(repr(sorted(map(_digest_of_file, files))))
    if template := dataset.get("chat_template"):
        digests[f"{CONTENT}the chat template"] = _digest(read_template("chat_template", template))
    return digests


def digests_of_model(model: Any) -> dict[str, str]:
    """Return digests of a model as it was built, from whichever folder or revision."""
    import torch

    checksum = 0
    for name, parameter in model.named_parameters():
        if "lora_" not in name and not parameter.is_meta:  # A checkpoint holds the adapter.
            values = parameter.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = zlib.crc32(values.numpy(), checksum)
    digests = {f"{CONTENT}the model's starting weights": f"{checksum:08x}"}
    if (tokenizer := getattr(model, "tokenizer", None)) is not None:
        described = sorted(tokenizer.get_vocab().items()), tokenizer.eos_token
        digests[f"{CONTENT}the tokenizer"] = _digest(repr(described))
        digests[f"{CONTENT}the tokenizer's chat template"] = _digest(repr(tokenizer.chat_template))
    return digests


def _other_files(config: Mapping[str, Any]) -> Iterator[tuple[str, list[Path]]]:
    """Yield the user's code and frozen models, and the files that each consists of."""
    dataset, functions = config[TRAIN_LOADER].get("dataset") or {}, list[tuple[str, Any]]()
    functions += [("preprocessing_fn", each.get("preprocessing_fn")) for each in places_in(dataset)]
    for arguments in filter(None, (config.get("algorithms") or {}).values()):
        functions += [("reward", each) for each, _ in weighted_rewards(arguments.get("reward", []))]
        functions.append(("objective", arguments.get("objective")))
    for role, name in functions:
        if isinstance(name, str) and ":" in name and (path := file_of_module(name)):
            yield f"the {role} {name}", [path]
    for where, model in models_in(config):
        folder = Path(str(model.get("pretrained_model_name_or_path"))).expanduser()
        if folder.is_dir():
            # The trained model's weights are compared once they have been loaded.
            patterns = ["config.json", *(() if where == "model" else _WEIGHTS)]
            yield f"the files of {where}", [path for each in patterns for path in folder.glob(each)]


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in _MAY_CHANGE or value is None:
            continue
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
