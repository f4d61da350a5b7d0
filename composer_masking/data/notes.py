"""What the loader can have to say about a row. `inspect` has a finding for each warning."""

#: A kind of thing that happened to a row, and the column that it concerns or its cure, if any.
Note = tuple[str, str]

_ANOTHER_TEMPLATE = "use a template whose prompt and answers fit together"
#: For each kind of note, what happened to the rows, and the cure unless the note has a better one.
WARNINGS = {
    "answers_cut": ("cut an answer short", "raise max_seq_len, or set too_long to split or drop"),
    "prompts_cut": ("cut the prompt short", "raise max_seq_len, or set too_long to split or drop"),
    "rows_too_long": ("dropped a row that is too long", "raise max_seq_len"),
    "answers_too_long": (
        "left out an answer that does not fit even without the oldest turns",
        "raise max_seq_len",
    ),
    "rows_empty": (
        "dropped a row whose prompt or answer is empty",
        "mend or remove such rows, or put text without a prompt in a column named text",
    ),
    "answers_empty": ("trained an answer that has no text", "mend or remove such rows"),
    "sides_equal": ("found a pair whose two answers are the same", "remove such rows"),
    "special_token_in_text": (
        "found a special token's spelling in the text, where it becomes that token",
        "take it out, unless that is meant",
    ),
    "context_dropped": (
        "saw the chat template leave the tools or a message out of the prompt",
        "use a template that writes them",
    ),
    "template_borrowed": (
        "used llm-foundry's ChatML, as the tokenizer has no chat template",
        "set the dataset's chat_template to the one that inference will use",
    ),
    "no_end_token": (
        "saw the chat template end a turn without a special token, so nothing teaches a stop",
        "end each turn with one",
    ),
    "end_token_inside": (
        "saw the chat template write an end-of-turn token inside a tool call, where generation "
        "would stop",
        _ANOTHER_TEMPLATE,
    ),
    "prompt_differs": (
        "trained an answer that does not follow inference's whole prompt, as that prompt leaves no "
        "place for the answer's reasoning",
        f"take the reasoning out, or {_ANOTHER_TEMPLATE}",
    ),
    "prompt_left_open": (
        "trained an answer that does not close what inference's prompt opens, such as <think>",
        _ANOTHER_TEMPLATE,
    ),
}
ABOUT_COLUMNS = {
    "column_ignored": "ignores these columns",
    "unknown_key_trained": "trains on what the chat template writes for these unknown keys",
}
LIST_THEM = "list in ignore_columns those that are not meant to be read"
