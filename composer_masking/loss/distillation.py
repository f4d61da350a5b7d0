"""Distillation: a term over a frozen teacher."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from composer import State
from torch import Tensor, nn

from composer_masking.adapters.base import Adapter
from composer_masking.errors import MaskingError
from composer_masking.loss.frozen import FrozenModel
from composer_masking.loss.objective import Objective
from composer_masking.objectives.distillation import distillation_loss, require_same_vocabulary


class DistillationObjective(Objective):
    name = "distillation"

    def __init__(
        self, teacher: nn.Module | Mapping[str, Any], *, temperature: float, alpha: float
    ) -> None:
        self.teacher = teacher
        self.temperature = temperature
        self.coefficient = alpha
        self.own_loss_coefficient = 1 - alpha

    def load(self, state: State, trained: Adapter) -> FrozenModel:
        if isinstance(self.teacher, Mapping):
            self.teacher = _build_from_config(self.teacher)
        frozen = FrozenModel(self.teacher, "teacher", beside=trained.model, state=state)
        _require_same_tokens(trained, frozen.adapter)
        return frozen

    def require_compatible(self, trained: Adapter, frozen: Adapter) -> None:
        if trained.transformer is None or frozen.transformer is None:
            return
        shifts = {each.wrapped_shift for each in (trained, frozen)} - {None}
        has_one_decoder = trained.transformer.has_decoder != frozen.transformer.has_decoder
        if has_one_decoder or len(set(map(bool, shifts))) > 1:
            raise MaskingError(
                f"the student is a {trained.transformer.name} but the teacher a "
                f"{frozen.transformer.name}; both must be causal, or both seq2seq"
            )

    def losses(self, logits: Tensor, frozen_logits: Tensor) -> Tensor:
        return distillation_loss(logits, frozen_logits, temperature=self.temperature)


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


def _require_same_tokens(student: Adapter, teacher: Adapter) -> None:
    if student.transformer is not None and teacher.transformer is not None:
        configs = student.transformer.config, teacher.transformer.config
        require_same_vocabulary(*(each.get_text_config().vocab_size for each in configs))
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
