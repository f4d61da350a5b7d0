"""``too_long: split``: make several examples of a row, which train each of its targets once."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from composer_masking.data.rows import Chat, Tokens

#: Tells whether a chat's last answer ends within ``max_seq_len``.
Fits = Callable[[Chat], bool]


def split_document(whole: Tokens, opening: list[int], limit: int) -> Iterator[Tokens]:
    """Yield a text's pieces. A later one starts with any BOS, and the token before its targets.

    >>> whole = Tokens([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 1, 1, 1])
    >>> [piece.input_ids for piece in split_document(whole, [0], 4)]
    [[0, 1, 2, 3], [0, 3, 4]]
    """
    tokens, context = whole.input_ids, len(opening) + 1
    if limit <= context:
        return
    yield Tokens(tokens[:limit], tokens[:limit], whole.weights[:limit])
    for start in range(limit, len(tokens), limit - context):
        stop = start + limit - context
        piece = opening + tokens[start - 1 : stop]
        yield Tokens(piece, piece, [0.0] * context + whole.weights[start:stop])


def split_chat(chat: Chat, fits: Fits) -> Iterator[Chat]:
    """Yield chats that train each answer once, behind as many of its latest turns as fit.

    Every answer must have its weight. One that fits behind none is left out.
    """
    answers = [at for at, turn in enumerate(chat.messages) if turn.is_answer and turn.weight]
    trained_by_start: dict[int, list[int]] = {}
    for before, answer in zip([-1, *answers], answers, strict=False):
        starts = [at for at in _starts(chat, answer) if at >= max(trained_by_start, default=0)]
        if (start := _earliest_start(chat, starts, answer, fits)) is not None:
            trained_by_start.setdefault(start, []).extend(range(before + 1, answer + 1))
    untrained = [replace(message, weight=0.0) for message in chat.messages]
    for start, trained in trained_by_start.items():
        messages = untrained.copy()
        for at in trained:
            messages[at] = chat.messages[at]
        yield _window(replace(chat, messages=messages), start, trained[-1] + 1)


def without_oldest_turns(sides: Sequence[Chat], fits: Fits) -> list[Chat]:
    """Return a judged row's chats, less the same oldest turns in each, or none if it cannot fit."""
    answer = min(
        next(
            (at for at, turn in enumerate(side.messages) if turn.is_answer and turn.weight != 0), 0
        )
        for side in sides
    )
    windows = (
        [_window(side, start, len(side.messages)) for side in sides]
        for start in _starts(sides[0], answer)
    )
    return next((shorter for shorter in windows if all(map(fits, shorter))), [])


def _earliest_start(chat: Chat, starts: list[int], answer: int, fits: Fits) -> int | None:
    """Return the first start that leaves an answer room. It is seldom far down the list."""

    def has_room(start: int) -> bool:
        return fits(_window(chat, start, answer + 1))

    low, high = 0, 0
    while high < len(starts) and not has_room(starts[high]):
        low, high = high + 1, 2 * high + 1
    first_fit = bisect_left(starts, True, low, min(high, len(starts)), key=has_room)
    return starts[first_fit] if first_fit < len(starts) else None


def _starts(chat: Chat, answer: int) -> list[int]:
    """Return where an answer's context may begin: at a question, or at an earlier tool call."""
    first, roles = _num_system_messages(chat), [turn.values["role"] for turn in chat.messages]
    later = [
        at
        for at in range(first + 1, answer)
        if (roles[at] == "user" and roles[at - 1] != "user")
        or ("tool_calls" in chat.messages[at].values and roles[at - 1] in ("tool", "ipython"))
    ]
    return [first, *later]


def _window(chat: Chat, start: int, stop: int) -> Chat:
    """Return these messages, behind the system's and the question that they go on answering."""
    messages = chat.messages
    questions = [message for message in messages[:start] if message.values["role"] == "user"]
    asked = questions[-1:] if messages[start].is_answer else []
    system = messages[: _num_system_messages(chat)]
    return replace(chat, messages=[*system, *asked, *messages[start:stop]])


def _num_system_messages(chat: Chat) -> int:
    return [turn.values["role"] in ("system", "developer") for turn in chat.messages].index(False)
