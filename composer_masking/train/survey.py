"""What `init` finds out about a model, its data and this machine. No weights are loaded."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from transformers.models.auto import modeling_auto

from composer_masking.audit.yamls.models import auto_class_for, load_tokenizer, require_known_type
from composer_masking.data.finding import find_rows
from composer_masking.data.rows import Text
from composer_masking.data.settings import Settings, Source, read_settings
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer
from composer_masking.errors import MaskingError, errors_from
from composer_masking.models.facts import ModelFacts
from composer_masking.models.misreading import (
    refusing_missing_weights,
    require_room_for,
    require_understood,
)
from composer_masking.models.records import FLAT, family_of

#: Of a larger file, about this many rows are tokenized.
SAMPLED_ROWS = 10_000
# The context of a model that names none.
_USUAL_LENGTH = 4096
# Prompts that hold these have been written for a chat or an instruction model already.
_MARKUP = re.compile(
    r"<\|[^|<>\s]+\|>|\[/?INST\]|<start_of_turn>|### (Instruction|Response|Assistant)"
)


@dataclass(frozen=True)
class Machine:
    gpus: int
    memory: int  # Bytes, of one device.
    has_bfloat16: bool = False

    @classmethod
    def here(cls) -> "Machine":
        if not torch.cuda.is_available():
            return cls(0, psutil.virtual_memory().total)
        gpu = torch.cuda.get_device_properties(0)
        return cls(torch.cuda.device_count(), gpu.total_memory, gpu.major >= 8)


@dataclass(frozen=True)
class Model:
    name: str
    is_seq2seq: bool
    parameters: int
    context: int
    width: int
    vocabulary: int
    runs_flat: bool
    #: Whether SDPA computes what its eager attention does.
    takes_sdpa: bool
    #: The names of its input embedding, and of its head if that has weights of its own.
    embeddings: list[str]
    #: The tokens at which its generation stops.
    stop_tokens: set[int]
    tokenizer: Any

    @classmethod
    def named(cls, name: str, tokenizer: Any = None) -> "Model":
        """Look at a model. ``tokenizer`` stands in for its own, if it is a teacher without one."""
        require_known_type(name)
        with errors_from(f"cannot load the model {name!r}"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        require_understood(config, repr(name))
        tokenizer = tokenizer or load_tokenizer(
            name, {"trust_remote_code": False}, what="the tokenizer of MODEL"
        )
        kind, is_seq2seq = config.model_type, config.is_encoder_decoder
        auto, is_decoder = auto_class_for(config), getattr(config, "is_decoder", False)
        is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder
        is_causal = type(config) in auto._model_mapping and not is_encoder
        if not (is_seq2seq or is_causal) or tokenizer.eos_token is None:
            raise MaskingError(
                f"{name!r}, of type {kind!r}, does not write text that ends with an EOS",
                "give a causal or a seq2seq language model",
            )
        with errors_from(f"cannot build the model {name!r}"):
            auto._model_mapping[type(config)]  # Its code cannot be imported on the meta device.
            with torch.device("meta"):
                empty = auto.from_config(config, trust_remote_code=False)
        require_room_for(tokenizer, config, repr(name))
        if any(Path(name).glob("*.safetensors")):  # It only reads the names of the weights.
            with errors_from(f"cannot load the model {name!r}"), refusing_missing_weights():
                has_kernels = "use_kernels" in dir(empty)  # They would refuse that device.
                auto.from_pretrained(
                    name, device_map="meta", **{"use_kernels": False} if has_kernels else {}
                )
        text = ModelFacts(empty).layer_config
        limits = (getattr(text, key, 0) for key in ("max_position_embeddings", "n_positions"))
        return cls(
            name,
            is_seq2seq,
            parameters=empty.num_parameters(),
            context=next(filter(None, limits), min(tokenizer.model_max_length, _USUAL_LENGTH)),
            width=getattr(text, "hidden_size", 4096),
            vocabulary=text.vocab_size,
            runs_flat=family_of(config).trimming == FLAT,
            takes_sdpa=empty._supports_sdpa and not getattr(text, "attn_logit_softcapping", None),
            embeddings=_embeddings_of(empty),
            stop_tokens={tokenizer.eos_token_id, *_stop_tokens_of(name)},
            tokenizer=tokenizer,
        )


def _embeddings_of(model: Any) -> list[str]:
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [inputs, *[head] * (head.weight is not inputs.weight)]
    return [key.rpartition(".")[2] for key, module in model.named_modules() if module in layers]


def _stop_tokens_of(name: str) -> list[int]:
    try:
        stops = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:  # It has no such file.
        return []
    return stops if isinstance(stops, list) else [stops]


@dataclass
class File:
    """What was found in one file. The counts of a large one are those of a sample."""

    source: Source
    rows: int
    share_read: float
    summary: Summary = field(default_factory=Summary)
    #: For each row that has targets, the least ``validation_fraction`` that holds it out.
    draws: list[float] = field(default_factory=list)
    #: The tokens of each of those that a loader would deal out.
    tokens: list[np.ndarray] = field(default_factory=list)


def needs_a_template(model: Model, dataset: Mapping[str, Any]) -> bool:
    """Return whether some file has plain prompts, for a model that is asked through a template."""
    if model.is_seq2seq or not (model.tokenizer.chat_template or dataset.get("chat_template")):
        return False
    settings = read_settings({"max_seq_len": model.context, **dataset})
    for source in settings.sources:
        tokenize, are_plain = RowTokenizer(model.tokenizer, settings.reading, source), []
        for record in islice(chain.from_iterable(find_rows(source)), SAMPLED_ROWS):
            with record.named_in_errors():
                body, _ = tokenize.read(record)[0].bodies[0]
            if isinstance(body, Text) and not body.is_one_text:
                # Not the row's own prompt, as an Alpaca row has just been given its headings.
                columns = tokenize.preprocessed(record).items()
                prompt = "".join(
                    str(text) for key, text in columns if key.strip().lower() == "prompt"
                )
                is_written = _MARKUP.search(prompt) or tokenize.chats.template.has_written(prompt)
                are_plain.append(not is_written)
        if 2 * sum(are_plain) > len(are_plain):
            return True
    return False


def survey_data(model: Model, dataset: Mapping[str, Any]) -> tuple[list[File], int]:
    """Read the files, and return them with the ``max_seq_len`` that they were read for."""
    settings = read_settings({"max_seq_len": model.context, **dataset})
    files = [_survey(source, settings, model.tokenizer) for source in settings.sources]
    for file in files:
        file.summary.require_targets(file.source, settings.reading)
    return files, settings.reading.max_seq_len


def _survey(source: Source, settings: Settings, tokenizer: Any) -> File:
    stretches = find_rows(source)
    rows = sum(stretch.stop - stretch.start for stretch in stretches)
    file = File(source, rows, share_read=min(SAMPLED_ROWS / rows, 1))
    tokenize, chance = RowTokenizer(tokenizer, settings.reading, source), random.Random(0)
    for record in (record for stretch in stretches for record in stretch):
        if chance.random() < file.share_read:
            row, whole = tokenize.whole(record)
            fitted = tokenize.fitted(row, whole)
            file.summary.add(fitted)
            file.draws += [tokenize.draw(record, row)] if fitted.targets else []
            file.tokens += (
                np.array(each.examples[0].input_ids, np.int32) for each in fitted.pieces()
            )
    return file
