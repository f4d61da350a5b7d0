"""A source's ``preprocessing_fn``, found as llm-foundry finds it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer_masking.data.settings import Source
from composer_masking.errors import MaskingError, quote


def find_preprocessing(source: Source) -> Callable[[dict[str, Any]], Any] | None:
    from llmfoundry.data.finetuning.tasks import dataset_constructor

    given = source.options.get("preprocessing_fn")
    if isinstance(given, dict):
        return _Renaming(given)
    try:
        return dataset_constructor.get_preprocessing_fn_from_str(
            given, source.options.get("hf_name")
        )
    except ValueError as error:
        raise MaskingError(
            f"cannot import the preprocessing_fn {quote(given)} ({error.__cause__}); give "
            "module:function"
        ) from error


@dataclass(frozen=True)
class _Renaming:
    """llm-foundry's takes only a prompt and a response, and cannot go to a worker process."""

    columns: dict[str, str]

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        return {new: values[old] for new, old in self.columns.items()}
