"""Beneath TRL's DPO, KTO, GRPO, RLOO and distillation, the run is the trainer's own."""

import contextlib
from functools import partial
from unittest import mock

import peft
import pytest
import torch

from composer_masking import MaskingError, attach
from composer_masking.hosts.transformers.losses import POST_TRAINERS
from composer_masking.testing import assert_trainer_exact, show_trained_tokens
from tests.support import sweep, tiny, trainers
from tests.support.runs import flatten
from tests.support.trainers import assert_same_run, fit, fit_sharded, make_trainer, needs_trl

pytestmark = needs_trl
slow = partial(pytest.param, marks=pytest.mark.slow)
EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 8}
# One pass for each bundle of batches, and two passes with cuts inside the prompts.
BOUNDS = [{}, {"max_positions": 7}]


def assert_ours_and_the_same(ours, stock, **tolerance):
    assert "own code" not in ours.printed, ours.printed
    assert_same_run(ours, stock, **tolerance)
    assert ours.total("body_positions") < ours.total("total")


def compare(kind, bounds=BOUNDS, run=fit, **options):
    stock = run(kind=kind, attached=None, **options)
    for bound in bounds:
        assert_ours_and_the_same(run(kind=kind, attached=bound, **options), stock)


@contextlib.contextmanager
def watching_the_models(trainer, sizes):
    """Note the positions of each pass of each model, apart from sampling and start-up."""

    def note(name, module, args):
        if not is_sampling and trainer.state.global_step > 0:
            sizes.setdefault(name, []).append(args[0].numel())

    is_sampling, generate = False, trainer.model.generate

    def sample(*args, **kwargs):
        nonlocal is_sampling
        is_sampling = True
        try:
            return generate(*args, **kwargs)
        finally:
            is_sampling = False

    trainer.model.generate = sample
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    others = [each for each in others if isinstance(each, torch.nn.Module)]
    others = others or list(getattr(trainer, "teacher_models", {}).values())
    for name, model in zip(["policy", "frozen"], [trainer.model, *others], strict=False):
        model.get_input_embeddings().register_forward_pre_hook(partial(note, name))
    yield


@pytest.mark.parametrize("kind", POST_TRAINERS)
def test_the_run_and_its_evaluation_are_the_same(kind):
    compare(kind, **EVALUATED)


@pytest.mark.parametrize("kind", ["DPO", "GRPO", slow("KTO"), slow("RLOO"), slow("Distillation")])
def test_every_model_runs_less_and_within_the_bound(kind):
    settings = {"beta": 0.1, "num_iterations": 2} if kind in ("GRPO", "RLOO") else {}
    ours, theirs = {}, {}
    run = partial(fit, kind, max_steps=4, **settings)
    stock = run(prepare=partial(watching_the_models, sizes=theirs))
    bounded = run({"max_positions": 16}, prepare=partial(watching_the_models, sizes=ours))
    assert_ours_and_the_same(bounded, stock)
    assert max(ours["policy"] + ours["frozen"]) <= 16 < max(theirs["frozen"])
    assert sum(ours["frozen"]) < 0.7 * sum(theirs["frozen"])


def test_a_step_takes_one_pass_where_that_is_cheaper_and_two_where_prompts_are_long():
    assert fit("DPO", {}).total("no_grad_positions") == 0
    long = {"train_dataset": trainers.rows("prompts", common=40)}
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    compare("GRPO", [{}], trainer_options=long, **options)
    assert fit("GRPO", {}, trainer_options=long, **options).total("no_grad_positions") > 0


DPO_LOSSES = """
    sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down
    discopop sft sigmoid_norm
    """.split()
GRPO_LOSSES = "grpo dr_grpo bnpo cispo sapo vespo".split()
SETTINGS = [
    ("DPO", {"loss_type": DPO_LOSSES, "label_smoothing": 0.1, "learning_rate": 0.03}),
    ("DPO", {"use_weighting": True, "ld_alpha": 0.5, "learning_rate": 0.3}),
    ("DPO", {"precompute_ref_log_probs": True, "gradient_checkpointing": True}),
    ("GRPO", {"entropy_coef": 0.1, "use_adaptive_entropy": True, "top_entropy_quantile": 0.5}),
    slow("KTO", {"precompute_ref_log_probs": True}),
    slow("KTO", {"loss_type": "apo_zero_unpaired"}),
    slow("GRPO", {"steps_per_generation": 6, "temperature": 0.7, "beta": 0.1}),
    slow("GRPO", {"steps_per_generation": 2, "num_generations": 2, "num_iterations": 2}),
    slow("GRPO", {"mask_truncated_completions": True, "max_completion_length": 30}),
    slow("GRPO", {"importance_sampling_level": "sequence", "loss_type": "luspo"}),
    slow("Distillation", {"beta": 0.3, "gradient_checkpointing": True}),
    *(slow("GRPO", {"loss_type": name, "num_iterations": 2}) for name in GRPO_LOSSES),
]


@pytest.mark.parametrize(("kind", "settings"), SETTINGS, ids=lambda each: str(each)[:50])
def test_each_loss_and_setting(kind, settings):
    compare(kind, **settings)


def adapted(**options):
    model = tiny.build_model("llama")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("kind", ["DPO", "GRPO", slow("KTO"), slow("RLOO"), slow("Distillation")])
def test_lora_with_checkpointing_and_its_own_weights_as_the_reference(kind):
    def run(**options):
        return fit(model=adapted(), gradient_checkpointing=True, beta=0.1, **options)

    compare(kind, run=run)


def test_a_reference_with_the_same_weights_gives_rewards_of_exactly_nothing():
    for bound in BOUNDS:
        # TRL 1.20 itself runs a reference in another precision once an earlier trainer has had it.
        options = {"ref_model": tiny.build_model("llama")}
        first = fit("DPO", bound, trainer_options=options, bf16=True, max_steps=1).logs[0]
        assert first["rewards/margins"] == first["rewards/accuracies"] == 0


@pytest.mark.parametrize("kind", ["DPO", slow("KTO"), slow("GRPO"), slow("Distillation")])
def test_bf16(kind):
    run = partial(fit, kind, bf16=True, max_steps=1)
    assert_ours_and_the_same(run(BOUNDS[1]), run(), tolerance=0.05)


def test_both_passes_of_a_step_have_the_same_dropout():
    passes = []

    @contextlib.contextmanager
    def watching(trainer):
        def note(module, args, output):
            if trainer.state.global_step == 1:
                passes.append((torch.is_grad_enabled(), output.detach()))

        trainer.model.base_model.model.model.norm.register_forward_hook(note)
        yield

    options = {"disable_dropout": False, "precompute_ref_log_probs": True, "max_steps": 2}
    fit("DPO", BOUNDS[1], model=adapted(lora_dropout=0.5), prepare=watching, **options)
    first, second = (
        [each for is_on, each in passes if is_on == wanted] for wanted in (False, True)
    )
    assert len(second) > 3
    assert all(any(each.equal(other) for other in first) for each in second)


def as_released(model_type):
    model = sweep.tiny_decoder(model_type)
    if hasattr(config := model.config.get_text_config(), "output_router_logits"):
        config.output_router_logits = False  # With it on, the model cannot sample.
    return model


MODELS = ["qwen3_5", "mixtral", *map(slow, ["gemma3", "nemotron_h", "lfm2", "gpt2", "qwen3_5_moe"])]


@pytest.mark.parametrize("kind", ["DPO", slow("GRPO"), slow("Distillation")])
@pytest.mark.parametrize("model", MODELS)
def test_hybrids_multimodal_classes_and_experts(kind, model):
    compare(kind, model=as_released(model), max_steps=2)


@pytest.mark.parametrize("kind", ["DPO", slow("GRPO")])
def test_a_checkpoint_resumes_with_or_without_it(kind, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    fit(kind, {}, folder=tmp_path, **saving)
    resume = partial(fit, kind, resume=str(tmp_path / "checkpoint-2"), max_steps=4)
    ours, stock = resume({}), resume()
    assert_same_run(ours, stock)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", EVALUATED),
        slow("GRPO", {"beta": 0.1, "num_iterations": 2, **EVALUATED}),
        slow("KTO", {"ddp_find_unused_parameters": False}),
        slow("Distillation", {"gradient_checkpointing": True}),
    ],
    ids=lambda each: str(each)[:30],
)
def test_ddp(two_ranks, kind, settings):
    two_ranks.run(compare, kind, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp_does_not_wait_for_a_vision_tower(two_ranks, finds_unused):
    two_ranks.run(compare_with_a_tower, finds_unused)


def compare_with_a_tower(finds_unused):
    run = partial(fit, "DPO", model=as_released("qwen3_5"))
    stock = run(ddp_find_unused_parameters=True)  # It would wait otherwise.
    for bound in BOUNDS:
        assert_ours_and_the_same(run(bound, ddp_find_unused_parameters=finds_unused), stock)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO", "Distillation"])
def test_fsdp2(two_ranks, kind):
    two_ranks.run(compare, kind, run=fit_sharded, **EVALUATED)


def test_a_release_whose_loss_reads_the_prompts_is_left_to_itself():
    own = trainers.trl.DPOTrainer._compute_loss

    def by_length(self, model, inputs, *args):
        return own(self, model, inputs, *args) * inputs["input_ids"].shape[1]

    known = mock.patch("composer_masking.hosts.transformers.losses.is_known_code", lambda _: True)
    with known, mock.patch.object(trainers.trl.DPOTrainer, "_compute_loss", by_length):
        ours, stock = (fit("DPO", each, learning_rate=0.01, **EVALUATED) for each in ({}, None))
        with pytest.raises(MaskingError, match="max_positions is 7, but the trainer's own code"):
            fit("DPO", BOUNDS[1])
    assert "because on a tiny step its gradient above the engine is" in ours.printed
    assert ours.update.equal(stock.update)
    assert_same_run(ours, stock)


def test_scoring_that_is_left_to_the_trainer_is_said_and_keeps_to_the_bound():
    def differs(*args, trains):
        return None if trains else "it differs"

    run = partial(fit, "GRPO", beta=0.1, max_steps=1)
    with mock.patch("composer_masking.hosts.transformers.own_loss.steps.difference", differs):
        ours = run({})
        with pytest.raises(MaskingError, match="max_positions is 7, but .* because it differs"):
            run(BOUNDS[1])
    assert ours.printed.count("own code scores the samples, because it differs") == 1
    assert_same_run(ours, run())


def test_so_does_scoring_that_is_called_in_an_unknown_way():
    renamed = mock.patch(
        "composer_masking.hosts.transformers.own_loss.steps._SCORED", ["policy"] * 4
    )
    with renamed, pytest.raises(MaskingError, match="max_positions is 7, but .* does not know"):
        fit("GRPO", BOUNDS[1], beta=0.1, max_steps=1)


@pytest.mark.parametrize("kind", ["DPO", "GRPO", slow("KTO"), slow("RLOO"), slow("Distillation")])
def test_both_proofs_leave_the_run_as_it_was(kind, tmp_path, capsys):
    @contextlib.contextmanager
    def proving(trainer):
        assert assert_trainer_exact(trainer).gradient_error > 0
        attach(trainer)
        before, (spans,) = flatten(trainer.model), show_trained_tokens(trainer, samples=1)
        assert assert_trainer_exact(trainer).is_own_loss and flatten(trainer.model).equal(before)
        prompt, answer, *_ = (span for span in spans if span.kind != "padding")
        assert prompt.text.startswith("w9 w10") and not prompt.weight and answer.weight
        yield

    assert fit(kind, {}, prepare=proving).update.equal(fit(kind, {}).update)


def test_the_proof_fails_on_a_fault_in_the_second_pass(tmp_path):
    trainer = make_trainer("DPO", str(tmp_path))
    attach(trainer)
    from composer_masking.hosts.transformers.own_loss.bodies import States

    def collect_some(states, own=States.collect):
        own(states)
        if len(states.gradients[0]) > 40:  # The start-up check has fewer.
            states.gradients[0][-3:] = 0

    with (
        mock.patch.object(States, "collect", collect_some),
        pytest.raises(AssertionError, match="not that of its own loss in float64"),
    ):
        assert_trainer_exact(trainer)
