"""Write a model for plain Transformers, prove that it loads, and put it in its place."""

import copy
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers.utils import cached_file

from composer_masking.errors import MaskingError
from composer_masking.models.facts import ModelFacts
from composer_masking.models.misreading import refusing_missing_weights
from composer_masking.models.records import text_config_of
from composer_masking.plan.dataset_info import DatasetInfo

#: The folders of an export.
PARTS = ("model", "adapter")
_PROCESSOR_FILES = [
    f"{name}_config.json" for name in ("processor", "preprocessor", "video_preprocessor")
]
# An earlier export's weights may have been cut into other files than this one's.
_WEIGHTS = re.compile(
    r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|adapter_config\.json"
)


def write_parts(
    model: Any, tokenizer: Any, dataset_info: DatasetInfo | None, dtype: torch.dtype, folder: Path
) -> None:
    """Save a copy of the trained model with its tokenizer, and any adapter beside it."""
    end_token = dataset_info.end_token if dataset_info else None
    generation_config = copy.deepcopy(model.generation_config)
    if hasattr(model, "peft_config"):
        model.save_pretrained(folder / "adapter")
        model = _merged(model)
    model.generation_config = generation_config
    for config in (model.config, text_config_of(model.config), generation_config):
        config.use_cache = True  # A trainer turns it off.
        _stop_at(end_token, config)
    if getattr(text_config_of(model.config), "output_router_logits", False):
        text_config_of(model.config).output_router_logits = False  # `generate` may fail with it.
    generation_config._from_model_config = False
    model.to(dtype).save_pretrained(folder / "model")
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)
        if dataset_info and dataset_info.chat_template:
            tokenizer.chat_template = dataset_info.chat_template
        if end_token is not None:
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end_token)
    for part in list(folder.iterdir()):
        for settings in filter(None, [generation_config, tokenizer]):
            settings.save_pretrained(part)
    if text_config_of(model.config) is not model.config:
        _copy_the_processor(model.config.name_or_path, folder / "model")


def _copy_the_processor(source: str, folder: Path) -> None:
    # Loading it would need the libraries for images, which a run on text does without.
    has_template = (folder / "chat_template.jinja").exists()
    for name in (*_PROCESSOR_FILES, *["chat_template.json"] * (not has_template)):
        with suppress(OSError):
            shutil.copyfile(cached_file(source, name), folder / name)


def losses_of(logits: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Return the cross-entropy of each next token of a probe."""
    tokens = batch["input_ids"][0, 1:, None].to(logits.device)
    return -logits[0, :-1].float().log_softmax(1).gather(1, tokens)[:, 0].cpu()


@torch.no_grad()
def require_the_same_model(
    trained: ModelFacts, folder: Path, probe: dict[str, Tensor], losses: Tensor, tolerance: float
) -> None:
    """Load a saved model again. It must give the trained model's losses, and generate."""
    with refusing_missing_weights():
        # Flash attention needs a GPU. SDPA and eager attention differ where there is a soft-cap.
        attention = "sdpa" if trained.config._attn_implementation == "sdpa" else "eager"
        model = cast(Any, trained.cls).from_pretrained(folder, attn_implementation=attention)
    saved_losses = losses_of(model.float().eval()(**probe).logits, probe)
    error = float((saved_losses - losses).norm() / losses.norm())
    if not error <= tolerance:
        raise MaskingError(
            f"the saved model's losses are {error:.1%} off the trained one's, so it has replaced "
            "nothing",
            "the run's checkpoint has the weights",
        )
    tokens = probe["input_ids"]
    model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=2)


def move_into_place(staging: Path, folder: Path) -> None:
    """Replace an earlier export file by file. Whatever else is beside it stays where it is."""
    for name in PARTS:
        old, new = folder / name, {path.name: path for path in (staging / name).glob("*")}
        if (old / "README.md").exists():
            new.pop("README.md", None)  # PEFT's is a form, which the user may have filled in.
        for path in new.values():
            old.mkdir(exist_ok=True)
            path.replace(old / path.name)
        for path in old.glob("*"):
            if path.name not in new and _WEIGHTS.fullmatch(path.name):
                path.unlink()


def _merged(model: Any) -> Any:
    # Unlike the default, a safe merge leaves alone the tensors that the trained model shares.
    merged = model.merge_and_unload(safe_merge=True)
    inputs, outputs = merged.get_input_embeddings().weight, merged.get_output_embeddings().weight
    if not inputs.equal(outputs):  # An adapter on one of them has parted them.
        merged.config.tie_word_embeddings = False
    return merged


def _stop_at(end_token: int | None, config: Any) -> None:
    stops = getattr(config, "eos_token_id", end_token)  # A multimodal config may leave it out.
    stops = stops if isinstance(stops, list) else [stops]
    if end_token is not None and end_token not in stops:
        config.eos_token_id = [*(stop for stop in stops if stop is not None), end_token]
