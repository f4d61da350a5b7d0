import itertools
import json
import warnings

from composer_masking.config import LoaderOptions
from composer_masking.data.loader import build_loader
from tests.support.ranks import place
from tests.support.templates import chat_tokenizer


class Loaded:
    def __init__(self, tokenizer="chatml", batch_size=64, loader=None, **dataset):
        self.tokenizer = chat_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        dataset = {"max_seq_len": 2048, "shuffle": False, **dataset}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = LoaderOptions(dataset, **{"pin_memory": False, **(loader or {})})
            rank, size = place()
            self.loader = build_loader(
                self.tokenizer, batch_size, options, rank=rank, world_size=size
            )
            self.batches = list(self.loader)
        self.batch = self.batches[0]
        self.warnings = [str(each.message) for each in caught if "masked_" in str(each.message)]

    @property
    def texts(self):
        return [
            self.tokenizer.decode(tokens[real.bool()])
            for batch in self.batches
            for tokens, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]

    @property
    def trained(self):
        """For each example, each run of targets as text, with its weight."""
        return [
            [
                (self.tokenizer.decode([label for label, _ in run]), weight)
                for weight, run in itertools.groupby(zip(*row, strict=True), lambda pair: pair[1])
                if weight
            ]
            for batch in self.batches
            for row in zip(batch["labels"].tolist(), batch["loss_mask"].tolist(), strict=True)
        ]

    @property
    def contexts(self):
        """The tokens before each run of targets."""
        return [
            tokens[:at]
            for batch in self.batches
            for tokens, mask in zip(batch["input_ids"].tolist(), batch["loss_mask"], strict=True)
            for at in range(1, len(tokens))
            if mask[at] and not mask[at - 1]
        ]


def chat(*texts, **columns):
    """A user and an assistant in turn. A text may come with a weight, or be a whole message."""
    messages = []
    for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
        text = {"content": text[0], "weight": text[1]} if isinstance(text, tuple) else text
        messages.append({"role": role, **(text if isinstance(text, dict) else {"content": text})})
    return {"messages": messages, **columns}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_shards(folder, rows, **columns):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns=columns) as writer:
        for row in rows:
            writer.write(row)
    return str(folder)
