"""`inspect` without llm-foundry."""

from typing import Any

import torch

from composer_masking.audit.inspect.inspection import Inspection
from composer_masking.audit.inspect.one_row import describe_row, find_row
from composer_masking.audit.yamls.devices import replace_gpu_settings
from composer_masking.audit.yamls.reading import loaders_in, remote_place
from composer_masking.data.settings import read_settings
from composer_masking.errors import describe_error
from composer_masking.hosts.transformers.training import loading
from composer_masking.models.driver import HuggingFaceDriver


def inspect_config(config: dict[str, Any], row: str | None = None, **flags: Any) -> Any:
    """Return the InspectReport of a config, or the RowReport of the row at this place."""
    config = loading.with_defaults(config)
    tokenizer, loaders = loading.build_tokenizer(config), loaders_in(config)
    if row is not None:
        sources = (
            (where, source)
            for where, loader in loaders.items()
            if flags["read_remote"] or not remote_place(loader)
            for source in read_settings(loader["dataset"]).sources
        )
        where, source, record = find_row(sources, row)
        return describe_row(where, loaders[where], source, record, tokenizer)
    driver, why_not = None, ""
    try:
        driver = HuggingFaceDriver(_without_weights(config, tokenizer))
    except Exception as error:
        why_not = describe_error(error)
    options = loading.read_options(config)
    return Inspection(config, tokenizer, driver, why_not, options, **flags).run()


def _without_weights(config: dict[str, Any], tokenizer: Any) -> Any:
    model = {**config["model"], "pretrained": False, "pretrained_lora_id_or_path": None}
    list(replace_gpu_settings(model, on_gpu=False))
    with torch.device("meta") as device:
        return loading.build_model({**config, "model": model}, tokenizer, device)
