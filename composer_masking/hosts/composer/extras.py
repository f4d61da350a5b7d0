"""The loader's two extras: Composer's remote stores, and llm-foundry's registered preprocessors."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from composer.utils import dist, get_file
from datasets.fingerprint import Hasher
from filelock import FileLock

from composer_masking.data.settings import FILE_TYPES
from composer_masking.distributed import from_every_rank
from composer_masking.errors import MaskingError, describe_error


def download(address: str, split: str, cache: Path) -> tuple[str, str]:
    """Fetch a split once for each machine, and return its local file and its address.

    llm-foundry's own download hangs if it fails.
    """
    folder = cache / "downloads" / Hasher.hash([address, split, dist.get_node_rank()])
    lock, is_leader = FileLock(folder.with_suffix(".lock")), dist.get_local_rank() == 0

    def fetch() -> tuple[str, str]:
        folder.mkdir(exist_ok=True)
        for extension in FILE_TYPES:
            name, remote = f"rows{extension}", f"{address.rstrip('/')}/{split}{extension}"
            try:
                with suppress(FileNotFoundError):
                    get_file(remote, str(folder / name), overwrite=True, progress_bar=False)
                    return name, remote
            except Exception as error:
                raise MaskingError(f"cannot download {remote}: {describe_error(error)}") from error
        raise MaskingError(
            f"{address} has no file for the split {split!r}",
            f"name it {split} and one of {', '.join(FILE_TYPES)}",
        )

    def fetch_or_wait() -> tuple[str, str] | None:
        # The others wait on the lock, as a collective would time out on a large file.
        with held if is_leader else lock:
            return fetch() if is_leader or not dist.is_initialized() else None

    def take_the_lock() -> None:
        if is_leader:
            held.enter_context(lock)

    with ExitStack() as held:
        from_every_rank(take_the_lock)
        name, remote = next(filter(None, from_every_rank(fetch_or_wait)))
    return str(folder / name), remote


def registered_preprocessor(name: str) -> Callable[[dict[str, Any]], Any] | None:
    """Return llm-foundry's function for one of a few of the hub's data sets."""
    from llmfoundry.data.finetuning.tasks import dataset_constructor

    return dataset_constructor.get_preprocessing_fn_from_str(None, name)
