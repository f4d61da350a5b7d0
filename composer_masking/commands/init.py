"""`composer-masking init`: look at a model and some files, and write a config for them."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from composer_masking.audit.yamls.precheck import require_model_exists
from composer_masking.audit.yamls.reading import read_overrides, require_foundry
from composer_masking.data.settings import DATASET_KEYS, MAX_LOST, MAX_SOURCES, read_settings
from composer_masking.errors import MaskingError, NeedsSetting, counted, require_known
from composer_masking.lookup import require_exists
from composer_masking.train.folder import slug

if TYPE_CHECKING:
    from composer_masking.train.recipe import Recipe

_CHOSEN_BY_ARGUMENTS = {"data_files", "sources", "streams", "hf_name", "local", "remote", "holdout"}


def write_config(
    model_name: str, paths: Sequence[Path], *, uses_lora: bool, settings: Sequence[str]
) -> tuple[str, list[str]]:
    """Return a config's YAML, and the lines that say what was found."""
    require_foundry()
    require_model_exists("MODEL", model_name)
    if (folder := Path(model_name).expanduser()).exists():
        model_name = str(folder.absolute())
    overrides = read_overrides(settings)
    require_known("--set", overrides, DATASET_KEYS - _CHOSEN_BY_ARGUMENTS)
    if "${" in model_name or "${" in str(overrides):
        raise MaskingError("llm-foundry would read ${ as a variable", "use a name without it")
    dataset = {**_sources(paths), **overrides}
    read_settings({"max_seq_len": 1, **dataset}, "--set")

    from composer_masking.train.recipe import Recipe
    from composer_masking.train.survey import Machine, Model, needs_a_template, survey_data

    model = Model.named(model_name)
    if model.is_seq2seq:
        if uses_lora:
            raise MaskingError("llm-foundry has LoRA only for causal models", "leave --lora out")
        dataset["decoder_only_format"] = False
    splits = not model.is_seq2seq and dataset.get("target_prompts", "none") == "none"
    dataset.setdefault("too_long", "split" if splits else "truncate")
    try:
        if "as_chat" not in dataset and needs_a_template(model, dataset):
            dataset["as_chat"] = True
        files, limit = survey_data(model, dataset)
    except NeedsSetting as error:
        how = "Give init such a key as in --set preprocessing_fn.prompt=question"
        raise MaskingError(f"{error}\n{how}") from error
    recipe = Recipe(model, files, Machine.here(), dataset, limit, slug(paths[0].stem), uses_lora)
    return recipe.to_yaml(), list(_findings(recipe, paths))


def _sources(paths: Sequence[Path]) -> Mapping[str, Any]:
    if len(paths) > MAX_SOURCES:
        raise MaskingError(f"{len(paths)} files are over the limit of {MAX_SOURCES}", "join some")
    sources: dict[str, str] = {}
    for at, path in enumerate(paths):
        require_exists("DATA names", path)
        if not path.expanduser().is_file():
            raise MaskingError(
                f"{str(path)!r} is not a file", "name each JSONL, CSV or Parquet file"
            )
        if any(path.expanduser().samefile(other.expanduser()) for other in paths[:at]):
            raise MaskingError(f"{str(path)!r} is named twice", "name it once")
        place, name = str(path.expanduser().absolute()), slug(path.stem)
        # As a pattern, it need not hold what llm-foundry would take for a variable.
        place = glob.escape(place).replace("${", "[$]{") if "${" in place else place
        sources[f"{name}.{at + 1}" if name in sources else name] = place
    return {"sources": sources} if len(sources) > 1 else {"data_files": place}


def _findings(recipe: "Recipe", paths: Sequence[Path]) -> Iterator[str]:
    warnings = []
    for path, file in zip(paths, recipe.files, strict=True):
        summary, most = file.summary, recipe.dataset.get("max_lost", MAX_LOST)
        kinds, lost_share = " or ".join(summary.kinds), summary.targets_of(file.source).lost_share
        sample = f" A sample of {file.share_read:.1%} has" if file.share_read < 1 else " They have"
        yield (
            f"{path}: {counted(file.rows, 'row')}, each with {kinds}.{sample} "
            f"{counted(summary.targets + summary.lost, 'target')}, and the longest needs "
            f"{counted(summary.needed_length, 'token')}. At max_seq_len {recipe.max_seq_len}, "
            f"{summary.lost:,} targets ({lost_share:.0%}) would be lost."
        )
        if lost_share > most:
            warnings.append(
                f"training would be refused, as {path} loses more than max_lost, {most:g}; use a "
                "model with a longer context, shorten the rows, or raise max_lost"
            )
    held_out = sum(
        sum(draw < recipe.fraction for draw in file.draws) / file.share_read
        for file in recipe.files
    )
    gpus = recipe.machine.gpus
    yield (
        f"{recipe.objective.upper()} of {recipe.model.parameters:,} parameters"
        f"{' with LoRA' * recipe.uses_lora} on {counted(gpus, 'GPU') if gpus else 'the CPU'}: "
        f"about {counted(recipe.steps * recipe.epochs, 'step')}, and "
        f"{counted(round(held_out), 'row')} held out."
    )
    for warning in (*recipe.summary.warnings(), *warnings, *recipe.warnings):
        yield f"Warning: {warning}"
