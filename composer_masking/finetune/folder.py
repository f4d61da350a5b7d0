"""A run's folder, and the guard against resuming another run's checkpoints."""

import glob
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from composer_masking.audit.foundry.config import TRAIN_LOADER, files_in, places_in
from composer_masking.data.settings import is_remote
from composer_masking.errors import MaskingError

OUTPUT = Path("output")
LOG = "train.log"
CHECKPOINTS = "checkpoints"

_SETTINGS = "settings.json"
_START_ANOTHER = "give this run another run_name, or other folders"
# These change how a step is computed or watched, and not what it trains.
_MAY_CHANGE = ("skip_masked_tokens", "max_lost", "check_rows", "init_device", "use_auth_token")


def slug(text: str) -> str:
    """Return a name that is safe in a path, a log key and YAML.

    >>> slug("My Chats (2).v1"), slug("???")
    ('my-chats-2-v1', 'data')
    """
    return "-".join(re.findall(r"\w+", text.lower()))[:40] or "data"


def numbered(name: str) -> Iterator[Path]:
    yield OUTPUT / name
    yield from (OUTPUT / f"{name}-{number}" for number in itertools.count(2))


class Claim(NamedTuple):
    """The folder for a run's log and model, and whether the run goes on from a local checkpoint."""

    folder: Path
    is_resumed: bool


@contextmanager
def claim_folder(config: Mapping[str, Any], name: str, keep: str) -> Iterator[Claim]:
    """Claim a run's folder, which no other run may use meanwhile.

    Where the config names none, that is one which nothing has been saved in, or one in which this
    very run was interrupted.
    """
    export, settings = (config.get("callbacks") or {}).get("model_export"), _digests(config, keep)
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
                _require_same_run(folder, checkpoints, settings)
            yield Claim(folder, is_guarded and _has_checkpoint(checkpoints))
        finally:
            lock.release()
        return
    raise MaskingError(f"another run is using {str(folder)!r}; {_START_ANOTHER}")


def may_resume(config: Mapping[str, Any]) -> bool:
    starts_afresh = config.get("save_overwrite") or config.get("save_weights_only")
    return bool(config.get("autoresume", not starts_afresh))


def _is_free(folder: Path, settings: dict[str, str]) -> bool:
    if _has_checkpoint(folder / CHECKPOINTS):
        return _recorded(folder / CHECKPOINTS) == settings
    is_ours = (folder / ".lock").exists() or (folder / LOG).exists()
    return not folder.exists() or (is_ours and not (folder / "model").exists())


def _has_checkpoint(checkpoints: Path) -> bool:
    return any(path.is_symlink() for path in checkpoints.glob("*"))  # Composer links the latest.


def _recorded(checkpoints: Path) -> dict[str, str] | None:
    path = checkpoints / _SETTINGS
    return json.loads(path.read_text()) if path.exists() else None


def _require_same_run(folder: Path, checkpoints: Path, settings: dict[str, str]) -> None:
    if (folder / "model").exists() and not _has_checkpoint(checkpoints):
        raise MaskingError(
            f"a new run would replace {str(folder / 'model')!r}; {_START_ANOTHER}, or remove that"
        )
    # A checkpoint would silently win over a new model or learning rate, and skip new rows.
    before = (_has_checkpoint(checkpoints) and _recorded(checkpoints)) or settings
    for key in {**settings, **before}:
        if before.get(key) != settings.get(key):
            raise MaskingError(
                f"{str(checkpoints)!r} holds a run with another {key}; {_START_ANOTHER}, or remove "
                f"{_SETTINGS} there to resume it all the same"
            )
    checkpoints.mkdir(parents=True, exist_ok=True)
    (checkpoints / _SETTINGS).write_text(json.dumps(settings, indent=1))


def _digests(config: Mapping[str, Any], keep: str) -> dict[str, str]:
    """Return a digest of each setting that a resumed run must share. A value may be a secret."""
    dataset = config[TRAIN_LOADER].get("dataset") or {}
    keys = ("model", "tokenizer", "algorithms", "optimizer", "global_train_batch_size", "seed")
    settings = {key: config.get(key) for key in keys}
    settings |= {f"{TRAIN_LOADER}.dataset": dataset, "choice of --best": keep}
    digests = {key: hashlib.sha256(repr(value).encode()) for key, value in _leaves(settings)}
    for pattern in (name for place in places_in(dataset) for name in files_in(place)):
        paths = [pattern] if Path(pattern).is_file() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        for path in filter(Path.is_file, map(Path, paths)):
            with path.open("rb") as file:
                digests[f"version of {str(path)!r}"] = hashlib.file_digest(file, "sha256")
    return {key: digest.hexdigest()[:16] for key, digest in digests.items()}


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in _MAY_CHANGE or value is None:
            continue
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
