"""Find the user's files, functions and templates. The last two may lie beside the config."""

import itertools
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.errors import MaskingError, describe_error, nearest, quote

_PLACES = "beside the config or in the working folder"
_NAME_A_FUNCTION = f"give module:function, for a module that is installed, {_PLACES}"
_config: ContextVar[Path | None] = ContextVar("config", default=None)


@contextmanager
def beside(config: Path | None) -> Iterator[None]:
    """Look in this config's folder too. None changes nothing."""
    token = _config.set(config.absolute() if config else _config.get())
    try:
        yield
    finally:
        _config.reset(token)


def require_exists(lead: str, name: Any, aside: str = "") -> None:
    """Refuse a path that does not exist, and name the nearest one that does."""
    path = Path(str(name)).expanduser()
    if os.path.exists(path):  # noqa: PTH110  # Unlike Path's, it takes a name that is too long.
        return
    folder = next(filter(os.path.isdir, path.parents))
    first, *rest = path.relative_to(folder).parts
    names = {entry.name.lower(): entry for entry in itertools.islice(folder.glob("*"), 10_000)}
    close = nearest(first, names, cutoff=0.7)
    cure = f"did you mean {str(Path(names[close], *rest))!r}?" if close else "mend the path"
    raise MaskingError(f"{lead} {str(name)!r}{aside or ', which'} does not exist", cure)


def import_function(what: str, name: Any) -> Callable[..., Any]:
    """Return the function that ``module:function`` names. ``what`` is its key, for errors."""
    require_module(what, name)
    try:
        with _importable():
            function = pkgutil.resolve_name(name)
    except Exception as error:
        raise MaskingError(
            f"cannot import the {what} {name!r} ({describe_error(error)})", _NAME_A_FUNCTION
        ) from error
    if not callable(function):
        raise MaskingError(f"the {what} {name!r} is not a function", _NAME_A_FUNCTION)
    return function


def require_module(what: str, name: Any) -> None:
    """Refuse a function's name whose module is nowhere. This imports nothing."""
    if not isinstance(name, str):
        raise MaskingError(f"{what} is {quote(name)}", _NAME_A_FUNCTION)
    package = name.partition(":")[0].partition(".")[0]
    with _importable():
        if package not in sys.modules and not (package and find_spec(package)):
            raise MaskingError(
                f"cannot import the {what} {name!r}, as there is no module {package!r}",
                _NAME_A_FUNCTION,
            )


def file_of_module(name: str) -> Path | None:
    """Return the file that defines ``module:function``, if it has one."""
    with _importable():
        spec = find_spec(name.partition(":")[0])
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def is_template(text: str) -> bool:
    """Tell a Jinja template from the path of one."""
    return "{{" in text or "{%" in text


def read_template(what: str, given: Any) -> str:
    """Return the chat template that ``given`` is, or that it is the path of."""
    if not isinstance(given, str):
        raise MaskingError(f"{what} is {quote(given)}", "give a template in quotes, or its path")
    if is_template(given):
        return given
    paths = (folder / Path(given).expanduser() for folder in _folders())
    try:
        path = next(filter(Path.is_file, paths))
        text = path.read_text(encoding="utf-8-sig")
    except (StopIteration, OSError) as error:
        raise MaskingError(
            f"{what} is {quote(given)}, which is neither a Jinja template nor a file that can be "
            f"read {_PLACES}",
            "mend the path",
        ) from (error if isinstance(error, OSError) else None)
    except UnicodeDecodeError:
        raise MaskingError(f"{what} {given!r} is not UTF-8 text", "save it as UTF-8") from None
    if not is_template(text) or path.suffix.lower() == ".json":
        raise MaskingError(f"{what} {given!r} is not a Jinja template", "save the template alone")
    return text


def _folders() -> list[Path]:
    config = _config.get()
    return [config.parent, Path.cwd()] if config else [Path.cwd()]


@contextmanager
def _importable() -> Iterator[None]:
    # Unlike `python script.py`, a command such as `llmfoundry` looks in neither folder.
    added = [folder for folder in dict.fromkeys(map(str, _folders())) if folder not in sys.path]
    sys.path += added
    invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def function_name(given: Any) -> str:
    """Return the name of a function, which may be given as ``module:function``."""
    return given if isinstance(given, str) else getattr(given, "__name__", "callable")
