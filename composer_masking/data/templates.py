"""Render a chat with a tokenizer's template, and learn the template's habits from probe chats."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from composer_masking.data.messages import ASSISTANT, Message, plain_message, with_tool_responses
from composer_masking.data.rows import Chat
from composer_masking.errors import MaskingError, NeedsSetting, quote
from composer_masking.lookup import read_template

#: Stands in for a text, to show where a template puts it. No filter changes letters and digits.
MARK = "zq7mark"
ANOTHER_TEMPLATE = "use another template, as the dataset's chat_template"
# It writes what llm-foundry does for a tokenizer without a template.
_CHATML = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_EOS_AT_THE_END = "{% if messages[-1]['role'] == 'assistant' %}{{ eos_token }}{% endif %}"


class Ending(NamedTuple):
    """How to make a chat's last answer end with the token that stops generation."""

    token: str | None
    #: From the end of the answer's own text through that token.
    closing: str
    #: What the template writes after the token, at the end of a chat.
    trailer: str
    #: The part of ``closing`` that the template writes only when another message follows.
    missing: str


class _CallFormat(NamedTuple):
    """The form in which a template takes a tool call."""

    null_content: bool = False
    text_arguments: bool = False
    nine_character_ids: bool = False


class Template:
    """A tokenizer's chat template, and what probe chats have shown about its habits."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        now = datetime.now()  # Or midnight could fall between two renderings of one chat.
        self._arguments = {"date_string": now.strftime("%d %b %Y"), **arguments}
        self._endings: dict[tuple[bool, bool], Ending] = {}
        chosen = arguments.get("chat_template") or tokenizer.chat_template
        self.is_borrowed = chosen is None
        if self.is_borrowed:
            ending = "" if "<|im_end|>" in tokenizer.get_added_vocab() else _EOS_AT_THE_END
            chosen = _CHATML + ending
        if isinstance(chosen, str):
            # It may name one of the tokenizer's, or a file. Later changes to those do not count.
            chosen = read_template("chat_template", tokenizer.get_chat_template(chosen))
            # Transformers 5 passes a template no function of ours, so the dates are written in.
            self._arguments["chat_template"] = _DATE.sub(
                lambda call: json.dumps(now.strftime(call[2])), chosen
            )
        #: The template, or the tokenizer's templates by their names.
        self.source: str | dict[str, str] = chosen

    def render(self, chat: Chat, stop: int | None = None, *, as_prompt: bool = False) -> str:
        """Render the first ``stop`` messages, with the generation prompt if ``as_prompt``."""
        messages = chat.messages[:stop]
        has_calls = any("tool_calls" in message.values for message in messages)
        call_format = self._call_format if has_calls else _CallFormat()
        try:
            return self._render(messages, chat.tools, as_prompt, call_format or _CallFormat())
        except Exception as error:
            cure = "mend the row, or the template"
            if call_format is None or not self._try(_probe(2, has_tools=bool(chat.tools))):
                cure = (
                    "it fails on every such chat, so give it any variable that it lacks under "
                    f"chat_template_kwargs, or {ANOTHER_TEMPLATE}"
                )
            raise MaskingError(
                f"the chat template refuses these messages with {str(error)[:200]!r} (roles: "
                f"{quote([message.values['role'] for message in messages])})",
                cure,
            ) from None

    def ending(self, *, has_tools: bool = False, is_call: bool = False) -> Ending:
        # A tokenizer may have a second template for chats with tools.
        if (has_tools, is_call) not in self._endings:
            find = self._call_ending if is_call else self._answer_ending
            self._endings[has_tools, is_call] = find(has_tools)
        return self._endings[has_tools, is_call]

    def has_written(self, prompt: str) -> bool:
        """Return whether a plain prompt already ends a user's turn as this template does."""
        return bool(self._after_a_question) and self._after_a_question in prompt

    @cached_property
    def _after_a_question(self) -> str:
        asked = Chat([plain_message("", "user", MARK)], None)
        return self.render(asked, as_prompt=True).rpartition(MARK)[2].strip().partition("\n")[0]

    def reasoning_switches(self) -> Iterator[tuple[str, bool, "Template"]]:
        """Yield each variable that may switch reasoning, a value, and the template with it."""
        names = {*re.findall(r"\b\w*(?:think|reason)\w*", str(self.source).replace("\\n", " "))}
        names_first = sorted(names, key=lambda name: (name != "enable_thinking", name))
        for name, value in itertools.product(names_first, (False, True)):
            yield name, value, Template(self._tokenizer, {**self._arguments, name: value})

    @property
    def samples(self) -> list[str]:
        # They change when a date that the template writes does.
        system = plain_message("", "system", MARK)
        probes = [_probe(2), _probe(2, has_tools=True)]
        probes += [Chat([system, *probe.messages], probe.tools) for probe in probes]
        return list(map(self._try, probes))

    @cached_property
    def added_tokens(self) -> list[str]:
        """The spellings that are always one token, the longest first."""
        tokens = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
        return sorted(filter(str.strip, tokens), key=lambda token: (-len(token), token))

    def _answer_ending(self, has_tools: bool) -> Ending:
        probe = _probe(3, has_tools=has_tools)
        header = self.render(probe, 1, as_prompt=True).rpartition(f"{MARK}0")[2]
        _, *after = self.render(probe, 2).split(f"{MARK}1")
        if len(after) != 1:
            fault = "repeats" if after else "drops"
            raise NeedsSetting(f"the chat template {fault} the assistant's text", ANOTHER_TEMPLATE)
        tail, middle = after[0], _after_the_answer(self.render(probe, as_prompt=True))
        eos = self._tokenizer.eos_token
        if eos and eos in commonprefix([tail, middle]):
            return _ending(eos, tail, tail)
        # Some templates end every chat with the assistant's header, which stops nothing.
        ends = [token for token in self._tokens_in(tail) if token in middle or token not in header]
        if ends:
            return _ending(ends[0], tail, tail)
        return _ending(next(iter(self._tokens_in(middle)), None), middle, tail)

    def _call_ending(self, has_tools: bool) -> Ending:
        plain, probe = self.ending(has_tools=has_tools), _call_probe(has_tools=has_tools)
        tail = self.render(probe, 2).rpartition(f"{MARK}1")[2]
        if plain.token and plain.token in tail:
            return _ending(plain.token, tail, tail)
        call = tail.removesuffix(plain.trailer)
        middle = _after_the_answer(self._try(probe, self._call_format, as_prompt=True))
        # A template may write a call otherwise once it has a result.
        following = middle[len(call) :] if middle.startswith(call) else plain.missing
        next_token = next(iter(self._tokens_in(following)), None)
        ends = self._tokens_in(commonprefix([call, middle])) or self._tokens_in(call)
        opens_the_result = next_token and following.lstrip().startswith(next_token)
        if ends and not (plain.missing and opens_the_result):
            return _ending(ends[-1], tail, tail)
        return _ending(next_token, call + following, tail)

    def _tokens_in(self, text: str) -> list[str]:
        """Return its special tokens in order or, if it has none, its other added tokens."""
        matches = re.findall("|".join(map(re.escape, self.added_tokens)) or "(?!)", text)
        added = self._tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        return [token for token in matches if token in special] or matches

    @cached_property
    def _call_format(self) -> _CallFormat | None:
        # The first in which the template writes a call, or at least does not fail.
        formats = [_CallFormat(*flags) for flags in itertools.product((False, True), repeat=3)]
        probe = _call_probe(has_tools=True)
        probe = Chat(probe.messages[:2], probe.tools)
        texts = {call_format: self._try(probe, call_format) for call_format in formats}
        writing = [call_format for call_format in formats if f"{MARK}1" in texts[call_format]]
        return next(iter(writing or filter(texts.get, formats)), None)

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        # A template for tool use may loop over the tools, whether there are any or not.
        no_tools: list[Any] | None
        for no_tools in (None, []):
            try:
                self._apply([message.values for message in _probe(2).messages], no_tools, False)
            except Exception:
                continue
            return no_tools
        return None

    def _try(
        self, chat: Chat, call_format: _CallFormat | None = None, *, as_prompt: bool = False
    ) -> str:
        """Return the chat's text, or an empty one if the template fails on it."""
        try:
            return self._render(chat.messages, chat.tools, as_prompt, call_format or _CallFormat())
        except Exception:
            return ""

    def _render(
        self, messages: list[Message], tools: Any, as_prompt: bool, call_format: _CallFormat
    ) -> str:
        embeds = "tool_responses" in str(self.source)
        listed = (
            with_tool_responses(messages) if embeds else [message.values for message in messages]
        )
        formatted = [_in_format(values, call_format) for values in listed]
        return self._apply(formatted, tools or self._no_tools, as_prompt)

    def _apply(self, messages: list[dict[str, Any]], tools: Any, as_prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=as_prompt,
            **self._arguments,
        )


def _ending(token: str | None, text: str, tail: str) -> Ending:
    """Return the Ending with ``token``, which is in ``text``. ``tail`` follows a last answer."""
    closing = text[: text.index(token) + len(token)] if token else tail.rstrip() or tail
    written = len(commonprefix([closing, tail]))
    return Ending(token, closing, tail[written:], closing[written:])


def _after_the_answer(probe_text: str) -> str:
    return probe_text.rpartition(f"{MARK}1")[2].partition(f"{MARK}2")[0]


def _in_format(message: dict[str, Any], call_format: _CallFormat) -> dict[str, Any]:
    def with_id(values: dict[str, Any], key: str) -> dict[str, Any]:
        # Only an id that the loader made up, as the row had none, is the loader's to change.
        made_up = re.fullmatch(r"call_(\d+)", str(values.get(key)))
        if made_up and call_format.nine_character_ids:
            return {**values, key: f"call{made_up[1]:0>5}"}
        return values

    if "tool_calls" not in message:
        return with_id(message, "tool_call_id")
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        if call_format.text_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append(with_id({**call, "function": function}, "id"))
    content = message["content"] or (None if call_format.null_content else "")
    return {**message, "content": content, "tool_calls": calls}


def _probe(length: int, *, has_tools: bool = False) -> Chat:
    # Message n of a probe holds the mark and n.
    roles = ["user", ASSISTANT, "user"][:length]
    properties = {"text": {"type": "string", "description": "Any text."}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": "look_up", "description": "Looks it up.", "parameters": parameters}
    return Chat(
        [plain_message("", role, f"{MARK}{at}") for at, role in enumerate(roles)],
        [{"type": "function", "function": function}] if has_tools else None,
    )


def _call_probe(*, has_tools: bool) -> Chat:
    probe = _probe(3, has_tools=has_tools)
    question, answer, result = probe.messages
    function = {"name": "look_up", "arguments": {"text": f"{MARK}1"}}
    call = {"id": "call_1", "type": "function", "function": function}
    answer = answer.with_values(content="", tool_calls=[call])
    result = result.with_values(role="tool", tool_call_id="call_1", name="look_up")
    return Chat([question, answer, result], probe.tools)


def holds(written: str, text: str) -> bool:
    """Return whether a template has written ``text``, perhaps trimmed, indented or as JSON."""
    if text.strip() in written:
        return True
    forms = (text, json.dumps(text, ensure_ascii=False)[1:-1])
    return any("".join(form.split()) in "".join(written.split()) for form in forms)
