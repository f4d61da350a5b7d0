"""The frozen teacher of a distillation run. It belongs to no module, optimizer or checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from composer import State
from composer.core import get_precision_context
from torch import Tensor, nn

from composer_masking.errors import MaskingError
from composer_masking.masks import Batch
from composer_masking.objectives.distillation import distillation_loss, require_same_vocabulary
from composer_masking.step.family import ModelFamily, call_without_labels, freeze_beside
from composer_masking.step.record import Microbatch
from composer_masking.step.sparse_head import SparseHead, scored_logits
from composer_masking.step.stages import Stages, model_gathering_obstacles


class Teacher:
    family: ModelFamily

    def __init__(
        self, source: nn.Module | Mapping[str, Any], *, temperature: float, alpha: float
    ) -> None:
        self.source = source
        self.temperature = temperature
        self.alpha = alpha
        self._head: SparseHead | None = None

    def load(self, state: State, student: ModelFamily) -> None:
        """Build the teacher if it is a config, check it against the student, and freeze it."""
        if isinstance(self.source, Mapping):
            self.source = _build_from_config(self.source)
        self.family = ModelFamily(self.source)
        _require_compatible(student, self.family)
        freeze_beside(student.model, self.source, "teacher")
        state.device.module_to_device(self.source)
        self._state = state

    def choose_head(self, stages: Stages) -> None:
        obstacles = (f"in the teacher {why}" for why in model_gathering_obstacles(self.family))
        is_sparse = stages.sparse_logits and stages.allows("the teacher's sparse_logits", obstacles)
        head = self.family.transformer.get_output_embeddings() if is_sparse else None
        self._head = None if head is None else SparseHead(head)

    def losses(self, student_logits: Tensor, batch: Batch, microbatch: Microbatch) -> Tensor:
        """The distillation loss of each target, given the student's logits for the targets."""
        head = self._head if microbatch.is_sparse else None
        if microbatch.is_sparse and head is None:
            batch = {**batch, "labels": microbatch.batch["labels"].to(student_logits.device)}
        precision = get_precision_context(self._state.precision, self._state.precision_config)
        try:
            if head is not None:
                head.arm(microbatch, student_logits.device)
            with torch.no_grad(), precision:
                outputs = call_without_labels(self.family, batch)
        finally:
            if head is not None:
                head.disarm()
        teacher_logits = scored_logits(outputs, microbatch, is_sparse=head is not None)
        return distillation_loss(student_logits, teacher_logits, temperature=self.temperature)


def _build_from_config(config: Mapping[str, Any]) -> nn.Module:
    try:
        from llmfoundry.utils.builders import build_composer_model
        from llmfoundry.utils.config_utils import to_dict_container
    except ImportError as error:
        raise MaskingError(
            "a teacher given as a config needs llm-foundry; install the 'foundry' extra, "
            "or pass a model"
        ) from error
    options = dict(to_dict_container(config))
    if options.get("init_device", "cpu") != "cpu":
        raise MaskingError(
            f"the teacher's init_device is {options['init_device']!r}, which would leave ranks "
            "without its weights; use 'cpu'"
        )
    name, dtype = options.pop("name"), options.pop("master_weights_dtype", None)
    # Composer would warn that the checkpoint lacks a tokenizer, but the teacher is in none.
    wrapper_log = logging.getLogger("composer.models.huggingface")
    was_disabled, wrapper_log.disabled = wrapper_log.disabled, True
    try:
        # Building draws random numbers, which must not move the student's data or dropout.
        with torch.random.fork_rng(devices=[]):
            model = build_composer_model(name, options, None, master_weights_dtype=dtype)
    finally:
        wrapper_log.disabled = was_disabled
    model.tokenizer = _load_tokenizer(options.get("pretrained_model_name_or_path"))
    return model


def _load_tokenizer(name_or_path: str | None) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
    except Exception:
        # Weights are often saved without a tokenizer. The sizes are still compared.
        return None


def _require_compatible(student: ModelFamily, teacher: ModelFamily) -> None:
    if student.config is not None and teacher.config is not None:
        sizes = [each.config.get_text_config().vocab_size for each in (student, teacher)]
        require_same_vocabulary(*sizes)
        if student.transformer_shifts != teacher.transformer_shifts or (
            student.is_encoder_decoder != teacher.is_encoder_decoder
        ):
            raise MaskingError(
                f"the student is a {type(student.transformer).__name__} but the teacher a "
                f"{type(teacher.transformer).__name__}; both must be causal, or both seq2seq"
            )
    tokenizers = [getattr(each.model, "tokenizer", None) for each in (student, teacher)]
    if all(tokenizer is not None for tokenizer in tokenizers):
        ours, theirs = ({i: token for token, i in t.get_vocab().items()} for t in tokenizers if t)
        # Chat models rename their special tokens, which leaves the rest of the ids comparable.
        special = {i for t in tokenizers if t for i in t.added_tokens_decoder}
        for token_id in sorted(ours.keys() & theirs.keys() - special):
            if ours[token_id] != theirs[token_id]:
                raise MaskingError(
                    f"the vocabularies differ: id {token_id} is {ours[token_id]!r} for the student "
                    f"but {theirs[token_id]!r} for the teacher; use a teacher with the student's "
                    "tokenizer"
                )
