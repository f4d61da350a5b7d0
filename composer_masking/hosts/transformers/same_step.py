"""Before the first step, require the trainer's own gradient, loss and metrics on a few rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, WeightingOptions
from composer_masking.engine.comparison import Comparer, RunFailed, folded_gradient
from composer_masking.engine.inputs import mappings_in
from composer_masking.engine.stages import KNOWN_INPUTS
from composer_masking.errors import MaskingError, warn
from composer_masking.hosts.transformers.refusals import moved_seam, not_reproducible
from composer_masking.hosts.transformers.router import RouterWeight
from composer_masking.hosts.transformers.switches import as_a_trial, autocast_type
from composer_masking.hosts.transformers.trainer_engine import TrainerEngine, shifts_labels
from composer_masking.masks import MaskRule
from composer_masking.models.probe import excerpt_of, probe_rows
from composer_masking.plan.columns import collate_completions, take_rows
from composer_masking.plan.documents import unpack
from composer_masking.plan.examples import read_examples
from composer_masking.precision import FLOAT32_TOLERANCE, rounding_tolerance


class SameStep:
    """A tiny step, run by the trainer's own ``methods`` and by the engine. All ranks must call."""

    def __init__(
        self, step: TrainerEngine, methods: dict[str, Callable[..., Any]], batches: list[Batch]
    ) -> None:
        self._step, self._trainer, trainer = step, step.trainer, step.trainer
        tiny = map(trainer._prepare_inputs, _two_batches(step, batches))
        self._batches, self._num_items = methods["get_batch_samples"](tiny, 2, trainer.args.device)
        self._training_step = methods["training_step"]
        self._comparison = Comparer(
            step.model,
            step.ranks,
            autocast_type(trainer),
            partial(self._gradient, "trainer", self._run_the_trainer),
        )
        #: The loss and the metrics of the trainer's first run, and of the engine's latest.
        self._logs: dict[str, dict[str, float]] = {}

    def require(self) -> None:
        """Refuse a run that would not stay the same, and settle how the trainer weighs a batch."""
        step, refusals = self._step, []
        step.router_weight = None
        if step.adds_a_router_loss:
            run = partial(self._gradient, "router", partial(self._run_the_trainer, 1))
            step.router_weight = RouterWeight.measure(self._trainer, run)
        for step.reads_the_count in (True, False):
            try:
                gap = self._comparison.gap(partial(self._gradient, "engine", self._run_the_engine))
            except RunFailed as failure:
                raise _refusal(f"on a tiny step {failure}") from None
            try:
                step.ranks.together(self._require_alike)
                if gap.is_small:
                    step.metric_names &= self._logs["trainer"].keys()
                    return
                raise _refusal(
                    f"on a tiny step the trainer's gradient is {gap.error:.1%} off that of the "
                    "model's logits"
                )
            except MaskingError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _run_the_trainer(self, num_batches: int = 2) -> float:
        run = partial(self._training_step, self._step.model)
        return sum(float(run({**batch}, self._num_items)) for batch in self._batches[:num_batches])

    def _run_the_engine(self) -> float:
        return self._step.run(self._batches, self._num_items).loss

    def _gradient(self, name: str, run: Callable[[], float]) -> Tensor:
        trainer, model, device = self._trainer, self._step.model, self._trainer.args.device
        with as_a_trial(trainer, model, in_float32=self._comparison.is_in_float32) as by_mode:
            metrics = by_mode.get("train", {})
            logs = {"loss": run(), **{key: sum(values) for key, values in metrics.items()}}
            if name == "engine" or name not in self._logs:
                self._logs[name] = logs
            # The engine may have moved rows between ranks.
            return self._step.ranks.sum(folded_gradient(model, device))

    def _require_alike(self) -> None:
        trainer, comparison = self._trainer, self._comparison
        expected, logs = self._logs["trainer"], self._logs["engine"]
        tolerance = FLOAT32_TOLERANCE
        if not comparison.is_in_float32:
            tolerance = rounding_tolerance([comparison.run_type], trainer.args.device)
        # With Liger, TRL has no logits to measure.
        if (missing := logs.keys() - expected.keys()) and not trainer.args.use_liger_kernel:
            raise moved_seam(f"the trainer does not count {min(missing)} where it used to")
        # A rounding error can change which logit is the highest.
        for key in (key for key in logs if key in expected and key != "mean_token_accuracy"):
            if not abs(logs[key] - expected[key]) <= tolerance * abs(expected[key]):
                raise _refusal(
                    f"on a tiny step the trainer's {key} is {expected[key]:.5g} and that of the "
                    f"model's logits is {logs[key]:.5g}"
                )
        if extra := sorted(expected.keys() - logs.keys()):
            warn(f"with attach, the trainer does not log {', '.join(extra)}")


def _two_batches(step: TrainerEngine, batches: list[Batch]) -> list[Batch]:
    """Return an excerpt of some rank's batch, and a batch with another number of targets."""
    facts = step.driver.facts
    rule = MaskRule(shifts_labels(facts), is_encoder_decoder=facts.has_decoder)
    mappings = mappings_in(list(map(step.inputs_of, batches)))
    if facts.mixers:  # The trainer's own step may carry one packed document into the next.
        mappings = [unpack(mapping, rule, None, keeps_width=False) for mapping in mappings]
    sources = (read_examples(mapping, rule, WeightingOptions()) for mapping in mappings)
    excerpts = (excerpt_of(source, KNOWN_INPUTS, step.max_positions) for source in sources)
    excerpt = next(
        filter(None, step.ranks.gather_objects(next(filter(None, excerpts), None))), None
    )
    if excerpt is None:  # The first step has no target.
        first, _, third, _ = probe_rows(facts.config)
        parts = [first[:3], third[:2]], [first[3:7], third[2:4]]
        excerpt = collate_completions(*parts, is_encoder_decoder=facts.has_decoder)
    (row, column), *others = rule.weights(excerpt).nonzero().tolist()
    short = take_rows(excerpt, [row] if others else [row, row], len(excerpt["labels"]))
    short["labels"][:, column + 1 :] = IGNORE_INDEX
    return [excerpt, short]


def _refusal(cause: str) -> MaskingError:
    return not_reproducible(
        cause,
        "composer_masking.testing.assert_trainer_exact shows whether the trainer's is right. If it "
        "is, train without attach. If not, try loss_type='nll' in TRL",
    )
