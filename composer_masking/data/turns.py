"""Split a chat into turns: the prompt that inference would give, and the answer that follows it.

The prompt is the template's own generation prompt for the messages so far. The answer is what the
template adds once it has one more message, through the token that stops generation. No text of
the row is searched for: a text is found by rendering the chat again with a mark in its place.
"""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from composer_masking.data.messages import ASSISTANT, REASONING_KEYS, Message, plain_message
from composer_masking.data.rows import Chat
from composer_masking.data.templates import ANOTHER_TEMPLATE, MARK, Template, holds
from composer_masking.errors import MaskingError, NeedsSetting

# Markup that a tokenizer may not hold as one token, such as <think>.
_TAG = r"<[^<>\s]+>"
# An answer may begin with the words that its prompt ends with, such as <think>.
_LONGEST_OVERLAP = 64
# A chat may hold MARK and both of these at once.
_END_OF_HISTORY, _OWN_TEXT = "zq7history", "zq7own"


@dataclass(frozen=True)
class Turn:
    """An answer, and the prompt that inference would give for it."""

    prompt: str
    answer: str
    #: What the template writes after the answer, at the end of a chat. It is not trained.
    trailer: str = ""
    #: The kinds of note that say where the turn falls short of the rule.
    faults: tuple[str, ...] = ()


class TurnFinder:
    """Splits chats into turns, under one template."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._markup = re.compile("|".join([*map(re.escape, template.added_tokens), _TAG]))
        self._piece = re.compile(rf"{self._markup.pattern}|\w+|\S")
        self._cures: dict[str, str] = {}

    def turns(self, chat: Chat, first: int = 0) -> dict[int, Turn]:
        """Return each answer's turn from index ``first`` on. Every answer must have its weight."""
        try:
            return self._verified_turns(chat, first)
        except MaskingError as error:
            if cure := self._find_cure(chat):
                raise NeedsSetting(error.problem, cure) from None
            raise

    def cure_for(self, chat: Chat, fault: str) -> str:
        """Return a change that cured the first chat with this fault, or an empty text."""
        if fault not in self._cures:
            self._cures[fault] = self._find_cure(chat)
        return self._cures[fault]

    def _verified_turns(self, chat: Chat, first: int = 0) -> dict[int, Turn]:
        turns: dict[int, Turn] = {}
        for at, message in enumerate(chat.messages):
            if not message.is_answer or at < first:
                continue
            turn = self.turn(chat, at)
            if "tool_calls" in message.values:
                turn = self._with_calls_verified(chat, at, turn)
            if message.weight:
                self._require_own_texts(chat, at, turn, since=max(turns, default=first))
            turns[at] = turn if message.weight else replace(turn, faults=())
        return turns

    def turn(self, chat: Chat, at: int) -> Turn:
        prompt, text = self._prompt(chat, at), self.template.render(chat, at + 1)
        if text.startswith(prompt):
            turn = Turn(prompt, text[len(prompt) :])
        else:
            turn = self._align(chat, at, prompt, text)

        is_call = "tool_calls" in chat.messages[at].values
        for kind in dict.fromkeys([is_call, False]):
            ending = self.template.ending(has_tools=bool(chat.tools), is_call=kind)
            answer = turn.answer.removesuffix(ending.trailer) + ending.missing
            if turn.answer.endswith(ending.trailer) and answer.endswith(ending.token or ""):
                faults = turn.faults if ending.token else (*turn.faults, "no_end_token")
                return Turn(turn.prompt, answer, "" if ending.missing else ending.trailer, faults)
        raise NeedsSetting(
            f"the chat template does not end {chat.messages[at].field} as it ends other answers, "
            "so no token is known to stop it",
            ANOTHER_TEMPLATE,
        )

    def _prompt(self, chat: Chat, at: int) -> str:
        if at:
            return self.template.render(chat, at, as_prompt=True)
        # No template gives a prompt for no messages, so take what it writes before an answer.
        marked = chat.with_message(0, plain_message("", ASSISTANT, MARK))
        return self.template.render(marked, 1).partition(MARK)[0]

    def _align(self, chat: Chat, at: int, prompt: str, text: str) -> Turn:
        """Find a turn whose finished chat, ``text``, does not begin with its prompt."""
        asked, written = self._after_the_history(chat, at, prompt, text)
        if (answer := _without_prefix(written, asked)) is not None:
            return Turn(prompt, answer)

        message = chat.messages[at]
        if not _has_reasoning(message):
            # The prompt may open a reasoning block, which the template closes only if it is filled.
            filled = chat.with_values(at, **dict.fromkeys(REASONING_KEYS, MARK))
            try:
                reasoned = self.template.render(filled, at + 1)
            except MaskingError:
                reasoned = ""
            if reasoned.startswith(prompt + MARK):
                return Turn(prompt, reasoned[len(prompt + MARK) :])

        marked = self.template.render(chat.with_message(at, _marked(message)), at + 1)
        own_words = len(commonprefix([text, marked.partition(_OWN_TEXT)[0]]))
        lead = written[: max(own_words - (len(text) - len(written)), 0)]
        return self._join(chat, at, prompt, asked, written, lead)

    def _join(self, chat: Chat, at: int, prompt: str, asked: str, written: str, lead: str) -> Turn:
        """Put an answer behind a prompt whose end the finished chat lacks.

        ``lead`` is the part of ``written`` that comes before any of the message's own text.
        """
        agreed = 0
        for wanted, piece in zip(*map(self._piece.finditer, (asked, lead)), strict=False):
            if wanted[0] != piece[0]:
                break
            agreed = wanted.end()
        answer = _without_prefix(written, asked[: len(asked) - len(asked[agreed:].lstrip())]) or ""
        lead, missing = lead[len(written) - len(answer) :], asked[agreed:].lstrip()
        markup = list(self._markup.finditer(missing))
        if markup and (meeting := lead.find(markup[-1][0])) >= 0:
            # The two differ on the way, and may meet again at the prompt's end.
            rest = _without_prefix(answer[meeting:], missing[markup[-1].start() :])
            if rest is not None:
                return Turn(prompt, rest)
        trailer = self.template.ending(has_tools=bool(chat.tools)).trailer
        if any(tag[0] in answer.removesuffix(trailer) for tag in markup):
            # The prompt closes a reasoning block, say, that the answer has yet to fill.
            return Turn(prompt.removesuffix(missing), answer, faults=("prompt_differs",))
        is_closed = len(markup) % 2 == 0 and (markup or _has_reasoning(chat.messages[at]))
        return Turn(prompt, answer, faults=() if is_closed else ("prompt_left_open",))

    def _after_the_history(self, chat: Chat, at: int, prompt: str, text: str) -> tuple[str, str]:
        """Return what follows message ``at - 1`` in each text. Earlier ones may differ."""
        if not at:
            return prompt, text
        content = chat.messages[at - 1].values["content"]
        marked = chat.with_values(at - 1, content=content + _END_OF_HISTORY)
        asked = self.template.render(marked, at, as_prompt=True).rpartition(_END_OF_HISTORY)
        written = self.template.render(marked, at + 1).rpartition(_END_OF_HISTORY)
        if asked[1] and written[1] and prompt.endswith(asked[2]) and text.endswith(written[2]):
            return asked[2], written[2]
        raise NeedsSetting(
            f"the chat template writes {chat.messages[at].field} without the prompt that it gives "
            "at inference, so the turn cannot be found",
            ANOTHER_TEMPLATE,
        )

    def _with_calls_verified(self, chat: Chat, at: int, turn: Turn) -> Turn:
        # Templates write a call in their own ways, so only marks show that it is all there.
        message = chat.messages[at]
        marked = self.turn(chat.with_message(at, _marked(message)), at).answer
        for number in range(len(message.values["tool_calls"])):
            field = f"{message.field}.tool_calls[{number}]"
            _require_once(field, min(marked.count(_mark(f"name{number}")), 1))
            _require_once(field, marked.count(_mark(f"value{number}")))
        for key, text in message.texts.items():
            if message.weight and text.strip():
                _require_once(f"{message.field}.{key}", marked.count(_mark(key)))
        token = self.template.ending(has_tools=bool(chat.tools), is_call=True).token
        stops_early = token and marked.count(token) > 1
        return replace(turn, faults=(*turn.faults, "end_token_inside")) if stops_early else turn

    def _require_own_texts(self, chat: Chat, at: int, turn: Turn, since: int) -> None:
        """Refuse an answer that lacks its message's texts, or holds a message that it answers."""
        message, written = chat.messages[at], turn.prompt[-_LONGEST_OVERLAP:] + turn.answer
        for key, text in message.texts.items():
            _require_once(f"{message.field}.{key}", int(holds(written, text)))
        for before in dict.fromkeys([0, *range(since, at)] if at else []):
            other = chat.messages[before]
            if other.values["content"].strip() and holds(turn.answer, other.values["content"]):
                # An answer may quote it, and then does not change with it.
                marked = chat.with_values(before, content=other.values["content"] + MARK)
                if MARK in self.turn(marked, at).answer:
                    raise NeedsSetting(
                        f"the chat template writes {other.field} inside the turn of "
                        f"{message.field}, where it would be trained",
                        ANOTHER_TEMPLATE,
                    )

    def _find_cure(self, chat: Chat) -> str:
        for name, value, template in self.template.reasoning_switches():
            if TurnFinder(template)._is_faultless(chat):
                return f"set chat_template_kwargs: {{{name}: {str(value).lower()}}}"
        for key in REASONING_KEYS if any(map(_has_reasoning, chat.messages)) else ():
            renamed = [_with_reasoning_under(key, message) for message in chat.messages]
            if self._is_faultless(replace(chat, messages=renamed)):
                return f"give the reasoning under the key {key}, which this template reads"
        return ""

    def _is_faultless(self, chat: Chat) -> bool:
        try:
            return not any(turn.faults for turn in self._verified_turns(chat).values())
        except MaskingError:
            return False


def _require_once(field: str, count: int) -> None:
    if count != 1:
        fault = "repeats" if count else "drops all or part of"
        raise NeedsSetting(
            f"the chat template {fault} {field}", f"{ANOTHER_TEMPLATE}, or take it out of the row"
        )


def _mark(name: str) -> str:
    return f"{_OWN_TEXT}{name.replace('_', '')}x"


def _marked(message: Message) -> Message:
    """Return the message with a mark in place of each text, and of each call's name and value."""
    values: dict[str, Any] = {
        key: _mark(key) for key, text in message.texts.items() if text.strip()
    }
    for number, call in enumerate(message.values.get("tool_calls", ())):
        function = {"name": _mark(f"name{number}"), "arguments": {"a": _mark(f"value{number}")}}
        values.setdefault("tool_calls", []).append({**call, "function": function})
    return message.with_values(**values)


def _has_reasoning(message: Message) -> bool:
    return any(message.values.get(key) for key in REASONING_KEYS)


def _with_reasoning_under(key: str, message: Message) -> Message:
    values = {
        key if name in REASONING_KEYS else name: value for name, value in message.values.items()
    }
    return replace(message, values=values)


def _without_prefix(text: str, prefix: str) -> str | None:
    r"""Return ``text`` without ``prefix``, white space aside, or None if it does not begin so.

    >>> _without_prefix("<think></think>Hi", "<think>\n")
    '</think>Hi'
    """
    match = re.match(
        "".join(rf"\s*{re.escape(character)}" for character in "".join(prefix.split())), text
    )
    if match is None:
        return None
    rest = text[match.end() :]
    return rest.removeprefix(commonprefix([rest, prefix[len(prefix.rstrip()) :]]))
