"""What `inspect` does with this library's loader, which needs no trainer."""

from composer_masking.audit.inspect.inspection import Inspection
from composer_masking.audit.inspect.one_row import describe_row, find_row
from composer_masking.config import StepOptions
from composer_masking.data.settings import read_settings
from composer_masking.models.driver import HuggingFaceDriver
from tests.data.support import write_jsonl
from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

ROWS = [{"prompt": "Say it:", "response": answer} for answer in ("ab", "cde", "f" * 20)]


def loader_of(path):
    dataset = {"data_files": str(path), "max_seq_len": 16, "shuffle": False}
    return {"name": "masked_finetuning", "dataset": dataset}


def test_a_loader_is_walked_counted_and_judged(tmp_path):
    config = {
        "model": {"name": "hf_causal_lm"},
        "train_loader": loader_of(write_jsonl(tmp_path / "rows.jsonl", ROWS)),
        "global_train_batch_size": 3,
        "device_train_microbatch_size": 3,
    }
    driver = HuggingFaceDriver(tiny_transformer("llama"))
    tokenizer = byte_tokenizer("<|im_end|>")
    report = Inspection(config, tokenizer, driver, options=StepOptions()).run()
    # Two answers keep their end token, and the third has room for 9 of its 20 letters.
    assert report.totals["targets"] == 3 + 4 + 9
    assert report.skipping["shared"] == 2 * len("Say it:")
    cut, refusal = sorted(report.findings, key=lambda finding: finding.kind)
    assert (cut.kind, cut.where[-6:]) == ("answers_cut", "line 3")
    assert refusal.cure.startswith("set max_seq_len to 28")


def test_one_row_is_found_and_shown(tmp_path):
    loader = loader_of(write_jsonl(tmp_path / "rows.jsonl", ROWS))
    sources = [("train_loader", each) for each in read_settings(loader["dataset"]).sources]
    where, source, record = find_row(sources, "rows.jsonl:2")
    (spans,) = describe_row(where, loader, source, record, byte_tokenizer("<|im_end|>")).samples
    assert [(span.kind, span.text) for span in spans] == [
        ("prompt", "Say it:"),
        ("trained", "cde<|im_end|>"),
    ]
