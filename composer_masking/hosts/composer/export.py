"""The callback ``model_export``, which saves a folder that plain Transformers loads."""

from functools import partial
from typing import Any

from composer import Callback, Logger, State
from composer.models import HuggingFaceModel

from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.checkpoints import save_all_trained_weights
from composer_masking.hosts.composer.host import ComposerHost
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.train.export import SCORES, Exporter, Trained


class ModelExport(Exporter, Callback):
    """Save the last or the best model, with its tokenizer and chat template. LoRA is merged in."""

    def init(self, state: State, logger: Logger) -> None:
        save_all_trained_weights(state.model)  # The run may have none of our algorithms.

    def after_load(self, state: State, logger: Logger) -> None:
        model: Any = TrainerLink.of(state).model
        if not isinstance(model, HuggingFaceModel):
            raise MaskingError("model_export saves only Hugging Face models", "leave it out")
        source, step = model.model.config.name_or_path, int(state.timestamp.batch)
        self.open(source, step, has_evaluation=bool(state.evaluators))

    def fit_start(self, state: State, logger: Logger) -> None:
        self.begin(self._trained(state))

    def eval_start(self, state: State, logger: Logger) -> None:
        for key in SCORES:  # Composer keeps the values of earlier evaluators.
            state.eval_metric_values.pop(key, None)

    def eval_end(self, state: State, logger: Logger) -> None:
        if state.evaluators and state.dataloader_label == state.evaluators[0].label:
            self.consider(self._trained(state), state.eval_metric_values)

    def fit_end(self, state: State, logger: Logger) -> None:
        self.finish(self._trained(state))

    def _trained(self, state: State) -> Trained:
        return Trained(
            ComposerHost(state, is_quiet=True),
            TrainerLink.of(state).driver,
            int(state.timestamp.batch),
            state.train_dataloader,
            state.evaluators[0].dataloader.dataloader if state.evaluators else None,
            partial(self._copy, state),
        )

    def _copy(self, state: State) -> tuple[Any, Any]:
        # Imported late, as llm-foundry loads this module whenever it looks up any callback.
        from llmfoundry.callbacks import HuggingFaceCheckpointer

        # Merging in half precision would round most of an adapter away.
        has_adapter = TrainerLink.of(state).model.using_peft
        precision = "float32" if has_adapter else self.precision
        gatherer = HuggingFaceCheckpointer(self.folder, "1dur", precision=precision)
        gatherer.using_peft = has_adapter
        return gatherer._get_hf_model(state)

    def _write(self, *arguments: Any) -> None:
        from llmfoundry.utils.huggingface_hub_utils import edit_files_for_hf_compatibility

        super()._write(*arguments)
        model, *_, folder = arguments
        if model.config.model_type == "mpt":
            edit_files_for_hf_compatibility(str(folder / "model"))
