"""`attach` with `max_positions="auto"`, and with `group_by_prefix`."""

import contextlib
import random

import datasets
import pytest

from composer_masking import MaskingError, attach
from tests.support.memory import running_out_past
from tests.support.trainers import KINDS, assert_same_run, fit, make_trainer, needs_trl, rows

AUTO = {"max_positions": "auto"}
DPO = pytest.param("DPO", marks=needs_trl)


@pytest.mark.parametrize("kind", [*KINDS, DPO, pytest.param("GRPO", marks=needs_trl)])
def test_auto_gives_the_same_run_without_checkpointing(kind):
    ours, stock = (fit(kind, x, gradient_checkpointing=True, max_steps=3) for x in (AUTO, None))
    assert "without activation checkpointing" in ours.printed and "own code" not in ours.printed
    assert_same_run(ours, stock)


def compare_after_running_out(kind):
    data = rows("dpo" if kind == "DPO" else "tokens", count=48)
    options = {"trainer_options": {"train_dataset": data}, "per_device_train_batch_size": 4}
    with running_out_past(48) as sizes:
        ours = fit(kind, AUTO, max_steps=2, **options)
    assert max(sizes) > 48
    assert_same_run(ours, fit(kind, max_steps=2, **options))


def test_a_step_that_runs_out_of_memory_repeats(on_ranks):
    on_ranks(compare_after_running_out, "plain")


@needs_trl
def test_also_beneath_the_trainers_own_loss():
    compare_after_running_out("DPO")


def turns():
    draw, made = random.Random(0), []
    for _ in range(16):
        tokens = draw.choices(range(4, 36), k=48)
        made += [tokens + draw.choices(range(4, 36), k=2 + turn) for turn in range(4)]
    draw.shuffle(made)
    return [{"input_ids": row, "labels": [-100] * 48 + row[48:]} for row in made]


def grouped_run(kind, data, groups=True, **options):
    seen = []

    @contextlib.contextmanager
    def watching(trainer):
        collate = trainer.data_collator

        def note(batch):
            seen.extend(tuple(row["input_ids"]) for row in batch)
            return collate(batch)

        trainer.data_collator = note
        yield

    options |= {"trainer_options": {"train_dataset": data}, "gradient_accumulation_steps": 4}
    return fit(kind, {"group_by_prefix": groups}, prepare=watching, **options), seen


@pytest.mark.parametrize("kind", KINDS)
def test_grouping_is_recommended_and_saves_what_was_said(kind):
    data = datasets.Dataset.from_list(turns())
    (plain, _), (grouped, seen) = (grouped_run(kind, data, each) for each in (False, True))
    saving = plain.total("body_positions") / grouped.total("body_positions")
    said = plain.printed.partition("With group_by_prefix=True, a step would run about ")[2]
    assert float(said.split()[0]) == pytest.approx(saving, rel=0.15) and saving > 2
    assert "group_by_prefix" not in grouped.printed + fit(kind, {}, max_steps=1).printed
    assert len(set(seen[:64])) == 64 and sorted(seen[:64]) == sorted(seen[64:])
    assert seen[:64] != seen[64:]


def test_each_rank_gets_whole_runs(two_ranks):
    (_, first), (_, second) = two_ranks.run(grouped_run, "plain", turns())
    assert len({*first[:32], *second[:32]}) == 64 and first[:32] != first[32:]
    assert all(len({row[:48] for row in first[at : at + 8]}) == 2 for at in range(0, 64, 8))


def test_a_grouped_run_resumes_exactly_in_its_second_epoch(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 5, "max_steps": 12}
    whole, _ = grouped_run("plain", turns(), folder=tmp_path, **saving)
    resumed, _ = grouped_run("plain", turns(), resume=f"{tmp_path}/checkpoint-10", max_steps=12)
    assert resumed.update.equal(whole.update)


@pytest.mark.parametrize(
    ("kind", "data", "reason"),
    [
        ("plain", lambda: rows("tokens").to_iterable_dataset(), "is a stream"),
        ("plain", lambda: rows("text"), "has no input_ids"),
        pytest.param("GRPO", lambda: rows("prompts"), "an order of its own", marks=needs_trl),
    ],
)
def test_what_cannot_be_grouped_is_refused(kind, data, reason, tmp_path):
    options = {"trainer_options": {"train_dataset": data()}, "max_steps": 1}
    with pytest.raises(MaskingError, match=reason):
        attach(make_trainer(kind, str(tmp_path), **options), group_by_prefix=True)


@needs_trl
def test_pairs_are_grouped_by_their_prompts():
    prompts = [" ".join(f"w{token}" for token in row["input_ids"][:48]) for row in turns()]
    pairs = [
        {"prompt": f"{x} w{n % 30 + 4} ", "chosen": "w5", "rejected": "w6"}
        for n, x in enumerate(prompts)
    ]
    options = {"trainer_options": {"train_dataset": datasets.Dataset.from_list(pairs)}}
    options |= {"gradient_accumulation_steps": 4}
    plain, grouped = (fit("DPO", {"group_by_prefix": x}, **options) for x in (False, True))
    assert grouped.total("body_positions") < 0.5 * plain.total("body_positions")
