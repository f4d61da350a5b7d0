"""From a chat's turns to as few examples as give each answer the tokens that inference would."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from os.path import commonprefix
from typing import Any, NamedTuple

from composer_masking.data.messages import ASSISTANT, plain_message
from composer_masking.data.notes import Note
from composer_masking.data.rows import Chat, Tokens
from composer_masking.data.settings import Reading
from composer_masking.data.templates import ANOTHER_TEMPLATE, MARK, Template, holds
from composer_masking.data.turns import Turn, TurnFinder
from composer_masking.errors import MaskingError, NeedsSetting


class _TurnTokens(NamedTuple):
    tokens: list[int]  # The prompt's, then the answer's.
    start: int  # Of the answer.
    trailer: list[int]


@dataclass
class _Sequence:
    tokens: list[int]
    weights: list[float]
    #: The text of its first tokens: the prompt of the answer at ``answer``, or the whole chat.
    text: str
    answer: int | None

    def weigh(self, start: int, stop: int, weight: float) -> None:
        self.weights[start:stop] = [weight] * len(self.weights[start:stop])


class ChatTokenizer:
    """Tokenizes chats with one template, and weighs each answer's tokens."""

    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        self.template = Template(tokenizer, template_arguments)
        self._tokenizer, self._finder = tokenizer, TurnFinder(self.template)
        self._added = {at: token.content for at, token in tokenizer.added_tokens_decoder.items()}

    def prompt(self, chat: Chat, notes: list[Note]) -> str:
        """Tokenize a chat whose answer is yet to be sampled."""
        text = self.template.render(chat, as_prompt=True)
        self._note_context(chat, {len(chat.messages): text}, notes)
        return text

    def end_token(self, chat: Chat) -> int | None:
        token = self.template.ending(has_tools=bool(chat.tools)).token
        return None if token is None else self._tokenizer.convert_tokens_to_ids(token)

    def examples(self, chat: Chat, reading: Reading, notes: list[Note]) -> list[Tokens]:
        chat = with_weights(chat, reading, notes)
        turns = self._finder.turns(chat)
        self._note_context(chat, {at: turn.prompt for at, turn in turns.items()}, notes)
        for fault in dict.fromkeys(fault for turn in turns.values() for fault in turn.faults):
            notes.append((fault, self._finder.cure_for(chat, fault)))
        if reading.decoder_only_format:
            return self._causal(chat, turns, reading.shortest_trained_prompt)
        return self._seq2seq(chat, turns)

    def needed_length(self, chat: Chat, reading: Reading) -> int:
        """Return the least ``max_seq_len`` that keeps a chat's last answer whole."""
        at = max(at for at, message in enumerate(chat.messages) if message.is_answer)
        turn = self._finder.turn(chat, at)
        if reading.decoder_only_format:
            return len(self._tokenize_turns({at: turn})[at].tokens)
        return max(len(self._encode(turn.prompt)), len(self._encode(turn.answer)))

    def _note_context(self, chat: Chat, prompts: Mapping[int, str], notes: list[Note]) -> None:
        notes += [("context_dropped", "") for _ in self._left_out(chat, prompts)][:1]
        notes += [("template_borrowed", "")] if self.template.is_borrowed else []
        for at, message in enumerate(chat.messages):
            for key in sorted(message.unknown_keys):
                kind = self._effect_of_key(chat, at, key)
                if kind and (note := (kind, f"{key}, in a message")) not in notes:
                    notes.append(note)

    def _seq2seq(self, chat: Chat, turns: dict[int, Turn]) -> list[Tokens]:
        for message in chat.messages:
            if message.weight and not message.is_answer:
                raise MaskingError(
                    f"{message.field}.weight is {message.weight:g}, but a seq2seq model trains "
                    "only on answers",
                    "take the weight away",
                )
        examples = []
        for at in [at for at in turns if chat.messages[at].weight] or [max(turns)]:
            prompt, answer = self._encode(turns[at].prompt), self._encode(turns[at].answer)
            examples.append(Tokens(prompt, answer, [chat.messages[at].weight or 0.0] * len(answer)))
        return [example for example in examples if example.input_ids and example.labels]

    def _causal(self, chat: Chat, turns: dict[int, Turn], shortest_prompt: float) -> list[Tokens]:
        # Prompts of ``shortest_prompt`` tokens or more are trained too.
        tokenized, trains_prompts = self._tokenize_turns(turns), shortest_prompt < float("inf")
        examples, hosts = [], {}
        if not chat.messages[-1].is_answer:
            whole = self._encode(text := self.template.render(chat))
            examples.append(_Sequence(whole, [0.0] * len(whole), text, None))
        # A turn joins a later turn's example only if that begins with its very tokens.
        for at, (tokens, _, trailer) in reversed(tokenized.items()):
            host = next(
                (example for example in examples if example.tokens[: len(tokens)] == tokens), None
            )
            if host is None:
                tokens = tokens + trailer
                examples.append(
                    host := _Sequence(tokens, [0.0] * len(tokens), turns[at].prompt, at)
                )
            hosts[at] = host

        for before, at in zip([None, *turns], turns, strict=False):
            host, (tokens, start, _) = hosts[at], tokenized[at]
            if trains_prompts:
                first = 0
                if before is not None and hosts[before] is host:
                    first = len(tokenized[before].tokens)
                elif before is not None:
                    first = self._locate(chat, before, host)[1]
                host.weigh(first, start, float(start - first >= shortest_prompt))
            host.weigh(start, len(tokens), chat.messages[at].weight or 0.0)
        for at, message in enumerate(chat.messages):
            overrides = message.weight or (message.weight == 0 and trains_prompts)
            if overrides and not message.is_answer:
                host = next((hosts[later] for later in turns if later > at), examples[0])
                host.weigh(*self._locate(chat, at, host), message.weight or 0.0)
        trained = [example for example in reversed(examples) if any(example.weights)]
        return [
            Tokens(example.tokens, example.tokens, example.weights)
            for example in trained or examples[:1]
        ]

    def _tokenize_turns(self, turns: dict[int, Turn]) -> dict[int, _TurnTokens]:
        # Each prompt is tokenized without its answer, as it is at inference.
        tokenized: dict[int, _TurnTokens] = {}
        # No token reaches across an added one, so what precedes that is tokenized only once.
        known_text, anchor = "", ""
        known: list[int] = []
        for at, turn in turns.items():
            if not turn.prompt.startswith(known_text + anchor):
                known_text, known = "", []
            prompt = known + self._encode(turn.prompt[len(known_text) :])
            last = next((i for i in reversed(range(len(prompt))) if prompt[i] in self._added), None)
            anchor = "" if last is None else self._added[prompt[last]]
            known_text, known = turn.prompt[: max(turn.prompt.rfind(anchor), 0)], prompt[:last]
            if last is None or self._encode(turn.prompt[len(known_text) :]) != prompt[last:]:
                known_text, known = "", []

            end = turn.prompt[len(known_text) :], prompt[len(known) :]
            answer = self._encode_after(*end, turn.answer)
            whole = self._encode_after(*end, turn.answer + turn.trailer) if turn.trailer else answer
            trailer = whole[len(answer) :] if whole[: len(answer)] == answer else []
            tokenized[at] = _TurnTokens(prompt + answer, len(prompt), trailer)
        return tokenized

    def _encode_after(self, before: str, tokens: list[int], text: str) -> list[int]:
        """Return the tokens of ``text``, to follow ``tokens``, which spell ``before``."""
        joined = self._encode(before + text)
        if joined[: len(tokens)] == tokens:
            return joined[len(tokens) :]
        # A token would span the two. Alone, a text may get a leading space that it does not have.
        for separator in ("", "\n", "0", *self._added.values()):
            start = self._encode(separator)
            apart = self._encode(separator + text)[len(start) :]
            if self._tokenizer.decode(tokens + apart) == self._tokenizer.decode(joined):
                return apart
        return self._encode(text)

    def _left_out(self, chat: Chat, prompts: Mapping[int, str]) -> Iterator[str]:
        """Yield the fields that the next answer's prompt lacks. ``prompts`` is by answer."""
        for at, message in enumerate(chat.messages):
            answer = next((later for later in prompts if later > at), None)
            if message.is_answer or answer is None:
                continue
            if message.values["content"].strip() not in prompts[answer]:
                marked = chat.with_values(at, content=MARK)
                if MARK not in self.template.render(marked, answer, as_prompt=True):
                    yield message.field
        names = [tool["function"]["name"] for tool in chat.tools or ()]
        if not all(name in prompts[max(prompts)] for name in names):
            yield "tools"

    def _find_content(self, chat: Chat, at: int, text: str, answer: int | None) -> tuple[int, int]:
        """Return the span in ``text`` of a message's content and its end-of-turn token.

        ``text`` is the prompt of that ``answer``, or with None the whole chat.
        """
        message = chat.messages[at]
        stand_in = message.with_values(content=MARK)
        stand_in = plain_message("", ASSISTANT, MARK) if message.is_answer else stand_in
        marked = chat.with_message(at, stand_in)
        rendered = self.template.render(marked, answer, as_prompt=answer is not None)
        before, mark, after = rendered.partition(MARK)
        start, end = len(before), len(text) - len(after)
        is_whole = holds(text[start:end], message.values["content"])
        is_placed = text.startswith(before) and text.endswith(after)
        if not mark or not (message.is_answer or (is_whole and is_placed)):
            raise NeedsSetting(
                f"the chat template drops all or part of {message.field}.content, which has a "
                "weight",
                f"{ANOTHER_TEMPLATE}, or take the weight away",
            )
        ending = self.template.ending(has_tools=bool(chat.tools))
        is_closed = after.startswith(ending.closing) and (message.is_answer or not ending.missing)
        return start, end + len(ending.closing) * is_closed

    def _effect_of_key(self, chat: Chat, at: int, key: str) -> str | None:
        """Return the note for a key of a message that the loader does not know, if it needs one."""
        message = chat.messages[at]
        values = {name: value for name, value in message.values.items() if name != key}
        without = chat.with_message(at, replace(message, values=values))
        is_trained = message.is_answer and message.weight
        try:
            if (
                is_trained
                and self._finder.turn(without, at).answer != self._finder.turn(chat, at).answer
            ):
                return "unknown_key_trained"
            is_ignored = self.template.render(without) == self.template.render(chat)
        except MaskingError:
            return None  # The template needs it.
        return "column_ignored" if is_ignored else None

    def _locate(self, chat: Chat, at: int, host: _Sequence) -> tuple[int, int]:
        """Return the first token that overlaps a message's content, and the one after the last."""
        start, end = self._find_content(chat, at, host.text, host.answer)
        if not self._tokenizer.is_fast:
            before, through = self._encode(host.text[:start]), self._encode(host.text[:end])
            first, stop = (len(commonprefix([host.tokens, text])) for text in (before, through))
            return first, stop + (stop < len(through))
        offsets = self._tokenizer(
            host.text, add_special_tokens=False, verbose=False, return_offsets_mapping=True
        )["offset_mapping"]
        first = bisect_right(offsets, start, key=lambda offset: offset[1])
        stop = bisect_left(offsets, end, key=lambda offset: offset[0])
        # A header's last token may swallow the white space with which the content begins.
        is_header = first < stop and offsets[first][0] < start and host.tokens[first] in self._added
        return first + is_header, stop

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class WindowTokenizer(ChatTokenizer):
    """Tokenizes the overlapping windows of a chat that has been checked whole."""

    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        super().__init__(tokenizer, template_arguments)
        self._encode_once = lru_cache(maxsize=4096)(super()._encode)

    def trained_examples(self, chat: Chat, reading: Reading) -> list[Tokens]:
        """Return a window's examples. The turns before its first weight are only context."""
        first = next(at for at, message in enumerate(chat.messages) if message.weight)
        turns = self._finder.turns(chat, first)
        if reading.decoder_only_format:
            return self._causal(chat, turns, reading.shortest_trained_prompt)
        return self._seq2seq(chat, turns)

    @cached_property
    def _boundary(self) -> str | None:
        """The token that ends a turn, if the text before it is tokenized as it is alone."""
        added = {each.content: each for each in self._tokenizer.added_tokens_decoder.values()}
        token = added.get(self.template.ending(has_tools=False).token)
        if not (token and self._tokenizer.is_fast) or sum(token.content in e for e in added) > 1:
            return None
        return None if token.lstrip or token.normalized or token.single_word else token.content

    def _encode(self, text: str) -> list[int]:
        if self._boundary is None:
            return super()._encode(text)
        first, *others = text.split(self._boundary)
        pieces = [first, *(self._boundary + piece for piece in others)]
        return list(chain.from_iterable(map(self._encode_once, pieces)))


def with_weights(chat: Chat, reading: Reading, notes: list[Note]) -> Chat:
    """Give each answer the weight with which it is trained."""
    messages = list(chat.messages)
    answers = [at for at, message in enumerate(messages) if message.is_answer]
    for at in answers:
        weight = 1.0 if (stated := messages[at].weight) is None else stated
        if weight and reading.target_responses == "last" and at != answers[-1]:
            weight = 0.0
            notes.append(("turns_untrained", ""))
        messages[at] = replace(messages[at], weight=weight)
    return replace(chat, messages=messages)
