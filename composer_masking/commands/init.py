"""`composer-masking init`: look at a model and some files, and write a config for them."""

import glob
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from composer_masking.audit.yamls.precheck import require_model_exists
from composer_masking.audit.yamls.reading import (
    read_overrides,
    require_a_trainer,
    section,
    the_trainer,
)
from composer_masking.data.settings import DATASET_KEYS, MAX_LOST, MAX_SOURCES, read_settings
from composer_masking.errors import (
    FOR_LATER_MODELS,
    MaskingError,
    NeedsSetting,
    counted,
    require_known,
)
from composer_masking.lookup import import_function, require_exists
from composer_masking.train.folder import slug
from composer_masking.train.method import Method

if TYPE_CHECKING:
    from composer_masking.train.recipe import Recipe
    from composer_masking.train.survey import Model

_CHOSEN_BY_ARGUMENTS = {"data_files", "streams", "hf_name", "local", "remote", "holdout"}
# A row may have four million characters, so a longer text is read in paragraphs.
_LONGEST_DOCUMENT = 2**22


def write_config(
    model_name: str,
    data: Sequence[str],
    evaluation: str | None,
    method: Method,
    settings: Sequence[str],
) -> tuple[str, list[str]]:
    """Return a config's YAML, and the lines that say what was found."""
    require_a_trainer()
    if method.quantizes and the_trainer() == "composer":
        raise MaskingError("llm-foundry has no QLoRA", FOR_LATER_MODELS)
    model_name = _model_at("MODEL", model_name)
    teacher_name = method.teacher and _model_at("--teacher", method.teacher)
    overrides = read_overrides(settings)
    require_known("--set", overrides, DATASET_KEYS - _CHOSEN_BY_ARGUMENTS)
    if "${" in f"{model_name} {teacher_name} {overrides} {method.rewards}":
        raise MaskingError("a config would read ${ as a variable", "use a name without it")
    if evaluation and overrides.get("validation_fraction"):
        raise MaskingError("--eval takes the place of validation_fraction", "leave one out")
    sources = _sources(data, section("--set sources", overrides.pop("sources", None)))
    dataset = {**_as_a_dataset(sources), **overrides}
    read_settings({"max_seq_len": 1, **dataset}, "--set")
    for reward in method.rewards:
        import_function("reward", reward)

    from composer_masking.train.recipe import Recipe
    from composer_masking.train.survey import Machine, Model, needs_a_template, survey_data

    model = Model.named(model_name)
    teacher = _teacher_of(model, teacher_name) if teacher_name else None
    if model.is_seq2seq:
        if method.uses_lora:
            raise MaskingError("LoRA is offered only for causal models", "leave --lora out")
        dataset["decoder_only_format"] = False
    if method.rewards:
        dataset.setdefault("prompts_only", True)
    splits = not model.is_seq2seq and dataset.get("target_prompts", "none") == "none"
    dataset.setdefault("too_long", "split" if splits else "truncate")
    try:
        if "as_chat" not in dataset and needs_a_template(model, dataset):
            dataset["as_chat"] = True
        (files, limit), scored = survey_data(model, dataset), None
        if evaluation:
            place = _place_of("--eval", evaluation, data)
            shared = {key: dataset[key] for key in dataset.keys() - _as_a_dataset(sources).keys()}
            scored = place, survey_data(model, shared | place)[0][0]
    except NeedsSetting as error:
        key = f"sources.{min(sources)}." * (len(sources) > 1) + "preprocessing_fn.prompt=question"
        names = f", for one of {', '.join(sources)}" * (len(sources) > 1)
        cure = f"{error.cure}\nGive init such a key as in --set {key}{names}"
        raise MaskingError(error.problem, cure) from error
    name, machine = next(iter(sources)), Machine.here()
    recipe = Recipe(model, files, machine, dataset, limit, name, method, teacher, scored)
    return recipe.to_yaml(), list(_findings(recipe, data))


def _model_at(key: str, name: str) -> str:
    """Return a model's name on the hub, or its folder, which may be inside a run's."""
    require_model_exists(key, name)
    if not (folder := Path(name).expanduser()).exists():
        return name
    is_a_run = (folder / "export.json").exists() and (folder / "model").is_dir()
    return str((folder / "model" if is_a_run else folder).absolute())


def _teacher_of(student: "Model", name: str) -> "Model":
    from composer_masking.audit.yamls.models import tokenizer_beside
    from composer_masking.models.vocabulary import compare_vocabularies

    tokenizer = tokenizer_beside(name)
    teacher = type(student).named(name, tokenizer or student.tokenizer)
    if teacher.is_seq2seq != student.is_seq2seq:
        raise MaskingError("only one of MODEL and its teacher is a seq2seq model", "use two alike")
    sizes = student.vocabulary, teacher.vocabulary
    compare_vocabularies(sizes, [student.tokenizer, tokenizer], "teacher")
    return teacher


def _sources(data: Sequence[str], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each source's keys by its name, with any ``settings`` for one of them."""
    if len(data) > MAX_SOURCES:
        raise MaskingError(f"{len(data)} files are over the limit of {MAX_SOURCES}", "join some")
    sources: dict[str, dict[str, Any]] = {}
    for at, given in enumerate(data):
        name = slug(Path(given).stem)
        sources[f"{name}.{at + 1}" if name in sources else name] = _place_of(
            "DATA", given, data[:at]
        )
    require_known("--set sources", settings, sources)
    return {name: {**keys, **section(name, settings.get(name))} for name, keys in sources.items()}


def _as_a_dataset(sources: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    first, *others = sources.values()
    if not others and first.keys() <= DATASET_KEYS:
        return first
    listed = sources.items()
    return {
        "sources": {
            n: keys if len(keys) > 1 else keys.get("data_files", keys) for n, keys in listed
        }
    }


def _place_of(argument: str, given: str, earlier: Sequence[str]) -> dict[str, Any]:
    """Return the keys of a dataset that read a file, or a data set on the hub."""
    path = Path(given).expanduser()
    is_a_file = re.search(r"\.(jsonl?|csv|tsv|parquet|arrow|txt|md|gz|zst|zip)$", given, re.I)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) and not (is_a_file or path.parent.exists()):
        return {"hf_name": given}
    require_exists(f"{argument} names", path)
    if not path.is_file():
        raise MaskingError(f"{given!r} is not a file", "name each JSONL, CSV or Parquet file")
    others = (Path(other).expanduser() for other in earlier)
    if any(other.exists() and path.samefile(other) for other in others):
        raise MaskingError(f"{given!r} is named twice", "name it once")
    place = str(path.absolute())
    # As a pattern, it need not hold what a config would take for a variable.
    keys = {"data_files": glob.escape(place).replace("${", "[$]{") if "${" in place else place}
    if path.suffix.lower() not in (".txt", ".md") or _holds_json(path):
        return keys
    unit = "document" if path.stat().st_size < _LONGEST_DOCUMENT else "paragraph"
    return {**keys, "hf_name": "text", "hf_kwargs": {"sample_by": unit, "encoding": "utf-8-sig"}}


def _holds_json(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError):
        return isinstance(json.loads(file.readline(4 * _LONGEST_DOCUMENT)), dict | list)
    return False


def _findings(recipe: "Recipe", paths: Sequence[str]) -> Iterator[str]:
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
    held_out += recipe.evaluation[1].rows if recipe.evaluation else 0
    gpus, adapter = recipe.machine.gpus, " with QLoRA" if recipe.method.quantizes else " with LoRA"
    yield (
        f"{recipe.objective.upper()} of {recipe.model.parameters:,} parameters"
        f"{adapter * recipe.uses_lora} on {counted(gpus, 'GPU') if gpus else 'the CPU'}: "
        f"about {counted(recipe.steps * recipe.epochs, 'step')}, and "
        f"{counted(round(held_out), 'row')} held out."
    )
    if recipe.groups:
        yield (
            "Many rows share a long prefix, so group_by_prefix is on. A step then runs about "
            f"{recipe.saving:.1f} times fewer positions."
        )
    for warning in (*recipe.summary.warnings(), *warnings, *recipe.warnings):
        yield f"Warning: {warning}"
