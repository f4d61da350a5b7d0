"""Small chat templates, each with the shape of a family of real ones."""

import json

import tokenizers
import transformers

_ASK = "{% if add_generation_prompt %}"
_CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
_CHATML_ASK = _ASK + "<|im_start|>assistant{{ '\\n' }}{% endif %}"
CHATML = "{% for m in messages %}" + _CHATML_TURN + "{% endfor %}" + _CHATML_ASK
_HEADERS = (
    "{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>"
    "{% endfor %}"
)
_HEADER = "<|head|>assistant<|/head|>{{ '\\n\\n' }}"
_CALLS = (
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}"
)


def _turns(answer, *, ask="", end="<|eot|>"):
    """Other messages are written plainly. ``ask`` follows the header of a generation prompt."""
    return (
        "{% for m in messages %}<turn>{{ m.role }}:{% if m.role == 'assistant' %}"
        f"{answer}{end}"
        "{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}"
        f"{_ASK}<turn>assistant:{ask}"
        "{% endif %}"
    )


TEMPLATES = {
    "chatml": CHATML,
    "default_system": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>"
    "{{ '\\n' }}{% endif %}" + CHATML,
    "llama3": "<s>" + _HEADERS + _ASK + _HEADER + "{% endif %}",
    "dated": "<s>{{ date_string }} {{ strftime_now('%f') }}"
    + _HEADERS
    + _ASK
    + _HEADER
    + "{% endif %}",
    "always_asks": "<s>" + _HEADERS + _HEADER,
    "gemma": "<s>{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}</turn>"
    "{{ '\\n' }}{% endfor %}" + _ASK + "<turn>model{{ '\\n' }}{% endif %}",
    "mistral": "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    "eos_at_the_end": "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{{ '\\n' }}"
    "{% endfor %}" + _ASK + "assistant: {% else %}{{ eos_token }}{% endif %}",
    "two_closers": "{% for m in messages %}{{ m.role }}: {{ m.content }}</turn>{{ eos_token }}"
    "{% endfor %}" + _ASK + "assistant: {% endif %}",
    "strips_reasoning": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}" + _CHATML_ASK,
    "strips_all_reasoning": "{% for m in messages %}{{ m.role }}: "
    "{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}"
    + _ASK
    + "assistant: <think>{% endif %}",
    "moves_the_system": "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}",
    "tools": "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.id }} {{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}" + _CHATML_ASK,
    "first_call_only": "{% for m in messages %}{{ m.role }}: {% if m.tool_calls %}"
    "{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}<|eot|>"
    "{% endfor %}" + _ASK + "assistant: {% endif %}",
    "calls_beside_null": "{% for m in messages %}{{ m.role }}: {% if m.content is none %}"
    "{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}<|eot|>"
    "{% endfor %}" + _ASK + "assistant: {% endif %}",
    # The next role's header ends a turn.
    "next_header": "{% for m in messages %}{{ {'user': '<turn>', 'tool': '<|head|>'}.get(m.role, "
    "'<|im_start|>') }}{{ m.content }}"
    + _CALLS
    + "{% endfor %}"
    + _ASK
    + "<|im_start|>{% endif %}",
    # A turn is closed, and a call gets its id, only when another message follows.
    "closes_late": "{% for m in messages %}<turn>{{ m.content }}"
    + _CALLS
    + "{% if m.tool_calls and not loop.last %}#{{ m.tool_calls[0].id }}{% endif %};"
    "{% if m.role != 'assistant' or not loop.last %}{{ '\\n' }}<|eot|>{% endif %}{% endfor %}"
    + _ASK
    + "<turn>{% endif %}",
    "call_has_its_own_end": _turns(
        "{{ m.content }}" + _CALLS, end="{{ '</turn>' if m.tool_calls else '<|eot|>' }}"
    ),
    "ends_before_the_call": _turns("{{ m.content }}{{ '<|eot|>' if m.tool_calls }}" + _CALLS),
    # The prompt opens a reasoning block, and the finished turn begins otherwise.
    "opens_reasoning": _turns(
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}</think>"
        "{% else %}<think></think>{% endif %}{{ m.content }}" + _CALLS,
        ask="<think>{{ '\\n' }}",
    ),
    "writes_only_filled_reasoning": _turns(
        "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
        ask="<think>",
    ),
    "closes_reasoning": _turns(
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}" + _CALLS,
        ask="{% if not enable_thinking %}<think></think>{% endif %}",
    ),
    "reasons_on_request": _turns(
        "{% if deep_thinking %}<think>{{ m.reasoning_content }}{% endif %}</think>{{ m.content }}",
        ask="<think>{{ '' if deep_thinking else '</think>' }}",
    ),
    "opens_in_words": _turns("{{ m.content }}", ask="Here I think:"),
    "needs_tools": "{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    + _turns("{{ m.content }}" + _CALLS),
    "arguments_as_text": _turns(
        "{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}"
        "{% endfor %}{{ m.content }}"
    ),
    "nine_character_ids": _turns(
        "{% for call in m.tool_calls %}{{ call.id if call.id | length == 9 else raise_exception("
        "'nine') }}{% endfor %}{{ m.content }}" + _CALLS
    ),
    "embeds_results": _turns(
        _CALLS + "{% for r in m.tool_responses %}[{{ r.response }}]{% endfor %}{{ m.content }}"
    ),
    "quotes_the_question": _turns("{{ messages[loop.index0 - 1].content }} {{ m.content }}"),
    "repeats_text_beside_a_call": _turns(
        "{{ m.content }}" + _CALLS + "{{ m.content if m.tool_calls }}"
    ),
    "writes_a_note": _turns("{{ m.note }}{{ m.content }}"),
}


def chat_tokenizer(template="chatml", *, adds=None):
    """``adds`` is what the tokenizer makes of a text $A of its own accord."""
    tokenizer = byte_tokenizer("<|endoftext|>")
    special = ["<|im_start|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]
    tokenizer.add_special_tokens({"additional_special_tokens": special, "bos_token": "<s>"})
    tokenizer.chat_template = TEMPLATES.get(template, template)
    if adds is not None:
        tokens = [(each, tokenizer.convert_tokens_to_ids(each)) for each in ("<s>", "<|im_end|>")]
        processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=tokens)
        tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def with_merges(tokenizer, *merges, adds_a_space=False):
    """Each merge is two tokens with a space between. A rare byte makes room for its result."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    state["model"]["merges"] = [merge.split() for merge in merges]
    for merge, spare in zip(merges, "~`^|", strict=False):
        vocabulary[merge.replace(" ", "")] = vocabulary.pop(spare)
    state["pre_tokenizer"]["add_prefix_space"] = adds_a_space
    tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(state))
    return tokenizer


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer(pad_token):
    """One token per byte, so that a test can count tokens without it."""
    alphabet = [
        "<|endoftext|>",
        "<|im_end|>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    ]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token=pad_token,
        additional_special_tokens=["<|endoftext|>"],
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
