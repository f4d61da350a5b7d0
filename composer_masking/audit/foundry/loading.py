"""Build a config's tokenizer and train loader, without touching a remote store or its cache."""

import copy
import glob
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from composer import DataSpec

from composer_masking.errors import MaskingError


def build_tokenizer(config: dict[str, Any]) -> Any:
    from llmfoundry.utils import builders

    return builders.build_tokenizer(
        config["tokenizer"]["name"], config["tokenizer"].get("kwargs") or {}
    )


def build_loader(
    config: dict[str, Any], tokenizer: Any, rows: int, scratch: Path, *, read_remote: bool
) -> DataSpec:
    """One process reads the data, and streamed shards are copied to ``scratch``."""
    import datasets
    from llmfoundry.data.dataloader import build_dataloader

    datasets.disable_progress_bars()
    loader = copy.deepcopy(config["train_loader"])
    if loader["name"] in ("finetuning", "text"):
        loader.update(
            num_workers=0, prefetch_factor=None, persistent_workers=False, pin_memory=False
        )
    dataset = loader.get("dataset") or {}
    sources = [dataset, *(dataset.get("streams") or {}).values()]
    for number, source in enumerate(sources):
        if source.get("remote"):
            source["local"] = str(scratch / f"stream{number}")
    places = [
        *(source.get("remote") for source in sources),
        dataset.get("hf_name"),
        *_data_files(dataset),
    ]
    for place in places:
        if not read_remote and ("://" in str(place) or str(place).startswith("dbfs:")):
            raise MaskingError(
                f"the train loader reads {place}, and no remote store is touched unless you ask; "
                "add --read-remote-data, or override the loader to read a local copy"
            )
    try:
        return build_dataloader(loader, tokenizer, rows)
    except Exception:
        # llm-foundry and Arrow say what is wrong with a line, but not which line it is.
        for pattern in _data_files(dataset):
            for name in glob.glob(pattern) if not Path(pattern).exists() else [pattern]:  # noqa: PTH207
                _require_sound_lines(Path(name), tokenizer, dataset)
        raise


def _data_files(dataset: Mapping[str, Any]) -> Iterator[str]:
    pending = [(dataset.get("hf_kwargs") or {}).get("data_files")]
    folder = Path(str(dataset.get("hf_name")))
    if pending == [None] and folder.is_dir():
        pending = [str(each) for each in sorted(folder.glob("*.jsonl"))]
    while pending:
        value = pending.pop(0)
        if isinstance(value, str):
            yield value
        elif value:
            pending += value.values() if isinstance(value, Mapping) else value


def _require_sound_lines(path: Path, tokenizer: Any, dataset: Mapping[str, Any]) -> None:
    from llmfoundry.data.finetuning.tasks import tokenize_formatted_example

    is_json = path.suffix.lower() in (".jsonl", ".json") or dataset.get("hf_name") == "json"
    if not (is_json and path.is_file()):
        return
    first_keys = None
    with path.open("rb") as file:
        for number, raw in enumerate(file, start=1):
            where = f"{path}, line {number}"
            try:
                line = raw.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError as error:
                raise MaskingError(f"{where} is not UTF-8 text; save the file as UTF-8") from error
            if not line.strip():
                continue
            if first_keys is None and line.lstrip().startswith("[") and path.suffix == ".json":
                return  # One JSON array, which has no lines to blame.
            try:
                example = json.loads(line)
            except json.JSONDecodeError as error:
                raise MaskingError(
                    f"{where}, column {error.pos + 1} is not valid JSON ({error.msg}); "
                    "put one complete object on each line"
                ) from error
            if not isinstance(example, dict):
                raise MaskingError(f"{where} is not a JSON object; put one example on each line")
            first_keys = first_keys or sorted(example)
            if dataset.get("preprocessing_fn"):
                continue
            try:
                tokenize_formatted_example(example, tokenizer)
            except Exception as error:
                raise MaskingError(f"{where}: {error}") from error
            if sorted(example) != first_keys:
                raise MaskingError(
                    f"{where} has the keys {sorted(example)} but the first line has {first_keys}; "
                    "give every line the same keys"
                )
    if first_keys is None:
        raise MaskingError(f"{path} is empty; put one example on each line")
