"""Digests of all that a resumed run must share with the one that saved its checkpoint."""

import glob
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from composer_masking.audit.yamls.reading import TRAIN_LOADER, files_in, models_in, places_in
from composer_masking.config import weighted_rewards
from composer_masking.lookup import file_of_module, read_template

#: Each digest of something that the config only names begins so.
CONTENT = "content of "

# These change how a step is computed or watched, and not what it trains. The run's record has the
# last one.
_MAY_CHANGE = (
    *("skip_masked_tokens", "max_lost", "check_rows", "init_device", "use_auth_token"),
    "reading_version",
)
_WEIGHTS = ("*.safetensors", "*.bin")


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
    """Return digests of a ComposerModel as it was built, from whichever folder or revision."""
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
