"""The loader through llm-foundry's own train function."""

import contextlib
from collections import Counter

import pytest
import torch
import transformers
from composer.utils import dist

from composer_masking import MaskingError
from tests.data.support import Loaded, chat, write_jsonl, write_shards
from tests.hosts.composer.support import shims
from tests.hosts.composer.support.foundry import NO_SKIPPING, train_yaml
from tests.support import reference
from tests.support.commands import example
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE
from tests.support.templates import byte_tokenizer

END = "<|im_end|>"
FROZEN = ["optimizer.lr=0.0", "max_duration=1ba"]
OURS = "train_loader.name=masked_finetuning"
CORRECTIONS = [
    chat("Sky?", ("Red", 0), "No.", ("Blue", 2), weight=1.5),
    chat(("Hi", 0.25), "Hello"),
    chat("Sea?", "Wet", weight=0),
]
ORDERS = [
    {"prompt": "1+1=", "response": "2"},
    {"prompt": "Count", "response": " 1 2 3", "weight": 4},
]
# What those rows come to in mixture.yaml, where the orders weigh a half.
WRITTEN_OUT = {
    "corrections": [
        [(f"user: Sky?{END}assistant: Red{END}user: No.{END}assistant: ", 0), (f"Blue{END}", 3)],
        [("user: ", 0), (f"Hi{END}", 0.25), ("assistant: ", 0), (f"Hello{END}", 1)],
    ],
    "orders": [[("1+1=", 0), (f"2{END}", 0.5)], [("Count", 0), (f" 1 2 3{END}", 2)]],
}


@pytest.fixture
def mixture(tiny_hub, tmp_path):
    for name, rows in {"corrections": CORRECTIONS, "orders": ORDERS}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        write_jsonl(tmp_path / f"{name}_eval.jsonl", rows)
    return example(tiny_hub, "mixture", f"variables.data={tmp_path}", *FROZEN)


def run(*arguments, is_sharded=False):
    with shims.fsdp_on_cpu() if is_sharded else contextlib.nullcontext():
        _, logs, recorder = train_yaml(*arguments)
    return logs, recorder.gradients, recorder.batches


def written_out(hub):
    """The weighted gradient, and each source's losses."""
    model = transformers.AutoModelForCausalLM.from_pretrained(hub / "llama").double()
    tokenizer, losses, weights = byte_tokenizer(END), {}, []
    for source, rows in WRITTEN_OUT.items():
        for spans in rows:
            pairs = [(token, w) for text, w in spans for token in tokenizer.encode(text)]
            tokens = torch.tensor([[token for token, _ in pairs]])
            logits = reference.forward(lambda each: model(**each), {"input_ids": tokens}).logits[0]
            for at, (token, weight) in enumerate(pairs):
                if weight:
                    losses.setdefault(source, []).append(
                        reference.cross_entropy(logits[at - 1], token)
                    )
                    weights.append(weight)
    values = [each for source in losses.values() for each in source]
    total = reference.weighted_sum(weights, values) / sum(weights)
    return reference.differentiate(model, {"total": total}), losses


@pytest.mark.parametrize(
    "settings", [[], [NO_SKIPPING, "device_train_microbatch_size=1"]], ids=["skipping", "dense"]
)
def test_the_gradient_and_each_sources_logs(tiny_hub, mixture, on_ranks, settings):
    # Five rows, so that one of two ranks has no last row, in training and in evaluation.
    expected, losses = written_out(tiny_hub)
    for logs, gradients, _ in on_ranks(run, *mixture, *settings, "device_eval_batch_size=2"):
        assert relative_error(gradients[0], expected.gradient) <= TOLERANCE
        assert logs["loss/train/total"][0] == pytest.approx(expected.losses["total"], TOLERANCE)
        assert logs["time/sample"][-1] == 5
        for source, values in losses.items():
            assert logs[f"tokens/source/{source}/loss_generating"] == [len(values)]
            for label in ("train", "eval"):
                logged = logs[f"metrics/{label}/LossPerSource/{source}"][0]
                assert logged == pytest.approx(float(sum(values)) / len(values), TOLERANCE)


@pytest.mark.parametrize("name", ["quickstart", "t5"])
@pytest.mark.parametrize(
    "settings", quick_only([[], ["algorithms=null"]], [[]]), ids=["algorithms", "alone"]
)
def test_changing_the_name_keeps_the_gradient(tiny_hub, name, settings):
    arguments = example(tiny_hub, name, *FROZEN, "max_seq_len=256")
    (_, theirs, _), (_, ours, batches) = run(*arguments), run(*arguments, *settings, OURS)
    assert relative_error(ours[0], theirs[0]) <= TOLERANCE
    assert batches[0]["attention_mask"][:, -1].any()


def test_weights_need_an_algorithm(mixture):
    with pytest.raises(MaskingError, match="'orders' has a weight.*\n  loss_token_weighting: {}"):
        run(*mixture, "algorithms=null")


def test_a_seq2seq_model_needs_its_format(tiny_hub):
    with pytest.raises(MaskingError, match="set decoder_only_format: false"):
        run(*example(tiny_hub, "t5", OURS, "train_loader.dataset.decoder_only_format=null"))


def test_sequence_mean_would_cancel_a_rows_weight(mixture):
    with pytest.warns(UserWarning, match="source 'orders' has no effect"):
        run(*mixture, "algorithms.loss_token_weighting.reduction=sequence_mean")


def test_loss_per_source_needs_nothing_else(tiny_hub, tmp_path):
    rows = [{**ORDERS[0], "source": name} for name in "abababab"]
    data = f"variables.data={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    settings = [data, OURS, "model.additional_train_metrics=[loss_per_source]"]
    logs, *_ = run(
        *example(tiny_hub, "quickstart", *FROZEN, *settings, "algorithms=null", "callbacks=null")
    )
    assert logs["metrics/train/LossPerSource/b"][0] == pytest.approx(logs["loss/train/total"][0])


def test_the_monitor_names_a_column_that_finetuning_drops(tiny_hub, tmp_path):
    rows = [{"turns": [{"input_ids": [2], "labels": [3]}], "loss_mask": [0, 1]}] * 8
    remote = write_shards(tmp_path / "shards", rows, turns="json", loss_mask="json")
    with pytest.warns(UserWarning, match="a loss_mask column, which this loader drops"):
        run(*streamed(tiny_hub, tmp_path, remote), *FROZEN, "algorithms=null")


def test_a_microbatch_holds_what_max_seq_len_allows(tiny_hub, monkeypatch):
    monkeypatch.setattr("composer_masking.plan.costs.ENOUGH_ON_A_CPU", 2**20)
    settings = [OURS, "max_seq_len=1024", "train_loader.dataset.packing_ratio=2.5"]
    trainer, logs, recorder = train_yaml(*example(tiny_hub, "quickstart", *FROZEN, *settings))
    assert len(recorder.batches[0]["labels"]) == logs["time/sample"][-1] == 20
    assert recorder.shapes == [(1, logs["tokens/step/body_positions"][0])]
    trainer.state.model.labels = None
    expected = reference.language_model_reference(trainer.state.model, recorder.batches[0])
    assert relative_error(recorder.gradients[0], expected.gradient) <= TOLERANCE


def test_repeating_and_subsampling(tmp_path):
    path = str(write_jsonl(tmp_path / "rows.jsonl", numbered(4)))
    sources = {"more": {"repeat": 2.5}, "fewer": {"choose": 3}, "none": {"repeat": 0}}
    loaded = Loaded(sources={name: {"data_files": path, **each} for name, each in sources.items()})
    seen = Counter(zip(loaded.batch["source_id"].tolist(), loaded.texts, strict=True))
    assert sorted((source, count) for (source, _), count in seen.items()) == [
        *[(0, 2), (0, 2), (0, 3), (0, 3)],
        *[(1, 1)] * 3,
    ]


def numbered(count):
    return [{"prompt": "p", "response": chr(ord("a") + number)} for number in range(count)]


def streamed(hub, folder, remote):
    keys = [
        "hf_name=null",
        "hf_kwargs=null",
        "split=null",
        f"remote={remote}",
        f"local={folder}/local",
    ]
    arguments = example(hub, "quickstart", *(f"train_loader.dataset.{key}" for key in keys))
    return [each for each in arguments if "max_lost" not in each]


def answers_in_each_step(*arguments):
    *_, batches = run(*arguments)
    mine = [batch["labels"][:, 1:2].flatten().tolist() for batch in batches]
    steps = zip(*dist.all_gather_object(mine), strict=True)
    return [sorted(each for rank in step for each in rank if each != -100) for step in steps]


@pytest.mark.parametrize("is_streamed", [False, True], ids=["file", "shards"])
def test_each_row_comes_once_and_a_resumed_run_goes_on(tiny_hub, tmp_path, two_ranks, is_streamed):
    arguments = example(
        tiny_hub, "quickstart", f"variables.data={write_jsonl(tmp_path / 'a.jsonl', numbered(9))}"
    )
    if is_streamed:
        remote = write_shards(tmp_path / "shards", numbered(9), prompt="str", response="str")
        arguments = streamed(tiny_hub, tmp_path, remote)
    arguments += [
        OURS,
        "train_loader.drop_last=false",
        "global_train_batch_size=4",
        "max_duration=2ep",
    ]
    saving = [
        f"save_folder={tmp_path}/saved",
        "save_interval=1ba",
        "save_num_checkpoints_to_keep=-1",
    ]
    unbroken, _ = two_ranks.run(answers_in_each_step, *arguments, *saving)
    epochs = [[each for step in unbroken[at : at + 3] for each in step] for at in (0, 3)]
    assert len(set(epochs[0])) == len(epochs[0]) == 9
    assert sorted(epochs[0]) == sorted(epochs[1]) and epochs[0] != epochs[1]
    resumed, _ = two_ranks.run(
        answers_in_each_step, *arguments, f"load_path={tmp_path}/saved/ep1-ba4-rank0.pt"
    )
    assert resumed == unbroken[4:]


def test_streams_have_names_weights_and_every_form_of_row(tmp_path):
    tokens = {"input_ids": "ndarray:int32", "labels": "ndarray:int32"}
    ids = torch.tensor([[2, 3], [4, 5]], dtype=torch.int32).numpy()
    shards = {
        "chats": write_shards(tmp_path / "a", [chat("a", ("b", 3))], messages="json"),
        "masked": write_shards(
            tmp_path / "b",
            [{"input_ids": ids[0], "labels": ids[0], "loss_mask": [0, 0.5]}],
            **tokens,
            loss_mask="json",
        ),
        "older": write_shards(tmp_path / "c", [{"input_ids": ids[0], "labels": ids[1]}], **tokens),
    }
    loaded = Loaded(
        streams={name: {"local": path, "weight": 2} for name, path in shards.items()},
        num_canonical_nodes=1,
    )
    assert loaded.trained == [[("b" + END, 6)], [('"', 1)], [("#$" + END, 2)]]
    assert loaded.batch["source_id"].tolist() == [0, 1, 2]


def refusal(**dataset):
    with pytest.raises(MaskingError) as raised:
        Loaded(**dataset)
    return str(raised.value)


def test_a_bad_row_stops_every_rank_before_training(tmp_path, two_ranks):
    rows = [chat("a", "b"), chat("a", "b"), chat("a", ("b", -1))]
    path, shards = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_shards(tmp_path / "b", rows, messages="json"),
    )
    assert all("a.jsonl, line 3" in each for each in two_ranks.run(refusal, data_files=str(path)))
    assert all("b, sample 3: messages[1]" in each for each in two_ranks.run(refusal, local=shards))


def test_a_stream_that_is_not_checked_reports_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr("composer_masking.data.streams._SAMPLED_ROWS", 1)
    rows = [{"prompt": "p", "response": "r" * length} for length in (1, 9, 9)]
    shards = write_shards(tmp_path / "a", rows, prompt="str", response="str")
    (warning,) = Loaded(local=shards, check_rows=False, max_seq_len=4).warnings
    assert "cut an answer short" in warning and "sample 2" in warning


@pytest.mark.slow
def test_ranks_with_unequal_examples_do_not_hang_under_fsdp(mixture, two_ranks):
    settings = ["fsdp_config={mixed_precision: FULL}", "device_eval_batch_size=1"]
    settings += ["eval_loader.dataset.packing_ratio=3", NO_SKIPPING]
    (sharded, *_), _ = two_ranks.run(run, *mixture, *settings, is_sharded=True)
    key = "metrics/eval/LanguageCrossEntropy"
    assert sharded[key] == pytest.approx(run(*mixture)[0][key], TOLERANCE)
