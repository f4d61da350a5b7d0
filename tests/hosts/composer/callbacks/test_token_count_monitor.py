import pytest
import torch
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_masking import (
    MaskingError,
    TokenCountMonitor,
    get_num_tokens_in_batch,
    get_token_counts,
)
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import expected_for
from tests.hosts.composer.support.training import Logs, evaluator, exact, make_trainer, train
from tests.support import batches
from tests.support.commands import ROOT
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, rank_rows


def tokens(run):
    return {key[7:]: values[-1] for key, values in run.logs.items() if key.startswith("tokens/")}


def test_every_key_on_two_ranks(two_ranks):
    # Targets per row: 2, 28, 0, 15 on one rank, and 2, 3, 6, 5 on the other.
    steps = [batches.without_targets([2])] * 2
    for run in two_ranks.run(train, "llama", steps, exact(), microbatch_size=1):
        assert tokens(run) == {
            "step/total": 111,
            "step/loss_generating": 61,
            "step/padding": 145,
            "step/effective": 61,
            "step/body_positions": 256,
            "step/head_positions": 256,
            "step/shared_positions": 0,
            "step/no_grad_positions": 0,
            "step/bytes_exchanged": 0,
            "microbatch/loss_generating_min": 0,
            "microbatch/loss_generating_max": 28,
            "microbatch/empty": 1,
            "rank/loss_generating_min": 16,
            "rank/loss_generating_max": 45,
            "rank/body_positions_min": 128,
            "rank/body_positions_max": 128,
            "cumulative/total": 222,
            "cumulative/loss_generating": 122,
        }


@pytest.mark.parametrize(
    ("algorithms", "options", "effective"),
    [
        (exact(reduction="sequence_mean"), {}, 64 / sum(1 / n for n in (2, 28, 1, 15, 2, 3, 6, 5))),
        ([], {}, 64 / sum(1 / n for n in (2, 28, 1, 15, 2, 3, 6, 5))),
        ([], {"foundry_counts": True, "accumulate_train_batch_on_tokens": True}, 62),
    ],
    ids=["sequence_mean", "stock_by_rows", "stock_by_tokens"],
)
def test_effective_follows_the_weights_really_given(on_ranks, algorithms, options, effective):
    for run in on_ranks(train, "llama", batches.causal(), algorithms, microbatch_size=1, **options):
        assert tokens(run)["step/effective"] == pytest.approx(effective)
        assert tokens(run)["step/loss_generating"] == 62


def test_alone_it_only_observes(on_ranks):
    batch = batches.labelled_padding()
    (watched, *_), (stock, *_) = (
        on_ranks(train, "llama", batch, monitor=on) for on in (True, False)
    )
    assert torch.equal(watched.gradients[0], stock.gradients[0])
    assert {key: watched.logs[key] for key in stock.logs} == stock.logs
    assert tokens(watched)["step/loss_generating"] == 103


def test_alone_it_says_when_it_has_to_assume_the_shift():
    model = models.OwnModel(models.tensor_loss)
    model.shift_labels = None
    assert train(model, batches.causal()).warned("set shift_labels in token_count_monitor") == 1


UNCOUNTABLE = {
    "no 'labels'": lambda batch: {"input_ids": batch["input_ids"], "y": batch["labels"]},
    "loss_mask holds -100": lambda batch: {**batch, "loss_mask": batch["labels"]},
    "is a Tensor": lambda batch: batch["input_ids"],
}


class TakesAnything(models.OwnModel):
    def forward(self, batch):
        return super().forward(batch if isinstance(batch, dict) else {"input_ids": batch})

    def loss(self, logits, batch):
        return logits.square().mean()


def watch_with_one_bad_rank(reason):
    good = rank_rows(batches.causal())
    is_last_rank = dist.get_global_rank() == dist.get_world_size() - 1
    bad = UNCOUNTABLE[reason](good) if is_last_rank else good
    return train(TakesAnything(None), [bad, bad, good], shard=False)


@pytest.mark.parametrize("reason", UNCOUNTABLE)
def test_alone_it_says_once_what_it_cannot_count_and_the_run_goes_on(on_ranks, reason):
    for run in on_ranks(watch_with_one_bad_rank, reason):
        assert run.warned("cannot count") == run.warned(reason) == 1
        assert len(run.logs["loss/train/total"]) == 3
        assert run.logs["tokens/cumulative/loss_generating"] == [62]


def test_alone_a_wrong_shift_of_its_own_does_not_end_the_run():
    monitor = TokenCountMonitor(shift_labels=False)
    run = train("llama", batches.causal(), monitor=False, callbacks=[monitor])
    assert (run.warned("leave shift_labels out"), run.time["batch"]) == (1, 1)


@pytest.mark.parametrize(
    ("function", "num_warnings"),
    [
        (get_num_tokens_in_batch, 1),
        (lambda batch: int(batch["attention_mask"].sum()), 1),
        (get_token_counts, 0),
    ],
)
def test_alone_it_names_the_counting_function_that_a_data_spec_needs(function, num_warnings):
    options = {"data_spec": {"get_num_tokens_in_batch": function}}
    run = train("llama", [batches.causal()] * 2, accumulate_train_batch_on_tokens=True, **options)
    assert run.warned("pass composer_masking.get_token_counts") == num_warnings
    error = relative_error(run.gradients[0], expected_for("prompts_masked").gradient)
    assert error > 0.05 if num_warnings else error <= TOLERANCE


def ten_tokens():
    return {key: value[:2, :5] for key, value in batches.dense().items()}


def count_with_checkpoints(folder, duration, **options):
    logs, seven = Logs(), {key: value[:1, :7] for key, value in batches.dense().items()}
    trainer = make_trainer(
        models.build_model("llama"),
        [ten_tokens()] * 3,
        algorithms=exact(),
        callbacks=TokenCountMonitor(),
        loggers=logs,
        eval_dataloader=evaluator(seven),
        eval_interval="2ba",
        max_duration=duration,
        save_folder=str(folder),
        **options,
    )
    trainer.fit()
    trainer.close()
    return logs.values["tokens/cumulative/total"]


def test_the_counter_skips_evaluation_and_survives_a_resume(tmp_path):
    assert count_with_checkpoints(tmp_path, "2ba") == [10, 20]
    assert count_with_checkpoints(tmp_path, "3ba", autoresume=True) == [30]


def test_a_checkpoint_of_format_version_1_still_opens(tmp_path):
    path = ROOT / "tests/fixtures/checkpoint-v1.pt"
    saved = torch.load(path, weights_only=False)["state"]["callbacks"]["TokenCountMonitor"]
    assert saved == {"format_version": 1, "total": 20, "loss_generating": 16}
    assert count_with_checkpoints(tmp_path, "3ba", load_path=str(path)) == [30]


def test_the_counter_is_exact_past_2_to_the_53():
    monitor = TokenCountMonitor()
    monitor.load_state_dict({"format_version": 1, "total": 2**60 + 1, "loss_generating": 0})
    run = train("llama", ten_tokens(), exact(), monitor=False, callbacks=[monitor])
    assert tokens(run)["cumulative/total"] == 2**60 + 11
    assert {type(value) for value in monitor.state_dict().values()} == {int}


def test_a_newer_format_is_refused():
    with pytest.raises(MaskingError, match="format version 2.*upgrade composer-masking"):
        TokenCountMonitor().load_state_dict({"format_version": 2})


def train_on_replicated_rows():
    rows = [{"input_ids": row, "labels": row} for row in batches.dense()["labels"][:1, :4]]
    loader = DataLoader(rows, sampler=dist.get_sampler(rows, num_replicas=1, rank=0))
    logs = Logs()
    options = {"algorithms": exact(skip=True), "callbacks": TokenCountMonitor(), "loggers": logs}
    make_trainer(models.build_model("llama"), loader, **options).fit()
    return logs.values["tokens/step/total"]


def test_replicas_count_once(two_ranks):
    assert two_ranks.run(train_on_replicated_rows) == [[4], [4]]
