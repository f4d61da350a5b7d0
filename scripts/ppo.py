"""A short PPO run that teaches a model to use commas.

python scripts/ppo.py --model distilbert/distilgpt2
python scripts/ppo.py --model google-t5/t5-small
"""

import argparse
import copy
import random
from collections.abc import Iterator, Sequence

import torch
import transformers
from composer import Trainer
from composer.loggers import InMemoryLogger
from composer.utils import dist, reproducibility

from composer_masking import LossTokenWeighting, PPOModel, PPORollouts, SkipMaskedTokens

PLACES = ["kitchen", "garden", "old harbour", "market", "attic of the house"]
OPENINGS = ["In the {} there are", "We went to the {} and saw", "The {} was full of"]


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rollouts", type=int, default=12)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args(arguments)
    reproducibility.seed_all(dist.get_global_rank())

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    is_seq2seq = transformers.AutoConfig.from_pretrained(args.model).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    language_model = auto.from_pretrained(args.model)
    reference = copy.deepcopy(language_model)
    model = PPOModel(language_model)

    def prompts() -> Iterator[list[list[int]]]:
        while True:
            texts = [random.choice(OPENINGS).format(random.choice(PLACES)) for _ in range(16)]
            yield tokenizer(texts)["input_ids"]

    def count_commas(prompt: Sequence[int], completion: Sequence[int]) -> float:
        return tokenizer.decode(completion).count(",")

    rollouts = PPORollouts(model, reference, prompts(), count_commas, max_new_tokens=10)
    logs = InMemoryLogger()
    trainer = Trainer(
        model=model,
        train_dataloader=rollouts,
        algorithms=[LossTokenWeighting(), SkipMaskedTokens(sparse_logits=False)],
        optimizers=torch.optim.AdamW(model.parameters(), lr=args.lr),
        max_duration=f"{args.rollouts * rollouts.steps_per_rollout}ba",
        device_train_microbatch_size=8,
        precision="fp32",
        loggers=logs,
    )
    trainer.fit()

    steps = logs.data["metrics/train/score"][:: rollouts.steps_per_rollout]
    rewards = [float(reward) for _, reward in steps]
    print("Mean reward of each rollout:", *(f"{reward:.2f}" for reward in rewards))
    return rewards


if __name__ == "__main__":
    main()
