"""`model_export` saves what was trained, changes nothing about the run, and loses no file."""

import shutil

import pytest
import torch
import transformers

from composer_masking import MaskingError
from composer_masking.train import saving
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.support.shims import fsdp_on_cpu
from tests.support.commands import example
from tests.support.ranks import Ranks
from tests.support.tiny import tiny_transformer

LORA = "model.peft_config={peft_type: lora, task_type: CAUSAL_LM, lora_dropout: 0.5}"
STOP_TOKEN = "model.peft_config.trainable_token_indices={embed_tokens: [1], lm_head: [1]}"
TOKENS = torch.arange(12)[None]


def exporting(hub, folder, *overrides, name="mixture"):
    settings = [f"callbacks.model_export.folder={folder}", "max_duration=3ba", "optimizer.lr=0.01"]
    return example(hub, name, *settings, *overrides)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


def test_merging_in_mid_run_leaves_the_run_as_it_was(tiny_hub, tmp_path):
    weights = []
    for keep in ("last", "best"):
        settings = [LORA, "eval_interval=1ba", f"callbacks.model_export.keep={keep}"]
        trainer, _, _ = train_yaml(*exporting(tiny_hub, tmp_path / keep, *settings))
        weights.append(torch.cat([each.flatten() for each in trainer.state.model.parameters()]))
    assert weights[0].equal(weights[1])


def test_an_adapter_on_a_tied_head_unties_it(tiny_hub, tmp_path):
    shutil.copytree(tiny_hub / "llama", tmp_path / "tied")
    tied = tiny_transformer("llama", vocab_size=258, tie_word_embeddings=True)
    tied.save_pretrained(tmp_path / "tied")
    settings = [f"variables.model={tmp_path / 'tied'}", LORA]
    settings += ["model.peft_config.target_modules=[q_proj, lm_head]"]
    trainer, _, _ = train_yaml(*exporting(tiny_hub, tmp_path, *settings))
    trained = trainer.state.model.model.eval()(TOKENS).logits
    torch.testing.assert_close(load(tmp_path)(TOKENS).logits, trained)
    assert not torch.allclose(trained, tied.eval()(TOKENS).logits, atol=1e-2)


def test_generation_stops_at_the_end_of_a_trained_turn(tiny_hub, tmp_path):
    # This template's turns end with token 0, and the model's own EOS is token 1.
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    settings = [f"tokenizer.kwargs.chat_template='{template}'", LORA]
    train_yaml(
        *exporting(tiny_hub, tmp_path, *settings, "callbacks.model_export.precision=bfloat16")
    )
    for part in ("model", "adapter"):
        assert transformers.GenerationConfig.from_pretrained(tmp_path / part).eos_token_id == [1, 0]
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / part).eos_token_id == 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "model").eos_token_id == [1, 0]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "model").torch_dtype == torch.bfloat16


def test_it_replaces_neither_a_strangers_folder_nor_the_runs_own_start(tiny_hub, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(MaskingError, match="which it did not write"):
        train_yaml(*exporting(tiny_hub, tmp_path))
    (tmp_path / "model").rmdir()
    train_yaml(*exporting(tiny_hub, tmp_path))
    with pytest.raises(MaskingError, match="which this run starts from"):
        train_yaml(*exporting(tiny_hub, tmp_path, f"variables.model={tmp_path / 'model'}"))


def test_an_export_that_is_another_model_replaces_nothing(tiny_hub, tmp_path, monkeypatch):
    train_yaml(*exporting(tiny_hub, tmp_path, LORA))
    before = (tmp_path / "model/model.safetensors").read_bytes()
    monkeypatch.setattr(saving, "_merged", lambda model: model.unload())
    with pytest.raises(MaskingError, match="off the trained one's, so it has replaced nothing"):
        train_yaml(*exporting(tiny_hub, tmp_path, LORA, "seed=1"))
    assert (tmp_path / "model/model.safetensors").read_bytes() == before


def test_a_checkpoint_of_an_adapter_holds_all_that_is_trained(tiny_hub, tmp_path):
    more = "model.peft_config={modules_to_save: [norm], trainable_token_indices: [1]}"
    settings = [LORA, more, f"save_folder={tmp_path}", "max_duration=1ba"]
    trainer, _, _ = train_yaml(*example(tiny_hub, "mixture", *settings))
    saved = torch.load(tmp_path / "latest-rank0.pt", weights_only=False)["state"]["model"]
    trained = {name for name, each in trainer.state.model.named_parameters() if each.requires_grad}
    assert saved.keys() == trained and sum("lora_" not in name for name in trained) > 1


def train_sharded(version, *arguments):
    with fsdp_on_cpu(version):
        train_yaml(*arguments, "fsdp_config={mixed_precision: FULL}", records=False)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], [LORA, "model.peft_config.lora_dropout=0", STOP_TOKEN]])
def test_a_sharded_model_is_gathered(tiny_hub, tmp_path, overrides):
    overrides = [*overrides, "optimizer.eps=0.1", "train_loader.dataset.shuffle=false"]
    train_yaml(*exporting(tiny_hub, tmp_path / "one", *overrides))
    with Ranks(2) as ranks:  # Their own, as llm-foundry's export changes MPT's classes for good.
        ranks.run(train_sharded, 1, *exporting(tiny_hub, tmp_path / "two", *overrides))
    one, two = (load(tmp_path / name).state_dict() for name in ("one", "two"))
    torch.testing.assert_close(two, one)
