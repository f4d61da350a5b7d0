"""What callbacks may do in the middle of a step."""

import pytest
import torch
from composer import Callback

from composer_masking import MaskingError
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import expected_for
from tests.hosts.composer.support.training import exact, train
from tests.support import batches
from tests.support.reference import language_model_reference, list_targets
from tests.support.runs import assert_exact, assert_refused


def edit_in_place(state):
    state.batch["labels"][:, :10] = -100


def replace_labels(state):
    state.batch["labels"] = state.batch["labels"].where(torch.arange(32) >= 10, -100)


def replace_batch(state):
    state.batch = dict(state.batch)
    replace_labels(state)


class Edits(Callback):
    def __init__(self, edit):
        self.edit = edit

    def before_train_batch(self, state, logger):
        self.edit(state)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("edit", [edit_in_place, replace_labels, replace_batch])
def test_a_batch_edited_at_before_train_batch_is_trained_as_edited(on_ranks, edit, skip):
    edited = batches.causal()
    edited["labels"][:, :10] = -100
    runs = on_ranks(train, "llama", batches.causal(), exact(skip), callbacks=[Edits(edit)])
    assert_exact(runs, language_model_reference(models.build_model("llama"), edited))
    assert runs[0].last("tokens/step/loss_generating") == len(list_targets(edited))


def test_the_monitor_alone_counts_the_edited_batch():
    run = train("llama", batches.causal(), callbacks=[Edits(edit_in_place)])
    assert run.last("tokens/step/loss_generating") == 22 + 7 + 2 + 6


class AddsWeights(Callback):
    def before_forward(self, state, logger):
        state.batch["loss_mask"] = state.batch["input_ids"] % 2


def test_weights_added_to_a_microbatch_are_refused():
    run = train("llama", batches.causal(), exact(), callbacks=[AddsWeights()], catch=MaskingError)
    assert_refused([run], "changed loss_mask")


@pytest.mark.parametrize("event", ["before_forward", "after_forward", "after_backward"])
def test_a_callback_that_runs_the_model_gets_its_own_logits(event):
    shapes = []

    class RunsTheModel(Callback):
        def run_event(self, current, state, logger):
            if current.value == event:
                own = {"input_ids": torch.ones(6, 40, dtype=torch.long)}
                shapes.append(tuple(state.model(own).logits.shape[:2]))

    run = train("llama", batches.causal(), exact(skip=True), callbacks=[RunsTheModel()])
    assert shapes == [(6, 40)] * 2
    assert_exact([run], expected_for("prompts_masked"))
    assert run.last("tokens/step/head_positions") == 62


def test_a_callback_can_run_the_model_on_the_microbatch_before_the_forward_pass():
    losses = []

    class Compares(Callback):
        def before_forward(self, state, logger):
            losses.append(state.model(state.batch).loss.item())

        def after_loss(self, state, logger):
            losses.append(state.loss.item())

    train("llama", batches.causal(), exact(skip=True), callbacks=[Compares()])
    assert len(losses) == 4
    assert losses[::2] == pytest.approx(losses[1::2], rel=1e-6)
