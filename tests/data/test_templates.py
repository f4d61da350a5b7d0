"""Which tokens of a chat are trained, for each shape of template."""

import json

import pytest
import transformers

from composer_masking import MaskingError
from tests.data.support import chat
from tests.support.templates import CHATML, chat_tokenizer, with_merges

SKY = chat("Sky?", "Blue", "Grass?", ("Green", 0.5))
CALL = {"name": "area", "arguments": {"side": 2}}


def calling(*calls, content=None):
    listed = [{"type": "function", "function": call} for call in calls]
    return {"content": content, "tool_calls": listed}


def inference_prompts(tokenizer, row, **arguments):
    messages = row["messages"]
    return [
        tokenizer.apply_chat_template(
            messages[:at], add_generation_prompt=True, return_dict=False, **arguments
        )
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def tool_use(**more):
    row = chat("Area?", {**calling(CALL, content=""), **more}, "4", "Four.")
    row["messages"][2]["role"] = "tool"
    return row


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
        ("call_has_its_own_end", "{}<|eot|>"),
    ],
)
def test_each_answer_is_trained_through_its_end_token(load, template, form):
    loaded = load([SKY], template)
    assert loaded.trained == [[(form.format("Blue"), 1), (form.format("Green"), 0.5)]]
    assert loaded.batch["input_ids"].tolist() == [
        loaded.tokenizer.apply_chat_template(SKY["messages"], return_dict=False)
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
    assert loaded.batch["num_samples"].sum() == 1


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


# Transformers 5 drops a null content, and gives reasoning under each of its names.
on_transformers_4 = pytest.mark.skipif(transformers.__version__ >= "5", reason="see above")


@on_transformers_4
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


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_no_token_spans_a_prompt_and_its_answer(load, adds_a_space):
    tokenizer = with_merges(chat_tokenizer("eos_at_the_end"), "Ġ B", adds_a_space=adds_a_space)
    loaded = load([SKY], tokenizer)
    assert loaded.trained == [[("Blue<|eot|>", 1)], [("Green<|eot|>", 0.5)]]
    assert loaded.contexts == inference_prompts(tokenizer, SKY)


def test_a_seq2seq_model_gets_an_example_for_each_turn(load):
    loaded = load([SKY], "mistral", decoder_only_format=False)
    assert loaded.trained == [[(" Blue<|im_end|>", 1)], [(" Green<|im_end|>", 0.5)]]
    assert loaded.texts[1] == "<s>[INST] Sky? [/INST] Blue<|im_end|>[INST] Grass? [/INST]"


AREA = 'area{"side": 2}'
REASONED = chat("Sky?", {"content": "Blue", "reasoning_content": "Hm"})


@pytest.mark.parametrize(
    ("template", "row", "answers"),
    [
        ("next_header", SKY, ["Blue<turn>", "Green<turn>"]),
        ("next_header", tool_use(), [f"{AREA}<|head|>", "Four.<turn>"]),
        ("closes_late", SKY, ["Blue;\n<|eot|>", "Green;\n<|eot|>"]),
        ("call_has_its_own_end", tool_use(), [f"{AREA}</turn>", "Four.<|eot|>"]),
        ("opens_reasoning", SKY, ["</think>Blue<|eot|>", "</think>Green<|eot|>"]),
        (
            "opens_reasoning",
            tool_use(reasoning_content="Hm"),
            [f"Hm</think>{AREA}<|eot|>", "</think>Four.<|eot|>"],
        ),
        ("writes_only_filled_reasoning", SKY, ["</think>Blue<|eot|>", "</think>Green<|eot|>"]),
        ("closes_reasoning", SKY, ["Blue<|eot|>", "Green<|eot|>"]),
        ("closes_reasoning", tool_use(), [f"{AREA}<|eot|>", "Four.<|eot|>"]),
        ("reasons_on_request", SKY, ["Blue<|eot|>", "Green<|eot|>"]),
    ],
)
def test_each_answer_follows_inferences_prompt_and_stops(load, template, row, answers):
    loaded = load([row], template)
    assert [text for example in loaded.trained for text, _ in example] == answers
    assert loaded.contexts == inference_prompts(loaded.tokenizer, row)
    assert not loaded.warnings


def test_a_call_is_trained_as_the_model_would_write_it(load):
    trained = load([tool_use()], "closes_late").trained
    assert trained == [[(f"{AREA};\n<|eot|>", 1)], [("Four.;\n<|eot|>", 1)]]


@pytest.mark.parametrize(
    ("template", "answer"), [("strips_all_reasoning", "Blue"), ("opens_in_words", "Here it is")]
)
def test_a_prompt_that_the_answer_leaves_open_is_kept_and_reported(load, template, answer):
    row = chat("Sky?", answer)
    loaded = load([row], template)
    assert loaded.trained == [[(f"{answer}<|eot|>", 1)]]
    assert loaded.contexts == inference_prompts(loaded.tokenizer, row)
    (warning,) = loaded.warnings
    assert "does not close what inference's prompt opens" in warning


def test_reasoning_that_the_prompt_rules_out_is_reported_with_a_cure_that_works(load):
    (warning,) = load([REASONED], "closes_reasoning").warnings
    assert "whole prompt" in warning
    assert warning.endswith("set chat_template_kwargs: {enable_thinking: true}")
    cured = load([REASONED], "closes_reasoning", chat_template_kwargs={"enable_thinking": True})
    assert (cured.trained, cured.warnings) == ([[("<think>Hm</think>Blue<|eot|>", 1)]], [])


@pytest.mark.parametrize(
    ("template", "cure"),
    [
        ("reasons_on_request", "set chat_template_kwargs: {deep_thinking: true}"),
        pytest.param(
            "writes_only_filled_reasoning", "under the key thinking", marks=on_transformers_4
        ),
    ],
)
def test_dropped_reasoning_is_refused_with_the_cure_for_that_template(load, template, cure):
    with pytest.raises(MaskingError, match="drops .*reasoning_content") as raised:
        load([REASONED], template)
    assert cure in str(raised.value)


def test_an_end_token_inside_a_call_is_reported(load):
    (warning,) = load([tool_use()], "ends_before_the_call").warnings
    assert "inside a tool call" in warning


@pytest.mark.parametrize(
    ("template", "row", "words"),
    [
        ("quotes_the_question", SKY, r"writes messages\[0\] inside the turn of messages\[1\]"),
        ("repeats_text_beside_a_call", chat("a", calling(CALL, content="b")), "repeats .*content"),
        ("{{ missing.name }}", SKY, "fails on every such chat.*chat_template_kwargs"),
    ],
)
def test_a_template_that_cannot_give_a_turn_is_blamed(load, template, row, words):
    with pytest.raises(MaskingError, match=words):
        load([row], template)


def test_an_answer_may_quote_its_question_or_open_the_chat(load):
    assert load([chat("Sky?", "Sky? Blue")]).trained == [[("Sky? Blue<|im_end|>", 1)]]
    assert load([{"messages": chat("", "zq")["messages"][1:]}]).trained == [[("zq<|im_end|>", 1)]]


@pytest.mark.parametrize(
    ("template", "tools", "call"),
    [
        ("needs_tools", [{"name": "area"}], AREA),
        ("needs_tools", None, AREA),
        ("arguments_as_text", None, AREA),
        ("nine_character_ids", None, f"call00001{AREA}"),
    ],
)
def test_a_call_reaches_the_template_in_the_form_that_it_takes(load, template, tools, call):
    loaded = load([{**tool_use(), "tools": tools}], template)
    assert loaded.trained == [[(f"{call}<|eot|>", 1), ("Four.<|eot|>", 1)]]


@pytest.mark.parametrize(
    ("template", "result"), [("embeds_results", "[{'m2': 4}]"), ("needs_tools", ':{"m2": 4}')]
)
def test_tool_responses_are_read_and_not_trained(load, template, result):
    responses = [{"name": "area", "response": {"m2": 4}}]
    row = chat("Area?", {**calling(CALL, content="Four."), "tool_responses": responses})
    loaded = load([row], template)
    trained = [text for example in loaded.trained for text, _ in example]
    assert (trained, loaded.warnings) == ([f"{AREA}<|eot|>", "Four.<|eot|>"], [])
    assert result in loaded.texts[-1]


def test_an_unknown_key_that_is_trained_is_not_called_ignored(load):
    row = chat("Sky?", {"content": "Blue", "note": "Well, "})
    (warning,) = load([row], "writes_a_note").warnings
    assert "trains on" in warning and "'note, in a message'" in warning
    cured = load([row], "writes_a_note", ignore_columns=["note"])
    assert (cured.trained, cured.warnings) == ([[("Blue<|eot|>", 1)]], [])
