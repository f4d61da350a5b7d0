"""The rewards of the example configs. Each argument has one entry for each completion."""


def count_commas(completions: list[str], **columns: list) -> list[int]:
    return [completion.count(",") for completion in completions]


def names_the_item(completions: list[str], item: list[str], **columns: list) -> list[bool]:
    return [name in completion for completion, name in zip(completions, item, strict=True)]
