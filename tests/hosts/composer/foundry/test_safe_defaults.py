"""By default no run is ruined, no file is lost, and the model that comes out works."""

import json
import math
import re
import shutil
import signal
import tarfile
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from composer import Callback
from llmfoundry import registry
from safetensors.torch import load_file, save_file

from composer_masking import MaskingError
from composer_masking.audit.yamls.reading import read_config
from composer_masking.hosts.composer.foundry.validation import validate
from tests.data.support import chat, write_jsonl
from tests.hosts.composer.foundry.support import ctrl_c_in
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import (
    CHATS,
    ROOT,
    assert_same_weights,
    command,
    example,
    held_out_losses,
    init,
    weights_in,
)
from tests.support.templates import CHAT_TEMPLATE
from tests.support.tiny import tiny_transformer

TRAIN = ["train", "train.yaml"]
RUN = Path("output/rows-sft")


@pytest.fixture
def model(tiny_hub):
    """A copy of the tiny Llama, which a test may change."""
    return Path(shutil.copytree(tiny_hub / "llama", "llama"))


def written():
    return read_config(Path("train.yaml"), [])


def edit(path, **values):
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


class Diverges(Callback):
    """At a high rate, the third step is finite itself and leaves weights that overflow."""

    def batch_end(self, state, logger):
        if state.timestamp.batch == 3 and state.optimizers[0].param_groups[0]["initial_lr"] > 1e-3:
            state.model.model.lm_head.weight.data *= math.inf


def test_a_run_that_diverges_keeps_what_was_good_and_goes_on_more_slowly(model):
    registry.callbacks.register("test_diverges", func=Diverges)
    init(model, CHATS)
    run = [*TRAIN, "callbacks.test_diverges={}", "save_interval=1ba", "eval_interval=2ba"]
    command(*run, "optimizer.lr=0.01", "max_duration=2ba")
    shutil.copytree(RUN / "model", "good")
    failed = command(*run, "optimizer.lr=0.01", "max_duration=5ba", status=2)
    assert "step 4 has NaN or infinity" in failed.stderr and "optimizer.lr=1.0e-03" in failed.stderr
    assert_same_weights("good", RUN / "model")
    resumed = command(*run, "optimizer.lr=1.0e-03", "max_duration=5ba", "scheduler.alpha_f=1")
    assert "Resuming after step 2." in resumed.stderr and "5 steps" in resumed.stdout
    assert all(weight.isfinite().all() for weight in weights_in(RUN / "model").values())
    log = (RUN / "train.log").read_text()
    assert re.findall(r"lr-AdamW/group0: ([\d.]+)", log)[-1] == "0.0010"


def test_the_line_whose_loss_is_not_finite_is_named(model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][
        transformers.AutoTokenizer.from_pretrained(model)("~")[0].ids
    ] = math.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    init(model, [*CHATS[:2], chat("~", "No."), *CHATS[2:5]])
    assert "rows.jsonl, line 3. It has not changed" in command(*TRAIN, status=2).stderr
    assert not (RUN / "model").exists()


def test_weight_decay_is_scaled_by_the_rate_and_the_log_has_both_rate_and_norm(model):
    init(model, CHATS)
    settings = ["optimizer={lr: 0.01, weight_decay: 0.1}", "scheduler.t_warmup=0ba"]
    trainer, logs, recorder = train_yaml("train.yaml", *settings, "max_duration=1ba")
    unused = weights_in(model)["model.embed_tokens.weight"][200]
    decayed = trainer.state.model.model.get_input_embeddings().weight[200]
    torch.testing.assert_close(decayed, unused * (1 - 0.01 * 0.1), rtol=1e-6, atol=0)
    assert logs["lr-AdamW/group0"] and logs["gradient_norm"][0] > 1.5
    assert recorder.gradients[0].norm().item() == pytest.approx(1, abs=1e-4)  # It is clipped.


def test_a_decay_that_the_optimizer_would_not_scale_is_refused(tiny_hub):
    run = example(tiny_hub, "chat", "optimizer={name: decoupled_adamw, weight_decay: 0.1}")
    assert_bad_input(command("train", *run, status=2), "set optimizer.name=adamw")


@pytest.mark.parametrize(
    ("rows", "is_a_chat"),
    [
        ([{"instruction": "Add.", "input": "1, 2", "output": "3"}], True),
        ([{"prompt": "1 + 2?", "response": "3"}], True),
        ([{"prompt": "1 + 2?", "chosen": "3", "rejected": "4"}], True),
        ([{"prompt": "user: 1 + 2?<|im_end|>assistant: ", "response": "3"}], False),
        ([{"prompt": "### Instruction:\n1 + 2?\n### Response:\n", "response": "3"}], False),
        ([{"text": "1 + 2 = 3"}], False),
    ],
    ids=["alpaca", "plain", "pair", "templated", "headings", "text"],
)
def test_plain_rows_are_trained_as_the_model_will_be_asked(model, rows, is_a_chat):
    init(model, rows)
    assert written()["train_loader"]["dataset"].get("as_chat", False) == is_a_chat
    assert written()["model"]["attn_implementation"] == "sdpa"


def test_a_model_without_a_template_gets_the_rows_as_they_are(model):
    edit(model / "tokenizer_config.json", chat_template=None)
    init(model, [{"prompt": "1 + 2?", "response": "3"}])
    assert "as_chat" not in written()["train_loader"]["dataset"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_under_lora_the_token_that_ends_a_turn_is_trained(model, is_tied):
    tiny_transformer("llama", vocab_size=258, tie_word_embeddings=is_tied).save_pretrained(model)
    init(model, CHATS, "--lora")
    command(*TRAIN, "max_duration=2ba")
    before, after = weights_in(model), weights_in("output/rows-lora/model")
    for name in ("model.embed_tokens.weight", "lm_head.weight")[not is_tied :]:
        assert (before[name] != after[name]).any(1).nonzero().tolist() == [[1]]


def lacking_its_head(model):
    weights = load_file(model / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def with_a_larger_tokenizer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(model)


def from_transformers_5(model):
    config = json.loads((model / "config.json").read_text())
    del config["rope_theta"], config["rope_scaling"]
    config["rope_parameters"] = {"rope_theta": 500_000.0, "rope_type": "default"}
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("spoil", "message", "commands"),
    [
        (lacking_its_head, "such as lm_head.weight", ["train", "check"]),
        (with_a_larger_tokenizer, "the tokenizer has 259 tokens", ["train", "check", "inspect"]),
        (from_transformers_5, "add {'rope_theta': 500000.0}", ["train", "check", "inspect"]),
    ],
)
def test_a_model_that_would_be_misread_is_refused(model, spoil, message, commands):
    init(model, CHATS, "--lora")
    spoil(model)
    assert_bad_input(command("init", model, "rows.jsonl", status=2), message)
    for name in commands:
        assert message in command(name, "train.yaml", status=2).stderr


def test_a_later_config_is_refused_under_llmfoundry_too_and_the_cure_works(model):
    init(model, CHATS)
    from_transformers_5(model)
    with pytest.raises(MaskingError, match="is from a later Transformers"):
        train_yaml("train.yaml", "max_duration=1ba")
    edit(model / "config.json", rope_theta=500_000.0)
    train_yaml("train.yaml", "max_duration=1ba")


def test_another_librarys_serious_warning_is_shown(model):
    weights = {**load_file(model / "model.safetensors"), "model.extra.weight": torch.ones(2)}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    init(model, CHATS)
    assert "were not used when initializing" in command(*TRAIN, "max_duration=1ba").stderr


def test_training_on_keeps_the_users_files_and_the_config(model):
    init(model, CHATS, "--lora")
    folder = Path("output/rows-lora")
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text("Mine.")
    command(*TRAIN, "max_duration=1ba")
    names = ["model/README.md", "model/model.gguf", "model/onnx/a.onnx", "adapter/README.md"]
    for path in (folder / name for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("Mine.")
    command(*TRAIN, "max_duration=2ba")
    assert {(folder / name).read_text() for name in [*names, "config.yaml"]} == {"Mine."}
    assert json.loads((folder / "export.json").read_text())["step"] == 2
    assert read_config(folder / "config-2.yaml", []) == {**written(), "max_duration": "2ba"}


def test_a_resume_names_what_has_changed_behind_the_config(model):
    Path("turns.jinja").write_text(CHAT_TEMPLATE)
    Path("cleaning.py").write_text("def clean(row):\n    return row\n")
    settings = ["chat_template=turns.jinja", "preprocessing_fn=cleaning:clean"]
    init(model, CHATS, "--lora")
    run = [*TRAIN, *(f"train_loader.dataset.{each}" for each in settings)]
    command(*run, "max_duration=1ba")
    other = Path("other")
    tiny_transformer("llama", vocab_size=258, seed=1).save_pretrained(other)
    for path, content, name in [
        (Path("turns.jinja"), CHAT_TEMPLATE.replace(": ", " says ").encode(), "the chat template"),
        (Path("cleaning.py"), b"def clean(row):\n    return {**row}\n", "cleaning:clean"),
        (
            model / "model.safetensors",
            (other / "model.safetensors").read_bytes(),
            "starting weights",
        ),
    ]:
        before = path.read_bytes()
        path.write_bytes(content)
        assert name in command(*run, "max_duration=2ba", status=2).stderr
        path.write_bytes(before)
    assert "Resuming after step 1." in command(*run, "max_duration=2ba").stderr


def test_a_resume_notices_another_reward(tiny_hub):
    shutil.copy(ROOT / "yamls/grpo.yaml", "train.yaml")
    Path("paying.py").write_text("def pay(completions):\n    return list(map(len, completions))\n")
    _, *settings = example(tiny_hub, "grpo", "algorithms.policy_optimization.reward=paying:pay")
    run = [
        *TRAIN,
        *settings,
        "eval_loader=null",
        "eval_first=false",
        "save_folder=saved",
        "autoresume=true",
    ]
    command(*run, "max_duration=1ba")
    Path("paying.py").write_text("def pay(completions):\n    return [1] * len(completions)\n")
    assert "the reward paying:pay" in command(*run, "max_duration=2ba", status=2).stderr


def test_a_run_of_the_first_release_goes_on_with_the_rows_and_settings_that_it_had(model):
    """It maps a CSV with a label, cuts a third of the targets, and has a seed and a large decay."""
    with tarfile.open(ROOT / "tests/fixtures/run-folder-v1.tar.gz") as archive:
        archive.extractall(filter="data")
    command(*TRAIN, ctrl_c_in(4), status=130)
    resumed = command(*TRAIN)
    assert "Resuming after step 4." in resumed.stderr and held_out_losses(resumed) == [6.187, 4.959]
    adapter = load_file("output/started/adapter/adapter_model.safetensors")
    torch.testing.assert_close(adapter, load_file("unbroken.safetensors"), atol=1e-4, rtol=0)


def test_the_summary_says_that_a_model_got_worse_and_shows_its_answers(model):
    init(model, CHATS)
    said = command(*TRAIN, "--best", "optimizer.lr=3", "max_duration=2ba").stdout
    assert "The model got worse: its held-out loss went from" in said and "the best" not in said
    shown = re.findall(r"Held-out prompt: .*\n  before \((.*?)\).*\n  after \((.*?)\)", said)
    assert len(shown) == 3 and {*sum(shown, ())} <= {"stops", "does not stop"}


def test_a_model_that_has_learnt_is_shown_to_answer_and_to_stop(model):
    init(model, [chat(f"{n}?", "Yo") for n in range(48)])
    said = command(*TRAIN, "optimizer.lr=0.03", "max_duration=24ba").stdout
    assert said.count("after (stops): Yo\n") == 3 and "worse" not in said


def test_sigterm_leaves_a_checkpoint(model):
    init(model, CHATS)
    run = [*TRAIN, "max_duration=3ba", "save_interval=1dur"]
    command(*run, ctrl_c_in(2), f"callbacks.test_ctrl_c.number={signal.SIGTERM:d}", status=143)
    assert "Resuming after step 2." in command(*run).stderr


def test_a_user_who_is_logged_in_gets_a_gated_model(model, monkeypatch):
    init(model, CHATS)
    assert "use_auth_token" not in validate(written(), "train")["model"]
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "hf_made_up")
    assert validate(written(), "train")["model"]["use_auth_token"] is True
    assert "hf_made_up" not in init(model, CHATS).output
    assert written()["model"]["use_auth_token"] is True


def test_another_seed_gives_another_order_and_the_same_held_out_rows(model):
    init(model, CHATS)
    runs = [
        train_yaml("train.yaml", f"seed={n}", f"run_name=a{n}", "max_duration=1ep") for n in (1, 2)
    ]
    first, second = ([row for batch in run[2].batches for row in batch["where"]] for run in runs)
    assert first != second and sorted(first) == sorted(second)


def test_llm_foundrys_own_loader_may_not_lose_a_third_either(tiny_hub):
    run = ["train", *example(tiny_hub, "quickstart", "max_duration=1ba")]
    refusal = command(*run, "train_loader.dataset.max_lost=0.2", status=2)
    assert_bad_input(
        refusal, "(33%) at max_seq_len 128, and max_lost is 0.2; set max_seq_len to 196"
    )


def test_prompts_without_room_count_as_lost(tiny_hub):
    write_jsonl(
        Path("prompts.jsonl"),
        [{"prompt": "p" * (3 if n < 6 else 60), "item": "p"} for n in range(40)],
    )
    dataset = "train_loader.dataset={data_files: prompts.jsonl}"
    run = example(tiny_hub, "grpo", dataset, "eval_loader=null", "max_duration=1ba")
    run += ["algorithms.policy_optimization.max_new_tokens=8", "eval_first=false"]
    with pytest.raises(MaskingError, match="loses 34 of its 40 prompts.*set max_seq_len to 68"):
        train_yaml(*run, "max_seq_len=64")
    train_yaml(*run, "max_seq_len=68")
