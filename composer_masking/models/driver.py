"""A driver is the engine's one interface to a model: what its loss is, and how to run it."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch, by_name
from composer_masking.config import IGNORE_INDEX, MeanOver, Stage, Unit, WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.masks import DECODER_KEYS, MaskRule, has_row_labels
from composer_masking.models.facts import ModelFacts
from composer_masking.models.linear_parts import linear_parts, vocabulary_of
from composer_masking.models.measured_loss import MeasuredLoss, measure_loss
from composer_masking.models.modifications import Fingerprint, Modification, is_stock
from composer_masking.models.records import FLAT, Family, LogitTransform, masks_follow_positions
from composer_masking.patching import inherits
from composer_masking.plan.deduplicated import Deduplicated
from composer_masking.plan.documents import keep_documents_apart, position_jumps
from composer_masking.plan.examples import ExampleBatch, LabelMasker
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import Layout


class ModelDriver:
    """Drives a model with a loss of its own, of which only what it declares is known."""

    #: Whether the user wrote the loss, so that it may be unreduced or apply ``loss_mask`` itself.
    has_own_loss = True
    #: Whether its outputs start with the loss, where it is given labels.
    forward_returns_loss = False

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.name = type(model).__name__
        self.facts = ModelFacts.inside(model)
        #: The model type's record, or that of an untested type if the model has its own loss.
        self.family = Family(None, is_pinned=False)
        #: The keys of a batch that reach the Hugging Face model, where that is known.
        self.forward_args: Collection[str] = ()
        self.measured: MeasuredLoss | None = None
        #: The modules that the start-up check has found to treat each position alone.
        self.positionwise: Collection[nn.Module] = ()
        self._fingerprint, self._has_own_loss_function = Fingerprint(), False

    # Which labels are targets.

    def needs_measuring(self, weighting: WeightingOptions) -> bool:
        return False

    def measure(self, row: Batch) -> MeasuredLoss:
        """Run the wrapped model's own loss on one row that is on the device."""
        assert self.facts is not None
        return measure_loss(self.facts, self.forward, row)

    def shifts(self, weighting: WeightingOptions) -> bool | None:
        """Return whether the loss shifts its labels, or None if nothing says."""
        declared = weighting.shift_labels, getattr(self.model, "shift_labels", None)
        return next((value for value in declared if isinstance(value, bool)), None)

    @property
    def loss_shift(self) -> int | None:
        """How far the Hugging Face model's own loss shifts, as pinned or as measured."""
        if self.measured is not None:
            return self.measured.shift
        return self.facts.pinned_shift if self.facts else None

    @property
    def has_decoder(self) -> bool | None:
        """Whether the model is an encoder-decoder. None leaves that to the batch."""
        return True if self.facts is not None and self.facts.has_decoder else None

    def rule(self, weighting: WeightingOptions, batch: Any) -> MaskRule:
        if has_row_labels(by_name(batch, weighting.target_key)):
            return MaskRule.of(weighting, shifts=False)
        shifts = self.shifts(weighting)
        if shifts is None:
            raise MaskingError(
                f"cannot tell whether the loss of {self.name} shifts its labels",
                "set shift_labels in loss_token_weighting: true for a causal model, false for "
                "seq2seq or masked LM",
            )
        return MaskRule.of(weighting, shifts=shifts, has_decoder=self.has_decoder)

    def masker(self, rule: MaskRule, frozen: Sequence["ModelDriver"]) -> LabelMasker:
        """Return what this model, and the frozen ones that run the same batch, need of it."""

        def fix_inputs(batch: Batch) -> Batch:
            transformers = [driver.facts for driver in (self, *frozen)]
            if not any(facts and facts.uses_flash_attention for facts in transformers):
                return {}
            return keep_documents_apart(
                batch,
                unsupported_reason=self._reads_padding(rule.shifts(batch)),
                needs_one_row=masks_follow_positions(),
            )

        return LabelMasker(self._ignored_label(rule), self._decoder_inputs, fix_inputs)

    def require_tokens(self, batch: Any) -> None:
        """Refuse ids that the model would fail on: on one rank alone, while the others wait."""

    def require_positions(self, source: ExampleBatch, layout: Layout) -> None:
        """Refuse a row that this layout would run past the model's last position embedding."""

    def align_metrics(self, rule: MaskRule) -> None:
        """Make the model's metrics score the same targets as its loss, where that is ours to do."""

    # What its loss holds.

    @property
    def is_cross_entropy(self) -> bool:
        """Whether the loss over the targets is their plain cross-entropy, as pinned or measured."""
        return False

    @property
    def has_a_foreign_loss(self) -> bool:
        """Whether its loss comes from code that may treat any label in a way of its own."""
        if self.facts is None or not (self.measured and self.measured.has_logits):
            return False
        # Liger's is the plain one, and leaves no logits to compare it with.
        return self.facts.is_patched and not self.facts.has_ligers_loss

    @property
    def may_overwrite_logits(self) -> bool:
        """Whether a fused loss may already have run on the logits when ``forward`` returns."""
        return self.facts is not None and self.facts.is_patched

    @property
    def known_terms(self) -> Mapping[str, MeanOver]:
        """What its entries are a mean over, where the user need not say."""
        # MegaBlocks' load-balancing loss is a statistic of all tokens, with or without targets.
        return {"lbl": Unit.TOKENS} if self.facts and self.facts.uses_megablocks else {}

    def router_loss(self, outputs: Any) -> Tensor | None:
        """Return the load-balancing loss that the model adds to its own, times its coefficient."""
        return None

    # What it may skip.

    @property
    def has_router_loss(self) -> bool:
        return self.facts is not None and self.facts.has_router_loss

    @property
    def has_an_exact_router_loss(self) -> bool:
        """Whether it has a router loss, and a step can make that the whole batch's."""
        return (
            not self.has_own_loss
            and self.facts is not None
            and self.facts.has_the_usual_router_loss
        )

    @property
    def output_embedding(self) -> nn.Module | None:
        return self.facts.module.get_output_embeddings() if self.facts else None

    def needs_of_stock_microbatches(self) -> Iterator[str]:
        """Yield why its loss, when it is trained, needs stock's microbatches."""
        if self.has_router_loss and not self.has_an_exact_router_loss:
            yield "an MoE router loss depends on which tokens share a microbatch"

    def obstacles(self, stage: Stage, *, shifts: bool = True) -> Iterator[str]:
        """Yield why a stage would not be exact for this model, whose loss ``shifts`` or not."""
        if stage in ("sparse_logits", "chunk_logits"):
            yield f"{self.name} has a forward or loss of its own"
        if stage != "trim_padding":
            return
        if self.has_own_loss and not getattr(self.model, "supports_trimming", False):
            yield (
                f"{self.name} has a forward or loss of its own, and does not set "
                "supports_trimming = True"
            )
        if self.facts is not None:
            yield from self.facts.untested_parts(self.model)
            yield from self.facts.readers_of_padding(shifts=shifts)
        yield from (modification.reason for modification in self.modifications)

    @cached_property
    def modifications(self) -> list[Modification]:
        """The modules and patches that its family's tests do not know, as of the latest scan."""
        return list(self.facts.modifications()) if self.facts else []

    def rescan(self) -> None:
        if (facts := self.facts) is None:
            return
        has_changed = self._fingerprint.has_changed(list(facts.module.modules()), facts.config)
        if has_changed or self._has_own_loss_function != facts.has_own_loss_function:
            self._has_own_loss_function = facts.has_own_loss_function
            self.modifications = list(facts.modifications())

    def structure(self) -> list[Any]:
        """Return what a start-up check holds for: the modules, and all settings but rates."""
        modules = list(self.model.modules())
        settings = vars(self.facts.config) if self.facts else {}
        return [
            modules,
            [vars(module).get("is_causal") for module in modules],
            {
                name: repr(value)
                for name, value in settings.items()
                if isinstance(value, int | str | list) and name != "use_cache"
            },
        ]

    def dependence_on_width(self, width: float) -> str | None:
        """Return why no layout can make the gradient of rows this wide independent of the cut."""
        rope = self.facts.rope_threshold if self.facts else None
        if rope is None or width <= rope[1]:
            return None
        return (
            f"RoPE of type {rope[0]!r}, which rescales every position of a batch that is wider "
            f"than {rope[1]:,}, so a row's result depends on the rows beside it"
        )

    @property
    def layout_without_padding(self) -> type[Layout] | None:
        """The layout that rearranges this model's inputs, if its family has one."""
        return None

    def can_rearrange(self, source: ExampleBatch) -> bool:
        """Return whether ``layout_without_padding`` gives each target here the same context."""
        return False

    def attends_across_documents(self, batch: Batch) -> bool:
        """Return whether it is known not to keep the documents of a packed row apart."""
        return False

    def mixes_documents(self, batch: Batch, has_kept_them_apart: bool | None) -> bool:
        """Return whether attention or any other layer mixes the documents of a packed row."""
        return self.attends_across_documents(batch)

    @property
    def head_parts(self) -> dict[nn.Module, float]:
        return {} if self.output_embedding is None else linear_parts(self.output_embedding)

    @property
    def logit_transform(self) -> LogitTransform:
        assert self.facts is not None
        return LogitTransform.of(self.facts.module, self.facts.config)

    # How to run it.

    def reaching_the_model(self, batch: Batch) -> set[str]:
        """Return the keys of a batch that the Hugging Face model may read, where that is known."""
        return {key for key in batch if key in self.forward_args}

    def needs_labels(self, batch: Batch) -> bool:
        """Return whether it is a seq2seq model that has to make its decoder's inputs of them."""
        return bool(self.has_decoder) and not set(DECODER_KEYS[1:]) & batch.keys()

    def with_body_inputs(self, batch: Batch, inputs: Batch, device: torch.device) -> Batch:
        return {
            **batch,
            **{key: value.to(device, non_blocking=True) for key, value in inputs.items()},
        }

    def forward(self, batch: Any) -> Any:
        return self.model(batch)

    def forward_without_loss(self, batch: Any) -> Any:
        return self.forward(dict(batch) if isinstance(batch, Mapping) else batch)

    def loss(self, outputs: Any, batch: Any) -> Any:
        """Return the model's own loss, from the outputs of :meth:`forward`."""
        return self.model.loss(outputs, batch)

    def _ignored_label(self, rule: MaskRule) -> int:
        return rule.ignore_index

    def _reads_padding(self, shifts: bool) -> str | None:
        return f"{self.name} has a forward or loss of its own, which may read the attention mask"

    def _decoder_inputs(self, labels: Tensor) -> Tensor | None:
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        return self.facts.decoder_inputs(labels) if self.facts else None


class HuggingFaceDriver(ModelDriver):
    """Drives a Hugging Face model with its stock loss, with or without PEFT around it."""

    has_own_loss = False
    forward_returns_loss = True
    facts: ModelFacts

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.name, self.family = self.facts.name, self.facts.family
        self.forward_args = self.facts.forward_args | self.facts.keywords_passed_on()

    def needs_measuring(self, weighting: WeightingOptions) -> bool:
        # A declared shift is checked too.
        return self.measured is None and not self.is_cross_entropy

    def shifts(self, weighting: WeightingOptions) -> bool | None:
        declared, actual = weighting.shift_labels, self.loss_shift
        if actual is None:
            return declared
        if actual > int(not self.has_decoder):
            raise MaskingError(
                f"the loss of {self.name} shifts its labels further than its kind of model should, "
                "so it does not score the targets",
                "compute the loss from its logits in the loss() of a HuggingFaceModel subclass, "
                "and set shift_labels",
            )
        if declared not in (None, bool(actual)):
            raise MaskingError(
                f"shift_labels is {declared}, but the loss of {self.name} "
                f"{'shifts' if actual else 'does not shift'} its labels",
                "leave shift_labels out",
            )
        return bool(actual)

    @property
    def has_decoder(self) -> bool:
        return self.facts.has_decoder

    def rule(self, weighting: WeightingOptions, batch: Any) -> MaskRule:
        if not isinstance(batch, Mapping):
            raise MaskingError(
                f"the batch is a {type(batch).__name__}, but {self.name} takes its inputs by name",
                "have the collator return a mapping with 'input_ids' and 'labels'",
            )
        if weighting.target_key not in (None, "labels") and "labels" in batch:
            raise MaskingError(
                f"target_key is {weighting.target_key!r}, but the loss of {self.name} reads "
                "'labels'",
                "leave target_key out",
            )
        return super().rule(weighting, batch)

    def require_tokens(self, batch: Batch) -> None:
        if not self.family.is_pinned or self.facts.towers or self.output_embedding is None:
            return  # An untested type may take ids that are not in its embedding.
        embedding = self.facts.module.get_input_embeddings()
        for key, layer, lowest in [
            ("input_ids", embedding, 0),
            ("labels", self.output_embedding, -math.inf),
        ]:
            ids, size = batch.get(key), vocabulary_of(layer)
            if not (isinstance(ids, Tensor) and ids.numel() and size) or ids.dtype == torch.bool:
                continue
            for bad in torch.stack(ids.aminmax()).tolist():
                if not lowest <= bad < size:
                    raise MaskingError(
                        f"{key} holds {bad}, but the model's vocabulary has {size:,} tokens",
                        "use the model's own tokenizer, or call resize_token_embeddings",
                    )

    def require_positions(self, source: ExampleBatch, layout: Layout) -> None:
        if (limit := self.facts.max_position) is None:
            return
        needed = max(source.widths)
        if layout.reorders_rows:
            spans = (span for each in source.examples if each.is_needed for span in each.spans)
            # A flat row leaves out the last target, which predicts nothing.
            needed = max((span.stop for span in spans), default=0)
            needed -= isinstance(layout, Flat) and not source.needs_every_token
        positions = source.batch.get("position_ids")
        if isinstance(positions, Tensor) and "position_ids" in self.forward_args and needed > 0:
            needed = int(positions[:, :needed].max()) + 1
        if needed > limit:
            raise MaskingError(
                f"a row needs {needed:,} positions, but {self.name} has only {limit:,}",
                "shorten the rows, or their padding",
            )

    @property
    def is_cross_entropy(self) -> bool:
        is_known, measured = self.facts.pinned_shift is not None, self.measured
        if measured and self.family.trimming and not self.family.is_pinned:
            is_plain = measured.has_logits and not measured.differs_from_cross_entropy
            is_known = measured.shift == 1 and is_plain
        return is_known and not self.facts.is_patched

    def router_loss(self, outputs: Any) -> Tensor | None:
        coefficient = self.facts.router_coefficient
        balance = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
        is_added = self.measured is None or self.measured.adds_router_loss
        if coefficient is None or not isinstance(balance, Tensor) or not is_added:
            return None
        return getattr(*coefficient) * balance

    def obstacles(self, stage: Stage, *, shifts: bool = True) -> Iterator[str]:
        config = self.facts.config
        if stage == "trim_padding":
            yield from super().obstacles(stage, shifts=shifts)
            yield from self._untested_holder()
        if stage == "remove_padding":
            is_known = config._attn_implementation in ("eager", "sdpa")
            is_known |= self.facts.uses_flash_attention
            if self.layout_without_padding is Flat and not is_known:
                yield f"its attention is {config._attn_implementation!r}, which was not tested"
            if config.output_attentions or config.output_hidden_states:
                yield "the model returns attentions or hidden states, which would lose their rows"
        if stage in ("sparse_logits", "chunk_logits"):
            yield from self._untested_holder()
            yield from self.facts.untested_parts(self.model)
            if self.output_embedding is None:
                yield f"{self.name} has no LM head"
            yield from (each.reason for each in self.modifications if not each.is_in_the_body)
        if stage == "chunk_logits":
            if not self.is_cross_entropy:
                yield f"the loss of {self.name} is not the plain cross-entropy that was tested"
            if not self.head_parts:
                yield "the LM head is not a plain linear layer, with or without LoRA"
            if not self.facts.returns_a_mapping:
                yield "the model returns a tuple"

    @property
    def layout_without_padding(self) -> type[Layout] | None:
        if self.family.trimming == FLAT:
            return Flat
        is_a_decoder = self.family.trimming and self.family.shifts and not self.has_decoder
        return Deduplicated if is_a_decoder else None

    def can_rearrange(self, source: ExampleBatch) -> bool:
        batch, (real,) = source.batch, source.real
        has_token_types = "token_type_ids" in batch and "token_type_ids" in self.facts.forward_args
        if "input_ids" not in batch or "inputs_embeds" in batch or has_token_types:
            return False
        starts = real.byte().diff(prepend=torch.zeros_like(real[:, :1]).byte()) == 1
        is_flat = self.layout_without_padding is Flat
        if starts[:, 1:].any() and not (is_flat and self.facts.ignores_left_padding):
            return False
        is_kept_apart = not self.attends_across_documents(batch) and position_jumps(batch).any()
        # A window would count the padding between real tokens.
        return not (is_flat and (is_kept_apart or (starts.sum(1) > 1).any()))

    def attends_across_documents(self, batch: Batch) -> bool:
        is_unmasked = masks_follow_positions() and batch.get("attention_mask") is None
        reads_positions = is_unmasked or self.facts.uses_flash_attention
        return not (reads_positions and batch.get("position_ids") is not None)

    def mixes_documents(self, batch: Batch, has_kept_them_apart: bool | None) -> bool:
        if self.attends_across_documents(batch):
            return True
        has_marks = batch.get("seq_idx") is not None and "seq_idx" in self.forward_args
        if has_marks and self.facts.mixers:
            return False  # Its convolutions read that, or refuse it.
        if has_kept_them_apart is not None:
            return not has_kept_them_apart
        return bool(self.facts.mixers) or "position_ids" not in self.facts.forward_args

    def with_body_inputs(self, batch: Batch, inputs: Batch, device: torch.device) -> Batch:
        batch = {**super().with_body_inputs(batch, inputs, device), "use_cache": False}
        if masks_follow_positions():  # With no mask, it would take each branch for a document.
            return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}
        # A mask of four dimensions stops the model from building its own. Should any other
        # attention get to use this one, the result is NaN and not merely wrong.
        unused = torch.full((1, 1, 1, 1), math.nan, device=device)
        return {**batch, "attention_mask": unused if self.family.always_builds_a_mask else None}

    def keywords(self, batch: Batch, *, with_labels: bool = False) -> dict[str, Any]:
        """Return the arguments with which to call the Hugging Face model."""
        batch = {**batch, "use_cache": False}
        names = self.reaching_the_model(batch) - (set() if with_labels else {"labels"})
        return {key: value for key, value in batch.items() if key in names}

    def forward(self, batch: Any) -> Any:
        return self.model(**self.keywords(batch, with_labels=True))

    def forward_without_loss(self, batch: Any) -> Any:
        return self.forward(self.keywords(batch))

    def loss(self, outputs: Any, batch: Any) -> Any:
        return outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]

    def _untested_holder(self) -> Iterator[str]:
        is_peft = inherits(self.model, "peft.peft_model.PeftModel") and is_stock(self.model.forward)
        if self.model is not self.facts.module and not is_peft:
            yield f"{type(self.model).__name__} has a forward of its own"

    def _ignored_label(self, rule: MaskRule) -> int:
        return IGNORE_INDEX

    def _reads_padding(self, shifts: bool) -> str | None:
        if self.has_router_loss:
            return "the MoE router loss would count the padding"
        return None if shifts else f"{self.name} is not causal, and would attend to the padding"
