"""Which tokens of a chat are trained, for each shape of template."""

import json

import pytest
import transformers

from composer_masking import MaskingError
from tests.data.support import chat
from tests.support.templates import CHATML, chat_tokenizer

SKY = chat("Sky?", "Blue", "Grass?", ("Green", 0.5))
CALL = {"name": "area", "arguments": {"side": 2}}


def calling(*calls, content=None):
    listed = [{"type": "function", "function": call} for call in calls]
    return {"content": content, "tool_calls": listed}


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("chatml", "{}<|im_end|>"),
        ("default_system", "{}<|im_end|>"),
        ("llama3", "{}<|eot|>"),
        ("always_asks", "{}<|eot|>"),
        ("gemma", "{}</turn>"),
        ("mistral", " {}<|im_end|>"),
        ("eos_at_the_end", "{}<|eot|>"),
        ("two_closers", "{}</turn><|im_end|>"),
        ("strips_reasoning", "{}<|im_end|>"),
        ("strips_all_reasoning", "{}<|eot|>"),
    ],
)
def test_each_answer_is_trained_through_its_end_token(load, template, form):
    loaded = load([SKY], template)
    assert loaded.trained == [[(form.format("Blue"), 1), (form.format("Green"), 0.5)]]
    assert loaded.batch["input_ids"].tolist() == [
        loaded.tokenizer.apply_chat_template(SKY["messages"])
    ]
    assert not loaded.warnings


def test_the_date_stands_still(load):
    loaded = load([SKY], "dated", chat_template_kwargs={"date_string": "1 May 2020"})
    assert loaded.trained == [[("Blue<|eot|>", 1), ("Green<|eot|>", 0.5)]]
    assert loaded.texts[0].startswith("<s>1 May 2020 ")


def test_an_answer_that_repeats_other_text_is_still_found(load):
    loaded = load([chat("assistant", "assistant", "assistant", ("user", 0), "a", "")])
    assert loaded.trained == [[("assistant<|im_end|>", 1), ("<|im_end|>", 1)]]
    assert loaded.batch["labels"][0].ne(-100).nonzero()[0] == 28


def test_each_turn_sees_the_history_that_it_would_at_inference(load):
    loaded = load(
        [chat("1", "<think>a</think>A", "2", "B", "3", "<think>c</think>C")], "strips_reasoning"
    )
    assert loaded.trained == [
        [("<think>a</think>A<|im_end|>", 1)],
        [("B<|im_end|>", 1), ("<think>c</think>C<|im_end|>", 1)],
    ]
    assert "assistant\nA<|im_end|>" in loaded.texts[1]
    assert loaded.spec.get_num_samples_in_batch(loaded.batch) == 1


def test_a_system_prompt_that_only_the_prompt_holds_is_kept(load):
    row = {"messages": [{"role": "system", "content": "S"}, *SKY["messages"]]}
    assert load([row], "moves_the_system").texts == [
        "[INST] S Sky?[/INST] Blue<|im_end|>",
        "[INST] Sky?[/INST] Blue<|im_end|>[INST] S Grass?[/INST] Green<|im_end|>",
    ]


@pytest.mark.parametrize(("template", "end"), [("chatml", "<|im_end|>"), ("mistral", "")])
def test_a_weighted_user_message(load, template, end):
    loaded = load([chat("Sky?", ("Blue", 0), ("Sky?", 0.25), ("Blue", 0), ("Bye", 2))], template)
    assert loaded.trained == [[(f"Sky?{end}", 0.25), (f"Bye{end}", 2)]]


def test_target_responses_and_target_prompts(load):
    assert load([SKY], target_responses="last").trained == [[("Green<|im_end|>", 0.5)]]
    both = load([chat("a", "b", "a long one", ("c", 2))], "mistral", target_prompts="length>=20")
    assert both.trained == [[(" b<|im_end|>[INST] a long one [/INST]", 1), (" c<|im_end|>", 2)]]
    everything = load([chat("a", "b", ("c", 0), "d")], "mistral", target_prompts="all")
    assert everything.trained == [
        [("<s>[INST] a [/INST] b<|im_end|>[INST] ", 1), (" [/INST] d<|im_end|>", 1)]
    ]


def test_a_prompt_is_trained_once_where_turns_are_split(load):
    loaded = load(
        [chat("1", "<think></think>A", "2", "B")], "strips_reasoning", target_prompts="all"
    )
    assert loaded.trained[1] == [
        ("\n<|im_start|>user\n2<|im_end|>\n<|im_start|>assistant\nB<|im_end|>", 1)
    ]


def test_openai_and_sharegpt_give_the_same_tokens(load):
    tool = {"name": "area", "parameters": {"side": "number"}}
    call = {"id": "call_1", "function": {"name": "area", "arguments": '{"side": 2}'}}
    openai = chat("Area?", {"content": None, "tool_calls": [call]}, "4", "It is 4.")
    openai["messages"][2].update(role="tool", tool_call_id="call_1")
    turns = {
        "human": "Area?",
        "function_call": json.dumps(CALL),
        "observation": "4",
        "gpt": "It is 4.",
    }
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    rows = [
        {**openai, "tools": [{"type": "function", "function": tool}]},
        {**sharegpt, "tools": json.dumps([tool])},
    ]
    loaded = load(rows, "tools")
    assert loaded.texts[0] == loaded.texts[1]
    assert loaded.trained[0] == [
        ('call_1 area({"side": 2})<|im_end|>', 1),
        ("It is 4.<|im_end|>", 1),
    ]
    assert not loaded.warnings


def test_a_template_that_wants_null_beside_a_call(load):
    loaded = load([chat("Area?", calling(CALL))], "calls_beside_null")
    assert loaded.trained == [[(json.dumps(CALL) + "<|eot|>", 1)]]


@pytest.mark.parametrize(
    ("template", "row", "field"),
    [
        ("chatml", chat("area", calling(CALL)), r"messages\[1\].tool_calls\[0\]"),
        ("chatml", chat("a", {**calling(CALL), "weight": 0}, "b", "c"), r"tool_calls\[0\]"),
        ("first_call_only", chat("a", calling(CALL, CALL)), r"tool_calls\[1\]"),
        ("first_call_only", chat("a", calling(CALL, content="area")), r"messages\[1\].content"),
        ("strips_all_reasoning", chat("a", "<think>b</think>c"), r"messages\[1\].content"),
        ("chatml", chat("a", {"content": "b", "reasoning_content": "why"}), "reasoning_content"),
        (
            "moves_the_system",
            chat(
                {"role": "tool", "content": "a", "weight": 1},
                {"role": "user", "content": "b"},
                {"role": "assistant", "content": "c"},
            ),
            r"messages\[0\].content",
        ),
    ],
)
def test_what_a_template_drops_is_refused(load, template, row, field):
    with pytest.raises(MaskingError, match=f"rows.jsonl, line 2: .*drops.*{field}"):
        load([chat("fine", "fine"), row], template)


def test_context_that_a_template_drops_is_reported(load):
    (warning,) = load([chat("a", "b"), chat("a", "b", tools=[{"name": "area"}])]).warnings
    assert "leave the tools or a message out" in warning and "1 row, first" in warning


def test_a_templates_own_refusal_names_the_row(load):
    with pytest.raises(MaskingError, match="line 1: .*roles must alternate"):
        load([{"messages": SKY["messages"][1:]}], "gemma")


def test_without_a_template_the_answer_still_ends(load):
    tokenizer = transformers.ByT5Tokenizer()  # A slow one, which gives no offsets.
    loaded = load([chat("a", "é")], tokenizer)
    assert loaded.trained == [[("é<|im_end|></s>", 1)]]  # Its EOS swallows the line break.
    assert "no chat template" in loaded.warnings[0]


def test_a_slow_tokenizer(load):
    tokenizer = transformers.ByT5Tokenizer(chat_template=CHATML.replace("<|im_end|>", "</s>"))
    assert load([SKY], tokenizer).trained == [[("Blue</s>", 1), ("Green</s>", 0.5)]]


def test_a_token_across_the_start_of_an_answer_is_trained(load):
    tokenizer = chat_tokenizer("eos_at_the_end")
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary["ĠB"], state["model"]["merges"] = vocabulary.pop("~"), [["Ġ", "B"]]
    tokenizer._tokenizer = type(tokenizer._tokenizer).from_str(json.dumps(state))
    assert load([SKY], tokenizer).trained[0][0] == (" Blue<|eot|>", 1)


def test_a_seq2seq_model_gets_an_example_for_each_turn(load):
    loaded = load([SKY], "mistral", decoder_only_format=False)
    assert loaded.trained == [[(" Blue<|im_end|>", 1)], [(" Green<|im_end|>", 0.5)]]
    assert loaded.texts[1] == "<s>[INST] Sky? [/INST] Blue<|im_end|>[INST] Grass? [/INST]"
