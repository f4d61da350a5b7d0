"""Fetch a split's file from a remote store, once for each machine. It needs Composer's stores."""

from contextlib import ExitStack, suppress
from pathlib import Path

from composer.utils import dist, get_file
from datasets.fingerprint import Hasher
from filelock import FileLock

from composer_masking.data.settings import FILE_TYPES
from composer_masking.distributed import from_every_rank
from composer_masking.errors import MaskingError, describe_error


def download(address: str, split: str, cache: Path) -> tuple[str, str]:
    """Return the split's local file and its address. llm-foundry's download hangs if it fails."""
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
