"""Each private name and behaviour of Composer that the library relies on."""

import gc
import weakref

import composer
import pytest
import torch
from composer import Callback, DataSpec, Trainer

from composer_masking import LossTokenWeighting, MaskingError, TokenCountMonitor
from composer_masking.hosts.composer.link import TRAINER_NAMES
from tests.hosts.composer.support.models import build_model, tensor_loss
from tests.hosts.composer.support.training import evaluator, exact, make_trainer, train
from tests.support.batches import causal


@pytest.mark.parametrize("name", TRAINER_NAMES)
def test_the_trainer_has(name):
    assert hasattr(make_trainer(build_model(tensor_loss), [causal()]), name)


class Calls(Callback):
    """Notes each event, and each call of a method that it watches."""

    def __init__(self):
        self.names = []

    def run_event(self, event, state, logger):
        self.names.append(event.value)

    def watch(self, owner, *names):
        def noting(name, function):
            return lambda *args, **kwargs: (self.names.append(name), function(*args, **kwargs))[1]

        vars(owner).update({name: noting(name, getattr(owner, name)) for name in names})

    def between(self, first, last):
        return self.names[self.names.index(first) : self.names.index(last) + 1]


def test_the_order_of_calls_in_a_step():
    calls, spec = Calls(), DataSpec([causal()])
    trainer = make_trainer(build_model("llama"), spec, microbatch_size=8, callbacks=calls)
    assert trainer._train_data_spec is spec
    calls.watch(spec, "get_num_tokens_in_batch", "split_batch", "microbatch_transforms")
    calls.watch(trainer, "_train_microbatches", "_train_microbatch", "_compute_and_log_metrics")
    calls.watch(trainer._original_model, "eval_forward")
    trainer.fit()
    expected = (
        "get_num_tokens_in_batch after_dataloader batch_start split_batch "
        "_train_microbatches before_train_batch "
        "microbatch_transforms _train_microbatch before_forward after_forward before_loss "
        "after_loss before_backward after_backward eval_forward after_train_batch "
        "_compute_and_log_metrics batch_end"
    ).split()
    assert calls.between(expected[0], "batch_end") == expected


def test_the_order_of_calls_in_an_evaluation():
    calls = Calls()
    trainer = make_trainer(build_model("llama"), [causal()], callbacks=calls)
    one_microbatch = evaluator({key: value[:3] for key, value in causal().items()})
    calls.watch(one_microbatch.dataloader, "split_batch")
    calls.watch(trainer, "_eval_loop")
    calls.watch(trainer._original_model, "eval_forward", "update_metric")
    trainer.eval(one_microbatch)
    expected = (
        "_eval_loop eval_start eval_batch_start split_batch eval_before_forward eval_forward "
        "eval_after_forward update_metric eval_batch_end eval_end"
    ).split()
    assert calls.between("_eval_loop", "eval_end") == expected


class LossOfOne(Callback):
    def before_backward(self, state, logger):
        state.loss = state.loss * 0 + 1


def train_with_counts_of_one():
    spec = {"get_num_tokens_in_batch": lambda batch: {"total": 5, "loss_generating": 1}}
    options = {"data_spec": spec, "accumulate_train_batch_on_tokens": True, "cut": 1}
    return train(tensor_loss, causal(), callbacks=[LossOfOne()], **options)


def test_counts_of_one_make_composer_average_over_all_microbatches(two_ranks):
    for run in two_ranks.run(train_with_counts_of_one):
        assert run.last("loss/train/total") == pytest.approx(1)
        assert run.time == {"batch": 1, "sample": 8, "token": 10}


def test_train_metrics_see_the_microbatch_as_it_was_before_the_forward_event():
    class HideLabels(Callback):
        def before_forward(self, state, logger):
            state.batch["labels"] = torch.zeros_like(state.batch["labels"])

    runs = [train("llama", causal(), callbacks=each) for each in ([], [HideLabels()])]
    assert len({run.last("metrics/train/LanguageCrossEntropy") for run in runs}) == 1


def test_the_trainer_is_as_it_was_after_a_fit():
    spec = DataSpec([causal()])
    trainer = make_trainer(build_model("llama"), spec, algorithms=exact(skip=True))
    trainer.fit()
    assert trainer._train_data_spec is spec
    assert trainer.accumulate_train_batch_on_tokens is False
    assert not {"_train_microbatch", "_train_microbatches"} & vars(trainer).keys()
    assert "run_event" not in vars(trainer.engine)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("build", [LossTokenWeighting, TokenCountMonitor])
def test_an_unsupported_version_fails_at_start_up(monkeypatch, build):
    monkeypatch.setattr(composer, "__version__", "0.33.0")
    with pytest.raises(MaskingError, match=r"0\.33\.0 is not supported.*>=0\.32\.1,<0\.33"):
        build()


def test_a_moved_name_fails_before_the_first_step(monkeypatch):
    trainer = make_trainer(build_model("llama"), [causal()], algorithms=exact())
    monkeypatch.delattr(Trainer, "_train_microbatch")
    with pytest.raises(MaskingError, match="has no _train_microbatch; composer-masking needs"):
        trainer.fit()
