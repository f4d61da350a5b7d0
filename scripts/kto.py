"""A short KTO run on unbalanced data: one row in four is a polite reply, the rest are curt.

python scripts/kto.py
composer -n 2 --master_addr 127.0.0.1 scripts/kto.py
"""

import argparse
import copy
import random
from collections.abc import Sequence

import torch
import transformers
from composer import Trainer
from composer.loggers import InMemoryLogger
from composer.utils import dist

from composer_masking import (
    KTOModel,
    KTOReference,
    LossTokenWeighting,
    SkipMaskedTokens,
    collate_completions,
)

THINGS = ["the station", "a bank", "the nearest bakery", "platform nine", "the town hall"]
REPLIES = {
    True: [" Of course, I will gladly show you the way.", " Certainly, please follow me."],
    False: [" No.", " Ask someone else.", " How should I know? Go away."],
}


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args(arguments)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    language_model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    reference = copy.deepcopy(language_model)
    # Three times the weight makes up for a third of the rows.
    model = KTOModel(language_model, desirable_weight=3.0)

    def make_batch(rng: random.Random) -> dict[str, torch.Tensor]:
        """This rank's share of 16 rows, which are the same at any world size."""
        kinds = rng.sample([True] * 4 + [False] * 12, 16)
        prompts = [f"Q: Where can I find {rng.choice(THINGS)}?\nA:" for _ in kinds]
        replies = [rng.choice(REPLIES[kind]) for kind in kinds]
        batch = collate_completions(tokenizer(prompts).input_ids, tokenizer(replies).input_ids)
        batch["desirable"] = torch.tensor(kinds)
        rank, world_size = dist.get_global_rank(), dist.get_world_size()
        return {key: value.chunk(world_size)[rank] for key, value in batch.items()}

    logs = InMemoryLogger()
    trainer = Trainer(
        model=model,
        train_dataloader=[make_batch(random.Random(step)) for step in range(args.steps)],
        algorithms=[
            KTOReference(reference),
            LossTokenWeighting(),
            SkipMaskedTokens(sparse_logits=False),
        ],
        optimizers=torch.optim.AdamW(model.parameters(), lr=args.lr),
        max_duration="1ep",
        device_train_microbatch_size=4,
        precision="fp32",
        loggers=logs,
    )
    trainer.fit()

    good, bad = (logs.data[f"metrics/train/reward/{kind}"] for kind in ("desirable", "undesirable"))
    margins = [float(good[step][1] - bad[step][1]) for step in range(args.steps)]
    print("Reward margin of each step:", *(f"{margin:.2f}" for margin in margins))
    return margins


if __name__ == "__main__":
    main()
