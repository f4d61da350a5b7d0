"""Find each message in what a chat template writes, which need have no generation markers.

A turn starts where the template's own prompt for it ends. Anything else is found by writing the
chat again with a mark in its place, and seeing what changes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from composer_masking.data.messages import ASSISTANT, Message, plain_message
from composer_masking.data.rows import Chat
from composer_masking.errors import MaskingError, quote

# Letters and digits only, which no filter changes.
_MARK = "zq7mark"
_ANOTHER_TEMPLATE = "use a template that writes it, as tokenizer.kwargs.chat_template"
_EOS_AT_THE_END = "{% if messages[-1]['role'] == 'assistant' %}{{ eos_token }}{% endif %}"


class Span(NamedTuple):
    start: int
    end: int
    weight: float
    #: It counts only if it has this many tokens.
    fewest_tokens: float = 0


@dataclass
class Writing:
    """A chat as text. A later span overrides an earlier one."""

    text: str
    #: The turn that it was written for, or None if it is the whole chat.
    last_turn: int | None
    spans: list[Span] = field(default_factory=list)


class Turn(NamedTuple):
    """The chat through one answer, which runs from ``start`` through its end-of-turn token."""

    text: str
    start: int
    end: int


class _Frame(NamedTuple):
    header: str  # From the end of a user's text to the end of the prompt.
    closing: str  # From the end of an answer's text through its end-of-turn token.
    trailer: str  # What follows that at the end of a chat.
    end_token: str | None


class Template:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._now = datetime.now()  # Or midnight could fall between two writings of one chat.
        self._arguments = {"date_string": self._now.strftime("%d %b %Y"), **arguments}
        self.is_borrowed = tokenizer.chat_template is None
        if self.is_borrowed:
            from llmfoundry.data.finetuning.tasks import _DEFAULT_CHAT_TEMPLATE

            ending = "" if "<|im_end|>" in tokenizer.get_added_vocab() else _EOS_AT_THE_END
            self._arguments.setdefault("chat_template", _DEFAULT_CHAT_TEMPLATE + ending)

    @property
    def end_token(self) -> str | None:
        return self._frame.end_token

    @property
    def sample(self) -> str:
        """It changes when the template's date does."""
        try:
            return self.write(_probe(2))
        except MaskingError:
            return ""

    def write(self, chat: Chat, stop: int | None = None, *, as_prompt: bool = False) -> str:
        messages = [message.values for message in chat.messages[:stop]]
        if any("tool_calls" in each for each in messages) and self._needs_null_content:
            messages = [
                {**each, "content": each["content"] or None} if "tool_calls" in each else each
                for each in messages
            ]
        return self._apply(messages, chat.tools, as_prompt)

    def turns(self, chat: Chat) -> dict[int, Turn]:
        """Each answer with the history that it would see at inference, by its place in the chat."""
        answers = [at for at, message in enumerate(chat.messages) if message.is_answer]
        turns = {at: self._turn(chat, at) for at in answers}
        for at, turn in turns.items():
            self._require_whole(chat, at, turn)
        return turns

    def writings(self, chat: Chat, turns: dict[int, Turn], prompt_length: float) -> list[Writing]:
        """As few texts as hold every turn. Prompts of ``prompt_length`` tokens are trained too."""
        whole = len(chat.messages) - 1
        writings = [Writing(turns[whole].text, whole) if whole in turns else self._whole(chat)]
        hosts: dict[int, Writing] = {}
        for at, turn in reversed(turns.items()):
            host = next((w for w in writings if w.text.startswith(turn.text[: turn.end])), None)
            if host is None:
                writings.append(host := Writing(turn.text, at))
            hosts[at] = host

        for before, at in zip([None, *turns], turns, strict=False):
            host, turn = hosts[at], turns[at]
            if prompt_length < float("inf"):
                start = 0
                if before is not None:
                    is_kept = hosts[before] is host
                    start = turns[before].end if is_kept else self._find(chat, before, host)[1]
                host.spans.append(Span(start, turn.start, 1.0, prompt_length))
            host.spans.append(Span(turn.start, turn.end, chat.messages[at].weight or 0.0))
        for at, message in enumerate(chat.messages):
            overrides = message.weight or (message.weight == 0 and prompt_length < float("inf"))
            if overrides and not message.is_answer:
                host = next((hosts[later] for later in turns if later > at), writings[0])
                host.spans.append(Span(*self._find(chat, at, host), message.weight or 0.0))
        trained = [each for each in writings if any(span.weight for span in each.spans)]
        return trained[::-1] or writings[:1]

    def left_out(self, chat: Chat, prompts: Mapping[int, str]) -> Iterator[str]:
        """The fields that the next answer's prompt does not hold. ``prompts`` is by answer."""
        for at, message in enumerate(chat.messages):
            answer = next((later for later in prompts if later > at), None)
            if message.is_answer or answer is None:
                continue
            if message.values["content"].strip() not in prompts[answer]:
                marked = _with_message(chat, at, message.with_values(content=_MARK))
                if _MARK not in self.write(marked, answer, as_prompt=True):
                    yield message.field
        names = [tool["function"]["name"] for tool in chat.tools or ()]
        if not all(name in prompts[max(prompts)] for name in names):
            yield "tools"

    def _whole(self, chat: Chat) -> Writing:
        return Writing(self.write(chat), None)

    def _turn(self, chat: Chat, at: int) -> Turn:
        frame, text = self._frame, self.write(chat, at + 1)
        prompt = self.write(chat, at, as_prompt=True) if at else None
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)
        else:
            marked = _with_message(chat, at, plain_message("", ASSISTANT, _MARK))
            start = len(commonprefix([text, self.write(marked, at + 1)]))
        if prompt is not None and not prompt.startswith(text[:start]):
            # The history is written otherwise once it has an answer, and inference sees the prompt.
            header = text.rfind(frame.header, 0, start)
            if header < 0 or not (frame.header and prompt.endswith(frame.header)):
                raise MaskingError(
                    f"the chat template writes {chat.messages[at].field} without the prompt that "
                    "it gives at inference, so the turn cannot be found; use another template"
                )
            text, start = prompt + text[header + len(frame.header) :], len(prompt)
        return Turn(text, start, max(len(text.removesuffix(frame.trailer)), start))

    def _require_whole(self, chat: Chat, at: int, turn: Turn) -> None:
        message = chat.messages[at]
        dropped = []
        if message.weight:
            # A prompt may end with the answer's first words, such as "<think>".
            written = turn.text[max(turn.start - len(self._frame.header), 0) : turn.end]
            dropped += [key for key, text in message.texts.items() if not _holds(written, text)]
        if calls := message.values.get("tool_calls"):
            marks = {f"{_MARK}{number}x": f"tool_calls[{number}]" for number in range(len(calls))}
            functions = [{"name": f"{each}n", "arguments": {"a": f"{each}a"}} for each in marks]
            marked = message.with_values(
                tool_calls=[{**a, "function": b} for a, b in zip(calls, functions, strict=True)],
                content=message.values["content"] and f"{_MARK}text",
            )
            written = self.write(_with_message(chat, at, marked), at + 1)
            dropped += [
                name for mark, name in marks.items() if not all(mark + e in written for e in "na")
            ]
            if message.weight and message.values["content"].strip():
                dropped += [] if f"{_MARK}text" in written else ["content"]
        if dropped:
            raise MaskingError(
                f"the chat template drops all or part of {message.field}.{dropped[0]}; "
                f"{_ANOTHER_TEMPLATE}, or take it out of the row"
            )

    def _find(self, chat: Chat, at: int, host: Writing) -> tuple[int, int]:
        """Where a message's text is, with the end-of-turn token that follows it."""
        message = chat.messages[at]
        stand_in = message.with_values(content=_MARK)
        stand_in = plain_message("", ASSISTANT, _MARK) if message.is_answer else stand_in
        marked_chat = _with_message(chat, at, stand_in)
        last = host.last_turn
        marked = self.write(marked_chat) if last is None else self._turn(marked_chat, last).text
        before, found, after = marked.partition(_MARK)
        start, end = len(before), len(host.text) - len(after)
        is_whole = _holds(host.text[start:end], message.values["content"])
        is_placed = host.text.startswith(before) and host.text.endswith(after)
        if not found or not (message.is_answer or (is_whole and is_placed)):
            raise MaskingError(
                f"the chat template drops all or part of {message.field}.content, which has a "
                f"weight; {_ANOTHER_TEMPLATE}, or take the weight away"
            )
        closing = self._frame.closing
        return start, end + (len(closing) if after.startswith(closing) else 0)

    @cached_property
    def _frame(self) -> _Frame:
        header = self.write(_probe(1), as_prompt=True).rpartition(f"{_MARK}0")[2]
        _, found, tail = self.write(_probe(2)).rpartition(f"{_MARK}1")
        if not found:
            raise MaskingError(f"the chat template drops the assistant's text; {_ANOTHER_TEMPLATE}")
        in_the_middle = self.write(_probe(3), as_prompt=True).rpartition(f"{_MARK}1")[2]
        token = self._tokenizer.eos_token
        if not token or token not in commonprefix([tail, in_the_middle]):
            tokens = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
            there = [each for each in tokens if each.strip() and each in tail]
            token = min(there, key=lambda each: (tail.index(each), -len(each)), default=None)
        closing = tail[: tail.index(token) + len(token)] if token else tail.rstrip() or tail
        return _Frame(header, closing, tail[len(closing) :], token)

    @cached_property
    def _needs_null_content(self) -> bool:
        """Some templates write a call only beside null, and others would write "None"."""
        call = {"id": "call12345", "type": "function", "function": {"name": _MARK, "arguments": {}}}

        def writes_the_call(content: str | None) -> bool:
            answer = {"role": ASSISTANT, "content": content, "tool_calls": [call]}
            try:
                return _MARK in self._apply([{"role": "user", "content": "a"}, answer], None, False)
            except MaskingError:
                return False

        return not writes_the_call("") and writes_the_call(None)

    def _apply(self, messages: Sequence[Mapping[str, Any]], tools: Any, as_prompt: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=as_prompt,
                strftime_now=self._now.strftime,
                **self._arguments,
            )
        except Exception as error:
            raise MaskingError(
                f"the chat template refuses these messages with {str(error)[:200]!r} (roles: "
                f"{quote([each['role'] for each in messages])}); mend the row, or the template"
            ) from None


def _probe(length: int) -> Chat:
    roles = ["user", ASSISTANT, "user"][:length]
    return Chat([plain_message("", role, f"{_MARK}{at}") for at, role in enumerate(roles)], None)


def _with_message(chat: Chat, at: int, message: Message) -> Chat:
    return replace(chat, messages=[*chat.messages[:at], message, *chat.messages[at + 1 :]])


def _holds(written: str, text: str) -> bool:
    """Templates trim, indent, and write text as JSON."""
    if text.strip() in written:
        return True
    forms = (text, json.dumps(text, ensure_ascii=False)[1:-1])
    return any("".join(form.split()) in "".join(written.split()) for form in forms)
