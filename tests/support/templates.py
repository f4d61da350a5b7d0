"""Small chat templates, each with the shape of a family of real ones."""

import tokenizers

from tests.support.foundry import byte_tokenizer

_ASK = "{% if add_generation_prompt %}"
_CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
_CHATML_ASK = _ASK + "<|im_start|>assistant{{ '\\n' }}{% endif %}"
CHATML = "{% for m in messages %}" + _CHATML_TURN + "{% endfor %}" + _CHATML_ASK
_HEADERS = (
    "{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>"
    "{% endfor %}"
)
_HEADER = "<|head|>assistant<|/head|>{{ '\\n\\n' }}"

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
