"""An agent's trace gives the same tokens and targets, whichever API has written it."""

import json

import pytest

from composer_masking import MaskingError
from tests.data.support import chat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
DECLARED = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
SYSTEM, ASKED, THOUGHT, ANSWER = "Be brief.", "Rain in Cork?", "I should look.", "Yes, heavy."
ARGUMENTS, RESULT = {"city": "Cork"}, {"rain": 9}


def openai(arguments=ARGUMENTS, thought=None):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    thought = thought or {"content": "Wait.", "reasoning_content": THOUGHT}
    return {
        "tools": [{"type": "function", "function": DECLARED}],
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": ASKED},
            {"role": "assistant", "tool_calls": [call], **thought},
            {"role": "tool", "tool_call_id": "c1", "content": json.dumps(RESULT)},
            {"role": "assistant", "content": ANSWER},
        ],
    }


def text(words, kind="text"):
    return {"type": kind, "text": words}


ITEMS = [
    {"type": "message", "role": "user", "content": [text(ASKED, "input_text")]},
    {"type": "reasoning", "id": "r1", "summary": [text(THOUGHT, "summary_text")]},
    {"type": "message", "id": "m1", "role": "assistant", "content": [text("Wait.", "output_text")]},
    {
        "type": "function_call",
        "call_id": "c1",
        "name": "weather",
        "arguments": json.dumps(ARGUMENTS),
    },
    {"type": "function_call_output", "call_id": "c1", "output": json.dumps(RESULT)},
    {"type": "reasoning", "id": "r2", "summary": [], "encrypted_content": "gAAA"},
    {"type": "message", "role": "assistant", "status": "completed", "content": ANSWER},
]
RESPONSES = {"instructions": SYSTEM, "tools": [{"type": "function", **DECLARED}]}
TRACES = {
    "Anthropic": {
        "system": [text(SYSTEM)],
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": ASKED},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": THOUGHT, "signature": "Eq"},
                    {"type": "redacted_thinking", "data": "Em"},
                    text("Wait."),
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c1",
                        "content": [text(json.dumps(RESULT))],
                    }
                ],
            },
            {"role": "assistant", "content": [text(ANSWER)]},
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [DECLARED]}],
        "contents": [
            {"parts": [{"text": ASKED}]},
            {
                "role": "model",
                "parts": [
                    {"text": THOUGHT, "thought": True},
                    {"text": "Wait."},
                    {"functionCall": {"id": "c1", "name": "weather", "args": ARGUMENTS}},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "weather", "response": RESULT}}],
            },
            {"role": "model", "parts": [{"text": ANSWER}]},
        ],
    },
    "Responses": {**RESPONSES, "input": ITEMS[:5], "output": ITEMS[5:]},
    "Responses to a text": {**RESPONSES, "input": ASKED, "output": ITEMS[1:]},
    "its items as messages": {"system": SYSTEM, "tools": RESPONSES["tools"], "messages": ITEMS},
    "encoded twice": openai(json.dumps(json.dumps(ARGUMENTS))),
    "a reasoning part": openai(thought={"content": [text(THOUGHT, "reasoning"), text("Wait.")]}),
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}{{ m.tool_call_id }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("name", TRACES)
def test_it_is_read_as_the_same_chat(load, name):
    loaded = load([openai(), TRACES[name]], chat_template=TEMPLATE)
    assert loaded.texts[1] == loaded.texts[0] and loaded.trained[1] == loaded.trained[0]
    (call, _), (answer, _) = loaded.trained[1]
    assert call.startswith(f"<think>{THOUGHT}</think>Wait.") and "Cork" in call
    assert answer == f"{ANSWER}<|im_end|>" and not loaded.warnings


def test_an_image_in_a_trace_is_refused(load):
    with pytest.raises(MaskingError, match=r"line 1: messages\[0\].*only text parts"):
        load([chat({"content": [{"type": "image", "source": {}}]}, "A cat.")])


WON, LOST = (chat("Is it?", "Hm.", "Well?", answer)["messages"] for answer in ("Yes.", "No."))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": WON, "rejected_response": "No."},
        {"messages": WON, "rejected_messages": LOST},
        {"chosen_messages": WON, "rejected_messages": json.dumps(LOST)},
    ],
)
def test_two_whole_chats_are_a_pair(load, row):
    loaded = load([row])
    assert loaded.trained == [[("Yes.<|im_end|>", 1)], [("No.<|im_end|>", 1)]]
    assert loaded.batch["desirable"].tolist() == [True, False] and not loaded.warnings


def test_any_other_layout_gets_a_stub_that_works_once_it_is_filled_in(load, tmp_path, monkeypatch):
    rows = [{"case": {"q": "Is it?"}, "steps": ["Yes."]}]
    with pytest.raises(MaskingError, match="preprocessing_fn: my_rows:convert") as refusal:
        load(rows)
    stub = str(refusal.value).partition("my_rows.py:\n  ")[2]
    assert "row['case']" in stub and "row['steps']" in stub
    filled = stub.replace("...", "row['case']['q']", 1).replace("...", "row['steps'][0]")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rows.py").write_text(filled)
    assert load(rows, preprocessing_fn="my_rows:convert").trained[0][0][0].startswith("Yes.")
