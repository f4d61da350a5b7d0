"""Compare a row's text with its tokens. Nothing here knows a tokenizer, a template or a loader."""

import json
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from composer_masking.data.templates import Template
from composer_masking.errors import MaskingError

_EXCERPT = 60


class TextComparer:
    """Compares a row's text with its tokens, under one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        try:
            end_of_turn = Template(tokenizer, {}).ending().token
        except MaskingError:
            end_of_turn = None
        self._bos = tokenizer.bos_token_id
        ends = filter(None, [tokenizer.eos_token, end_of_turn])
        self._ends = {tokenizer.convert_tokens_to_ids(token) for token in ends}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token >= 0]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def misplaced_token(self, tokens: Sequence[int], text: str | None) -> str | None:
        """Return the text around a stray BOS or end token. One of each may surround ``text``."""
        marks = self._ends | {self._bos}
        places = [at for at, token in enumerate(tokens) if token in marks]
        for first, second in pairwise(places):
            is_blank = second - first < 4 and not self.decode(tokens[first + 1 : second]).strip()
            if tokens[first] == tokens[second] and is_blank:
                return self._around(tokens, second)
        if text is None or not places:
            return None
        written = self.encode(text)
        expected = [token for token in written if token in marks]
        last_word = self.encode(text.rstrip())[-1:]
        if places[0] == 0 and tokens[0] == self._bos and written[:1] != [self._bos]:
            places.pop(0)
        if places and places[-1] == len(tokens) - 1 and not self._ends.intersection(last_word):
            places.pop()
        for at, wanted in zip(places, [*expected, None], strict=False):
            if tokens[at] != wanted:
                return self._around(tokens, at)
        return None

    def split_boundary(self, prompt: str, answer: str) -> str | None:
        apart, joined = self.encode(prompt), self.encode(prompt + answer)
        if joined[: len(apart)] == apart:
            return None
        return f"{prompt[-_EXCERPT // 2 :]}|{answer[: _EXCERPT // 2]}"

    def dropped_text(self, answer: str, tokens: Sequence[int]) -> str | None:
        """Return any of the answer that the tokens lack, ignoring spaces, case and Unicode form."""
        kept = _squeezed(self.decode(tokens))
        forms = (answer, json.dumps(answer, ensure_ascii=False)[1:-1])
        if any(_squeezed(form) in kept for form in forms):
            return None
        lost = next((word for word in answer.split() if _squeezed(word) not in kept), answer)
        return answer[answer.index(lost) :][:_EXCERPT]

    def start_of(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens[:_EXCERPT])[:_EXCERPT]

    def end_of(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens[-_EXCERPT:])[-_EXCERPT:]

    def _around(self, tokens: Sequence[int], at: int) -> str:
        return self.decode(tokens[max(at - 6, 0) : at + 4])


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
