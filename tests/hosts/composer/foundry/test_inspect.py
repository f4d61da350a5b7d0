import pytest

from tests.data.support import write_jsonl
from tests.hosts.composer.support.foundry import train_yaml
from tests.support.commands import example, report, run


def rows_of(*lengths):
    return [{"prompt": "p" * prompt, "response": "r" * response} for prompt, response in lengths]


def findings(found):
    return {each["kind"]: each["count"] for each in found["findings"]}


@pytest.fixture
def inspect(tiny_hub, tmp_path):
    def inspect_rows(rows, *arguments, through=report, name="quickstart"):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = [f"variables.data={data}", "max_seq_len=16", "global_train_batch_size=2"]
        settings.append("train_loader.dataset.shuffle=false")
        return through("inspect", tiny_hub, name, *settings, *arguments)

    return inspect_rows


def test_totals_spread_and_savings(inspect):
    found = inspect(rows_of((2, 1), (3, 2), (4, 3), (5, 9)), "device_train_microbatch_size=1")
    assert found["totals"] == {"slots": 64, "real_tokens": 33, "targets": 19}
    assert found["per_row"]["targets"] == {"min": 2, "median": 3, "p90": 10, "max": 10}
    # The kept microbatch has no target, and its head runs on one position.
    assert found["skipping"] == {"body": 23, "head": 20, "stock_head": 64, "shared": 6}
    assert (found["rows"], found["is_complete"], found["findings"]) == (4, True, [])
    assert found["samples"][0] == [
        {"kind": "prompt", "tokens": 2, "text": "pp", "weight": 0},
        {"kind": "trained", "tokens": 2, "text": "r<|im_end|>", "weight": 1},
        {"kind": "padding", "tokens": 12, "text": "", "weight": 0},
    ]


def test_what_a_step_saves_within_max_positions(inspect):
    rows = [{"prompt": "p" * 10 + end, "response": "r"} for end in "ab"]
    setting = "algorithms.skip_masked_tokens.max_positions=4"
    # The ten letters in common run twice. Each row adds two, as its last token predicts nothing.
    line = "For a step's 26 tokens, a rank would run 14 positions with gradients and 10 without."
    assert line in " ".join(inspect(rows, setting, through=run).stdout.split())
    found = inspect(rows, setting, "algorithms.skip_masked_tokens.keep_keys=false")
    assert found["no_grad_positions"] == 0
    assert "training would stop, because an example needs 12 positions" in found["notes"][0]


def test_a_seq2seq_row_shows_both_sides(inspect):
    found = inspect(rows_of((2, 1), (3, 20)), name="t5")
    assert [span["kind"] for span in found["samples"][0]] == [
        "input",
        "padding",
        "trained",
        "padding",
    ]
    assert findings(found) == {"answers_cut": 1}


def test_a_limit_on_batches(inspect):
    found = inspect(rows_of(*[(2, 1)] * 8), "--max-batches", 3, "--samples", 0)
    assert (found["rows"], found["is_complete"], found["samples"]) == (6, False, [])


@pytest.mark.parametrize(
    ("lengths", "arguments", "expected"),
    [
        ([(10, 5), (10, 6), (10, 30), (2, 2)], [], {"answers_cut": 2}),
        ([(16, 1), (3, 0), (2, 2), (2, 2)], [], {"rows_dropped": 2}),
        ([(2, 2)] * 5, [], {"last_batch_dropped": 1}),
        ([(2, 2)] * 5, ["train_loader.drop_last=false", "--world-size", 2], {"rows_repeated": 1}),
        ([(6, 5)] * 8, ["train_loader.dataset.packing_ratio=2"], {"packing_leftovers": 4 * 6}),
        (
            [(2, 2), (10, 5)],
            ["tokenizer.kwargs.padding_side=left", "train_loader.dataset.target_prompts=all"],
            {"labelled_padding": 1},
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_the_finetuning_loader_loses(inspect, lengths, arguments, expected):
    found = findings(inspect(rows_of(*lengths), *arguments))
    assert found == expected | ({"rows_copied": len(lengths)} if len(lengths) > 4 else {})


def test_what_the_text_loader_loses(tiny_hub, tmp_path):
    from streaming import MDSWriter

    with MDSWriter(out=str(tmp_path / "text"), columns={"text": "str"}) as writer:
        for text in ["ab<|endoftext|>cd<|endoftext|>"] * 7 + ["a"]:
            writer.write({"text": text})
    arguments = [f"variables.data={tmp_path / 'text'}", "tokenizer.kwargs.pad_token=<|endoftext|>"]
    found = report("inspect", tiny_hub, "mpt_pretrain", *arguments)
    assert findings(found) == {"eos_never_trained": 14, "rows_without_targets": 1}


def test_text_from_the_data_stays_text(inspect):
    rows = [{"prompt": "[bold red]a[/] :smile: \x1b[2J\u202e", "response": "é漢\r\n"}] * 2
    result = inspect(rows, "max_seq_len=64", through=run)
    assert r"[bold red]a[/] :smile: \x1b[2J\u202e" in result.stdout
    assert "\x1b" not in result.stdout
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["trained", "8", "×1", r"é漢\r\n<|im_end|>"] in lines
    assert [line[0] for line in lines[1:4]] == ["prompt", "trained", "padding"]


def test_no_weights_are_loaded(inspect):
    found = inspect(rows_of((2, 1), (3, 2)), "model.pretrained_model_name_or_path=/no/such/model")
    assert found["rows"] == 2
    assert "the estimate assumes trimming alone" in found["notes"][0]


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("quickstart", "device_train_microbatch_size=8"),
        ("quickstart", "algorithms.skip_masked_tokens.remove_padding=false"),
        ("quickstart", "algorithms.skip_masked_tokens.max_positions=24"),
        ("quickstart", "variables.model={hub}/mixtral"),
        ("packed_chat", "algorithms.loss_token_weighting.isolate_documents=true"),
        ("mpt_pretrain", "model.attn_config.attn_uses_sequence_id=true"),
        ("t5", "max_seq_len=128"),
    ],
)
def test_the_estimate_is_what_training_runs(tiny_hub, name, override):
    settings = [override.format(hub=tiny_hub), "train_loader.dataset.shuffle=false"]
    found = report("inspect", tiny_hub, name, *settings, "--max-batches", 1)
    estimate = {**found["skipping"], "no_grad": found["no_grad_positions"]}
    _, logs, _ = train_yaml(*example(tiny_hub, name, *settings, "max_duration=1ba"))
    for part in ("body", "head", "shared", "no_grad"):
        assert [estimate[part]] == logs[f"tokens/step/{part}_positions"]
