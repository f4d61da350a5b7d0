"""Train through the real Transformers Trainer or one of TRL's, with or without `attach`."""

import contextlib
import copy
import importlib.util
import io
import os
import random
import tempfile
import warnings
from dataclasses import dataclass
from unittest import mock

import accelerate
import datasets
import pytest
import tokenizers
import torch
import transformers

from composer_masking import attach
from composer_masking.hosts.transformers.losses import POST_TRAINERS
from tests.support import tiny
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, flatten

HAS_TRL = importlib.util.find_spec("trl") is not None
if HAS_TRL:
    import trl

needs_trl = pytest.mark.skipif(not HAS_TRL, reason="TRL is in the second environment")
KINDS = ["plain", pytest.param("sft", marks=needs_trl)]
datasets.disable_progress_bars()

TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<eos>{% endgeneration %} "
    "{% else %}{{ message.content }}<eos> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = ["<pad>", "<eos>", "user", "assistant", *(f"w{n}" for n in range(4, tiny.VOCAB))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<pad>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def rows(layout, count=14, common=8):
    """Prompts with some tokens in common, and answers of very unlike lengths."""
    draw, start = random.Random(0), [9 + number % 29 for number in range(common)]

    def tokens(most):
        return [draw.randrange(4, tiny.VOCAB) for _ in range(draw.randint(1, most))]

    def row(prompt, answer):
        question, reply = (" ".join(f"w{n}" for n in each) for each in (prompt, answer))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        turned = reply.split()[::-2] + ["w7"] * (len(prompt) % 4)
        return {
            "tokens": {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer},
            "all_labelled": {"input_ids": prompt + answer, "labels": prompt + answer},
            "seq2seq": {"input_ids": prompt, "labels": answer},
            "text": {"text": f"{question} {reply}"},
            "completions": {"prompt": f"{question} ", "completion": reply},
            "dpo": {"prompt": f"{question} ", "chosen": reply, "rejected": " ".join(turned)},
            "kto": {"prompt": f"{question} ", "completion": reply, "label": len(answer) % 3 > 0},
            "prompts": {"prompt": question},
            "chats": {"messages": turns * (1 + len(answer) % 2)},
        }[layout]

    return datasets.Dataset.from_list([row([*start, *tokens(5)], tokens(12)) for _ in range(count)])


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, *_, **__: self.seen.append(
            (name, state.global_step, state.epoch)
        )


def variety(completion_ids, **columns):
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


def teacher_for(model):
    """A model of the same kind with other weights."""
    teacher, noise = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in teacher.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=noise)
    return teacher.requires_grad_(False)


def post_training(kind, model):
    """The layout, the settings and the other arguments of one of TRL's post-trainers."""
    is_adapted = hasattr(model, "peft_config")
    if kind in ("DPO", "KTO"):
        return kind.lower(), {}, {} if is_adapted else {"ref_model": teacher_for(model)}
    settings = {"max_completion_length": 9}
    if kind == "Distillation":
        teacher = tiny.build_model("llama") if is_adapted else model
        return (
            "prompts",
            settings | {"learning_rate": 1 if is_adapted else 0.3},
            {"teacher_model": teacher_for(teacher)},
        )
    settings |= {"num_generations": 3, "num_generations_eval": 2}
    return "prompts", settings, {"reward_funcs": variety}


def name_after_a_copy(model, folder):
    """TRL loads a reference by the model's name. `save_pretrained` writes on one rank only."""
    model.config.architectures, model.config._name_or_path = [type(model).__name__], folder
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")


def make_trainer(kind, folder, model="llama", layout=None, trainer_options=None, **arguments):
    """Its 14 rows make batches of 2 and steps of 3, so that an epoch ends with a short step."""
    model = str(model) if isinstance(model, os.PathLike) else tiny.build_model(model)
    words, options = tokenizer(), {}
    if kind in POST_TRAINERS:
        layout, settings, options = post_training(kind, model)
        arguments = {**settings, "max_steps": 3, "gradient_checkpointing": False, **arguments}
        if "reward_funcs" in options:
            name_after_a_copy(model, f"{folder}/start")
    data = rows(layout or ("completions" if kind == "sft" else "tokens"))
    options |= {"train_dataset": data, "eval_dataset": data, "processing_class": words}
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        **arguments,
    }
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Transformers 4 leaves the last one there.
    if kind != "plain":
        name = {"sft": "SFT"}.get(kind, kind)
        build = getattr(trl, f"{name}Trainer")
        arguments = getattr(trl, f"{name}Config")(folder, **arguments)
    else:
        build, arguments = transformers.Trainer, transformers.TrainingArguments(folder, **arguments)
        options["data_collator"] = transformers.DataCollatorForSeq2Seq(words)
    options |= trainer_options or {}
    return options.pop("build", build)(model=model, args=arguments, **options)


@dataclass
class TrainerRun:
    update: torch.Tensor
    logs: list
    events: list
    printed: str
    warnings: list

    def total(self, count):
        return sum(line.get(f"tokens/step/{count}", 0) for line in self.logs)


def fit(kind, attached=None, *, folder=None, resume=None, prepare=None, **options):
    """``attached`` has the arguments of `attach`, if that is to be called."""
    events, printed = Events(), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as temporary,
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stderr(printed),
    ):
        warnings.simplefilter("always")
        trainer = make_trainer(kind, str(folder or temporary), **options)
        trainer.add_callback(events)
        before = flatten(trainer.model)
        with prepare(trainer) if prepare else contextlib.nullcontext():
            if attached is not None:
                attach(trainer, **attached)
            trainer.train(resume_from_checkpoint=resume)
            update = flatten(trainer.model) - before
    messages = [str(each.message) for each in caught]
    return TrainerRun(update, trainer.state.log_history, events.seen, printed.getvalue(), messages)


def fit_sharded(attached, kind="sft", **options):
    """Under Accelerate's own FSDP2 wrapping, which it chooses only on a GPU."""

    @contextlib.contextmanager
    def as_on_a_gpu(trainer):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=False,
        )
        shared = {"distributed_type": accelerate.DistributedType.FSDP, "fsdp_plugin": plugin}
        trainer.is_fsdp_enabled = True
        with mock.patch.dict(accelerate.state.AcceleratorState._shared_state, shared):
            yield

    return fit(kind, attached, prepare=as_on_a_gpu, **options)


def assert_same_run(ours, stock, tolerance=TOLERANCE):
    # A reward and GRPO's loss are differences, and may be next to 0.
    least = tolerance if any("reward" in key for key in stock.logs[0]) else 0
    assert stock.update.norm() > 0.01 and ours.total("body_positions") > 0
    assert relative_error(ours.update, stock.update) <= tolerance
    assert ours.events == stock.events
    for mine, theirs in zip(ours.logs, stock.logs, strict=True):
        keys = {key for key in theirs if not key.startswith("tokens/")}
        assert {key for key in mine if not key.startswith("tokens/")} == keys
        for key in (key for key in keys if not key.endswith(("runtime", "second", "_time"))):
            # In half precision, rounding changes which logit is the highest.
            if mine[key] != theirs[key] and (tolerance == TOLERANCE or "accuracy" not in key):
                assert mine[key] == pytest.approx(theirs[key], rel=tolerance, abs=least), key
