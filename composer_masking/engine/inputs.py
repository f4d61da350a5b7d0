"""Check the model and the rows that Engine is given, and make one batch of the rows if it can."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.counting import Counts
from composer_masking.distributed import Ranks
from composer_masking.engine.planner import Planner
from composer_masking.engine.router import ROUTER_GROUP
from composer_masking.engine.slots import SLOT
from composer_masking.engine.stages import KNOWN_INPUTS
from composer_masking.errors import MaskingError, quote, require_count
from composer_masking.masks import as_weights, get_token_labels
from composer_masking.metrics import LOGIT_ROWS
from composer_masking.models.driver import HuggingFaceDriver, ModelDriver
from composer_masking.models.facts import ModelFacts
from composer_masking.models.modifications import is_known_hook
from composer_masking.plan.columns import RowBlock, join, signature_of, tensors_in
from composer_masking.plan.documents import (
    first_tokens,
    position_jumps,
    unpack,
    without_restated_documents,
)
from composer_masking.plan.examples import STAYS_WITH, ExampleBatch
from composer_masking.plan.flat import Flat

#: The column that says which of its rank's mappings a row came in.
MAPPING = "mapping_number"
# The engine reads these itself, or adds them. "row" is the start-up check's.
_ADDED_KEYS = {MAPPING, ROUTER_GROUP, SLOT, STAYS_WITH}
_ENGINE_KEYS = {"loss_mask", "sequence_id", "shift_labels", "row", LOGIT_ROWS, *_ADDED_KEYS}
_WHOLE_NUMBERS = {"input_ids", "labels", "attention_mask", "decoder_attention_mask"}


class LoopDriver(HuggingFaceDriver):
    """Drives a model that a loop gives its whole batch, so that foreign code may read any key."""

    def reaching_the_model(self, batch: Batch) -> set[str]:
        known = super().reaching_the_model(batch)
        others = batch.keys() - known - _ENGINE_KEYS
        return known | others if others and self._has_foreign_readers else known

    @property
    def _has_foreign_readers(self) -> bool:
        hooks = (
            module._forward_pre_hooks[number]
            for module in self.model.modules()
            for number in module._forward_pre_hooks_with_kwargs
        )
        return self.facts.takes_any_keyword and (
            not self.facts.has_tested_forward
            or any(self._untested_holder())
            or bool(self.modifications)
            or not all(map(is_known_hook, hooks))
        )


def require_language_model(model: Any) -> None:
    facts = ModelFacts.inside(model) if isinstance(model, nn.Module) else None
    is_composers = hasattr(model, "eval_forward")
    if facts is None or is_composers or "labels" not in facts.forward_args:
        raise MaskingError(
            f"the model is a {type(model).__name__}",
            "give a Hugging Face model with an LM head, such as one from AutoModelForCausalLM or "
            "AutoModelForSeq2SeqLM",
        )
    has_coefficient = facts.router_coefficient is not None
    if facts.has_router_loss and not (has_coefficient and facts.returns_a_mapping):
        raise MaskingError(
            f"the engine cannot find the router loss of {facts.name} in its outputs",
            "set return_dict=True in its config, or turn that loss off with "
            "output_router_logits=False",
        )


def mappings_in(batch: Any) -> list[dict[str, Any]]:
    """Return the step's mappings, with their tensors on the CPU."""
    mappings = [batch] if isinstance(batch, Mapping) else batch
    is_a_list = isinstance(mappings, list | tuple) and len(mappings) > 0
    if not (is_a_list and all(isinstance(mapping, Mapping) for mapping in mappings)):
        raise MaskingError(
            f"the batch is a {type(batch).__name__}, and no mapping or list of them",
            "give a mapping with 'input_ids' and 'labels', or a list of one or more",
        )
    for key, value in (item for mapping in mappings for item in mapping.items()):
        if any(tensor.requires_grad for tensor in tensors_in(value)):
            raise MaskingError(
                f"{key} requires a gradient, which the engine gives only to the model",
                "detach it, or compute it inside the model",
            )
    return on_the_cpu(list(map(dict, mappings)))


def on_the_cpu(batch: Any) -> Any:
    """Return a batch with its tensors on the CPU. That waits only once for a GPU."""
    gpus = {tensor.device for tensor in tensors_in(batch) if tensor.is_cuda}
    batch = tree_map_only(Tensor, lambda each: each.to("cpu", non_blocking=each.is_cuda), batch)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return batch


@dataclass(frozen=True)
class StepRows:
    """A rank's rows of one step."""

    #: One mapping with all rows, where they can share prefixes. Or the given ones, if the model's
    #: results depend on their shapes.
    pieces: list[Batch]
    #: The counts of each given mapping.
    counts: list[Counts]


def read_step(batch: Any, planner: Planner, *, numbers_mappings: bool, joins: bool) -> StepRows:
    """Check the mappings, and join them. ``numbers_mappings`` adds the column ``MAPPING``."""
    driver, stages = planner.driver, planner.stages
    mappings = [as_the_engine_runs_it(each, driver) for each in mappings_in(batch)]
    sources = [planner.read(mapping) for mapping in mappings]
    for number, mapping in enumerate(mappings):
        _require_inputs(mapping)
        if numbers_mappings:
            mapping[MAPPING] = torch.full((len(mapping["labels"]),), number)
    counts, trims = [source.counts for source in sources], stages.trims(sources)
    packed = [number for number, source in enumerate(sources) if _is_packed(source, driver)]
    is_a_hybrid = bool(driver.facts and driver.facts.mixers)
    if packed and (trims or is_a_hybrid) and stages.unpacks():
        for number in (number for number in packed if _can_unpack(sources[number])):
            rule = driver.rule(planner.weighting, mappings[number])
            mappings[number] = unpack(mappings[number], rule, None, keeps_width=False)
            sources[number] = planner.read(mappings[number])
    is_packed = any(_is_packed(sources[number], driver) for number in packed)
    if is_packed or not (trims and joins) or (len(mappings) == 1 and not packed):
        return StepRows([*mappings], counts)
    blocks = _in_one_form(mappings, sources, driver)
    return StepRows([join(blocks, planner.weighting.ignore_index)], counts)


def read_prompts(
    prompts: Any, n: int, max_new_tokens: int, seed: int | None, driver: ModelDriver, ranks: Ranks
) -> tuple[list[list[int]], Tensor]:
    """Return each prompt ``n`` times, and uniform draws for each copy. All ranks must call."""

    def read() -> tuple[list[list[int]], int]:
        require_count("n", n)
        checked = _checked_prompts(prompts, require_count("max_new_tokens", max_new_tokens), driver)
        drawn = int(torch.randint(2**48, ())) if seed is None else seed
        return checked, require_count("seed", drawn, 0)

    (checked, own_seed), numbers = ranks.together(read, lambda made: [len(made[0]), made[1]], 2)
    first = int(sum(count for count, _ in numbers[: ranks.rank]))
    chosen = int(numbers[0][1]) if seed is None else own_seed
    draws = [
        np.random.default_rng([chosen, first + place, number]).random(max_new_tokens)
        for place in range(len(checked))
        for number in range(n)
    ]
    return [prompt for prompt in checked for _ in range(n)], torch.from_numpy(np.stack(draws))


def _checked_prompts(prompts: Any, max_new_tokens: int, driver: ModelDriver) -> list[list[int]]:
    try:
        checked = [list(map(operator.index, prompt)) for prompt in prompts]
    except TypeError:
        checked = []
    if not (checked and all(checked)):
        raise MaskingError(
            f"prompts is {quote(prompts)}",
            "give one or more lists of token ids, none of them empty",
        )
    driver.require_tokens({"input_ids": torch.tensor([*chain.from_iterable(checked)])})
    assert driver.facts is not None
    longest, limit = max(map(len, checked)), driver.facts.max_position
    # The last token is drawn, and never run.
    needed = max(longest, max_new_tokens) if driver.has_decoder else longest + max_new_tokens - 1
    if limit is not None and needed > limit:
        raise MaskingError(
            f"a prompt and its completion may need {needed:,} positions, but {driver.name} has "
            f"only {limit:,}",
            "lower max_new_tokens, or shorten the prompt",
        )
    return checked


def as_the_engine_runs_it(mapping: Batch, driver: ModelDriver) -> dict[str, Any]:
    """Return the mapping without the keys that say nothing new, for a flat model type."""
    if driver.layout_without_padding is not Flat or driver.facts is None:
        return dict(mapping)
    rows = without_restated_documents(mapping)
    if driver.facts.mixers and rows.keys() != mapping.keys() and "labels" in rows:
        is_scored = (rows["labels"][:, 1:] >= 0) & (rows["position_ids"][:, 1:] == 0)
        if is_scored.any() or position_jumps(rows)[rows["position_ids"] != 0].any():
            return dict(mapping)  # They cannot be unpacked, so its kernels need those keys.
    for key in ("token_type_ids", "mm_token_type_ids") if driver.facts.towers else ():
        if isinstance(rows.get(key), Tensor) and not rows[key].any():  # All of it is text.
            del rows[key]
    return rows


def _is_packed(source: ExampleBatch, driver: ModelDriver) -> bool:
    """Return whether the model would keep packed documents apart here, if given no mask."""
    rows = source.unmasked
    may_find = source.shifts and not driver.attends_across_documents(rows)
    return may_find and bool(position_jumps(rows).any())


def _can_unpack(source: ExampleBatch) -> bool:
    """Return whether each document, as an example of its own, keeps its positions and targets."""
    rows = source.unmasked
    starts = first_tokens(rows)
    positions = rows["position_ids"].expand_as(starts)
    has_other_jumps = (position_jumps(rows) & ~starts).any()
    return not (has_other_jumps or positions[starts].any() or source.weights[starts].any())


def _in_one_form(
    mappings: list[dict[str, Any]], sources: list[ExampleBatch], driver: ModelDriver
) -> list[RowBlock]:
    has_weights = any(mapping.get("loss_mask") is not None for mapping in mappings)
    blocks: list[RowBlock] = []
    for mapping, source in zip(mappings, sources, strict=True):
        labels = mapping["labels"]
        read = {*KNOWN_INPUTS, *driver.reaching_the_model(mapping), *_ADDED_KEYS}
        rows = {key: value for key, value in mapping.items() if key in read and value is not None}
        rows |= {key: rows[key].long() for key in _WHOLE_NUMBERS & rows.keys()}
        rows.setdefault("attention_mask", torch.ones(len(labels), source.widths[0]).long())
        if has_weights:
            mask = mapping.get("loss_mask")
            weights = as_weights("loss_mask", torch.ones(len(labels)) if mask is None else mask)
            rows["loss_mask"] = weights.double().reshape(len(labels), -1).expand_as(labels)
        blocks.append((rows, source.widths))
    forms = [signature_of(rows, widths, len(rows["labels"])) for rows, widths in blocks]
    for number, form in enumerate(forms):
        if form != forms[0]:
            raise MaskingError(
                f"mapping {number} of the batch has {sorted(blocks[number][0])} and mapping 0 has "
                f"{sorted(blocks[0][0])}",
                "give each the same keys, with the same kinds of value",
            )
    return blocks


def _require_inputs(mapping: Batch) -> None:
    labels, tokens = get_token_labels(mapping), mapping.get("input_ids")
    if not isinstance(tokens, Tensor) and mapping.get("inputs_embeds") is None:
        raise MaskingError(
            f"the batch has no tensor 'input_ids', only {list(mapping)}", "have the collator add it"
        )
    if any(value is not None and value.is_floating_point() for value in (labels, tokens)):
        raise MaskingError("input_ids or labels is a float tensor", "give token ids as integers")
    if (shifted := mapping.get("shift_labels")) is not None and not shifted.equal(
        F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    ):
        raise MaskingError(
            "the batch has shift_labels that are not its labels, and the model's own loss would "
            "train on those",
            "give only labels",
        )
