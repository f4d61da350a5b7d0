"""`logprobs`, a loss of the user's own and `sample`, against float64 and one example at a time."""

import copy
import warnings

import hypothesis
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st

from composer_masking import Engine, MaskingError, collate_completions
from composer_masking.engine.distillation import distillation_loss
from tests.support import tiny
from tests.support.engine import bare, gradient_of, parallel
from tests.support.ranks import is_last_rank
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

SYSTEM = [5, 9, 14, 3, 22, 17, 8, 30]
PROMPTS = [SYSTEM + tail for tail in ([4, 6], [4, 6], [7], [7], [11, 12, 13], [11, 12, 13])]
PROMPTS += [[20, 21]] * 2
ANSWERS = [[2, 3, 4], [2, 9], [10] * 14, [12, 3], [6], [7, 7, 8, 9], [15, 16, 17], [18]]
SETUPS = ["ddp", "fsdp2"]


def pairs(model="llama"):
    batch = collate_completions(PROMPTS, ANSWERS, is_encoder_decoder=model == "t5")
    columns = {"group": torch.arange(8) // 2, "reference": torch.linspace(-9, -3, 8)}
    return {**batch, **columns, "name": list("abcdefgh")}


def rows_of(batch, rows):
    return {key: value[rows] for key, value in batch.items()}


def dpo(logprobs, batch):
    gains = logprobs.sum(1) - batch["reference"]
    return -F.logsigmoid(0.1 * (gains[0::2] - gains[1::2]))


def per_label(logprobs, batch):
    """Each label's loss depends on the rest of its example."""
    return -logprobs * logprobs.sum(1, keepdim=True).div(20).exp()


def own_logprobs(model, batch, temperature=1.0):
    rows = []
    for tokens, real, labels in zip(
        batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True
    ):
        tokens = tokens[real.bool()]
        if model.config.is_encoder_decoder:
            logits = model(input_ids=tokens[None], labels=labels[None].clone()).logits[0]
        else:
            logits = F.pad(model(tokens[None]).logits[0], (0, 0, 1, len(labels) - len(tokens) - 1))
        rows.append(-F.cross_entropy(logits / temperature, labels, reduction="none"))
    return torch.stack(rows) * (batch.get("loss_mask", torch.ones(())) != 0)


def expected(model, batch, loss, reduction="token_mean", temperature=1.0):
    """The loss of the whole batch at once, and its gradient."""
    model = bare(model).double()
    losses = loss(own_logprobs(model, batch, temperature), batch)
    if losses.ndim == 2:
        weights = (batch["labels"] != -100) * batch.get("loss_mask", torch.ones(())).double()
        if reduction == "sequence_mean":
            weights = weights / weights.sum(1, keepdim=True)
        losses = (losses * weights).sum() / weights.sum()
    losses.mean().backward()
    return losses.mean().item(), gradient_of(model)


def train(model, batch, loss, *, setup=None, temperature=1.0, dtype=None, **options):
    model = bare(model)
    if options.pop("checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with parallel(model, setup) as whole, torch.autocast("cpu", dtype, enabled=dtype is not None):
        engine = Engine(whole, **options)
        result = engine.forward_backward(batch, loss=loss, temperature=temperature)
        return result, gradient_of(model)


def assert_exact(run, right, tolerance=TOLERANCE):
    (result, gradient), (loss, right_gradient) = run, right
    assert result.loss == pytest.approx(loss, rel=tolerance)
    assert relative_error(gradient, right_gradient) <= tolerance


@pytest.mark.parametrize(("model", "max_positions"), [("llama", 5), ("gpt2", None), ("t5", 40)])
def test_logprobs(model, max_positions):
    batch = {**pairs(model), "loss_mask": torch.tensor([1, 0, 0.5, 1, 1, 1, 1, 1])[:, None]}
    batch["loss_mask"] = batch["loss_mask"].expand_as(batch["labels"])
    engine = Engine(trained := bare(model), max_positions=max_positions)
    for temperature in (1.0, 0.7):
        right = own_logprobs(bare(model).double(), batch, temperature).float()
        torch.testing.assert_close(engine.logprobs(batch, temperature=temperature), right)
    halves = engine.logprobs([rows_of(batch, slice(3)), rows_of(batch, slice(3, 8))])
    torch.testing.assert_close(torch.cat(halves), engine.logprobs(batch))
    assert trained.training and not halves[0].requires_grad


@pytest.mark.parametrize("loss", [dpo, per_label])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {}),
        ("llama", {"max_positions": 20}),
        ("llama", {"max_positions": 3, "checkpointing": True}),
        ("llama", {"max_positions": 9, "chunk_logits": False}),
        ("llama", {"max_positions": 46, "remove_padding": False}),
        ("llama", {"max_positions": 23, "trim_padding": False, "sparse_logits": False}),
        ("lora_head", {"max_positions": 9}),
        ("t5", {"max_positions": 30}),
    ],
    ids=str,
)
def test_a_loss_is_exact_at_any_cut(model, options, loss):
    batch = pairs(model)
    assert_exact(train(model, batch, loss, **options), expected(model, batch, loss))


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_weights_and_a_temperature(reduction):
    batch = pairs()
    batch["loss_mask"] = (1 + batch["input_ids"] % 3) / 2
    run = train("llama", batch, per_label, reduction=reduction, temperature=0.7, max_positions=12)
    assert_exact(run, expected("llama", batch, per_label, reduction, 0.7))


def test_only_a_group_that_does_not_fit_runs_twice():
    def runs_twice(max_positions, rows=slice(None)):
        result, _ = train("llama", rows_of(pairs(), rows), dpo, max_positions=max_positions)
        return result.counts["no_grad_positions"]

    assert runs_twice(64) == 0
    # At most the prefixes are kept, until the pair with 14 + 2 targets no longer fits.
    assert runs_twice(15, slice(2, 4)) == len(SYSTEM)
    assert runs_twice(14, slice(2, 4)) >= len(SYSTEM) + 15


def of_the_whole_batch(logprobs, batch):
    return logprobs.sum(1).div(10).logsumexp(0)


@pytest.mark.parametrize("max_positions", [None, 6])
def test_a_loss_of_the_whole_batch_is_one_group(max_positions):
    batch = {**pairs(), "group": [3] * 8}
    run = train("llama", batch, of_the_whole_batch, max_positions=max_positions)
    assert_exact(run, expected("llama", batch, of_the_whole_batch))


def spread_within_groups(logprobs, batch):
    sums = (logprobs.sum(1) * batch["place"]).div(30)
    assert batch["place"].diff().gt(0).all()  # The rows come in their given order.
    return torch.stack([sums[batch["group"] == n].logsumexp(0) for n in batch["group"].unique()])


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.lists(
        st.tuples(st.integers(1, 8), st.lists(st.integers(2, 4), max_size=6), st.integers(-1, 2)),
        min_size=1,
        max_size=7,
    ),
    st.sampled_from([1, 4, 9, 16, 30]),
    st.sampled_from([{}, {"share_prefixes": False}, {"remove_padding": False}]),
)
def test_any_groups_in_any_order_and_some_without_targets(rows, max_positions, options):
    lengths, answers, groups = zip(*rows, strict=True)
    hypothesis.assume(any(answers) and (max_positions > 15 or "remove_padding" not in options))
    batch = collate_completions([SYSTEM[:length] for length in lengths], answers)
    batch |= {"group": torch.tensor(groups), "place": torch.arange(1, len(rows) + 1)}
    run = train("llama", batch, spread_within_groups, max_positions=max_positions, **options)
    assert_exact(run, expected("llama", batch, spread_within_groups))


def test_a_group_is_of_one_mapping():
    batch = pairs()
    parts = [rows_of(batch, slice(at, at + 2)) | {"group": [0, 0]} for at in range(0, 8, 2)]
    assert_exact(train("llama", parts, dpo, max_positions=9), expected("llama", batch, dpo))


def test_half_precision_is_as_near_as_the_cross_entropy_is():
    batch, limit = pairs(), 4 * torch.finfo(torch.bfloat16).eps
    run = train("llama", batch, dpo, dtype=torch.bfloat16, max_positions=9)
    assert_exact(run, expected("llama", batch, dpo), limit)


def test_a_split_group_runs_without_dropout():
    model = tiny.tiny_transformer("gpt2", resid_pdrop=0.5)
    with pytest.warns(UserWarning, match="runs without dropout"):
        run = train(model, pairs(), dpo, max_positions=9)
    assert_exact(run, expected("gpt2", pairs(), dpo))


def own_share(batch, cut):
    return rows_of(batch, slice(cut, None) if dist.get_rank() else slice(cut))


def train_a_share(model, cut, loss, **options):
    return train(model, own_share(pairs(), cut), loss, **options)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("loss", "max_positions"), [(dpo, 9), (per_label, None)])
def test_on_two_ranks_of_which_one_splits_a_group(two_ranks, setup, loss, max_positions):
    for run in two_ranks.run(
        train_a_share, "lora", 2, loss, setup=setup, max_positions=max_positions
    ):
        assert_exact(run, expected("lora", pairs(), loss))


OTHER = torch.ones((), requires_grad=True)
BAD_LOSSES = {
    "has returned shape ()": lambda logprobs, batch: dpo(logprobs, batch).mean(),
    "or one for each group, of shape": lambda logprobs, batch: logprobs.sum(1),
    "has returned list": lambda logprobs, batch: dpo(logprobs, batch).tolist(),
    "has no gradient by logprobs": lambda logprobs, batch: dpo(logprobs.detach(), batch),
    "another tensor that requires a gradient": lambda *both: OTHER * dpo(*both),
    "'reward'": lambda logprobs, batch: batch["reward"],
}


def error_on_the_last_rank(message):
    is_last = is_last_rank()
    with parallel(model := bare("llama"), "ddp" if dist.is_initialized() else None) as whole:
        engine = Engine(whole, max_positions=20)
        with pytest.raises((MaskingError, KeyError)) as raised:
            engine.forward_backward(pairs(), loss=BAD_LOSSES[message] if is_last else dpo)
        assert all(parameter.grad is None for parameter in model.parameters())
        engine.forward_backward(pairs(), loss=dpo)
    return str(raised.value), gradient_of(model)


@pytest.mark.parametrize("message", BAD_LOSSES)
def test_a_bad_loss_is_an_error_on_every_rank_and_the_next_step_is_right(on_ranks, message):
    for error, gradient in on_ranks(error_on_the_last_rank, message):
        assert message in error
        assert relative_error(gradient, expected("llama", pairs(), dpo)[1]) <= TOLERANCE


@pytest.mark.parametrize("group", [torch.arange(7), torch.ones(8), list("aabbccdd")])
def test_a_bad_group_column(group):
    with pytest.raises(MaskingError, match="not one integer for each of the 8 rows"):
        train("llama", {**pairs(), "group": group}, dpo)


@pytest.mark.parametrize("max_positions", [None, 5])
def test_a_teacher(max_positions):
    teacher, student, batch = tiny.tiny_transformer("gpt2"), bare("llama").double(), pairs()
    inputs, is_target = batch["input_ids"], batch["labels"][:, 1:] != -100
    logits = [model(inputs).logits[:, :-1] for model in (student, copy.deepcopy(teacher).double())]
    options = {"temperature": 2.0, "divergence": "reverse_kl"}
    loss = distillation_loss(*logits, **options)[is_target].mean()
    loss.backward()
    engine = Engine(
        model := bare("llama"), teacher=teacher, alpha=1, max_positions=max_positions, **options
    )
    assert_exact(
        (engine.forward_backward(batch), gradient_of(model)), (loss.item(), gradient_of(student))
    )
    with pytest.raises(MaskingError, match="an Engine without a teacher"):
        engine.forward_backward(batch, loss=dpo)


STOPS = (1, 7, 20, 33)  # The first is the EOS.


def sample(model="llama", prompts=PROMPTS[::2], setup=None, seed=3, **options):
    with parallel(bare(model), setup) as whole, warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "^(?!sampling)")
        return Engine(whole, **options).sample(prompts, 3, 12, 0.9, seed, stop_tokens=STOPS[1:])


def completions_in(batch):
    return [row[row != -100].tolist() for row in batch["labels"]]


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_samples_are_a_batch_to_train_on(model):
    batch = sample(model)
    completions, prompts = completions_in(batch), [each for each in PROMPTS[::2] for _ in range(3)]
    given = collate_completions(prompts, completions, is_encoder_decoder=model == "t5")
    assert all(batch[key].equal(given[key]) for key in given) and len({*map(str, completions)}) > 9
    right = own_logprobs(bare(model).double(), batch, 0.9).float()
    torch.testing.assert_close(batch["logprobs"], right)
    assert batch["finished"].tolist() == [tokens[-1] in STOPS for tokens in completions]
    for tokens, has_finished in zip(completions, batch["finished"], strict=True):
        assert not {*STOPS} & {*tokens[:-1]} and (has_finished or len(tokens) == 12)
    assert 0 < batch["finished"].sum() < 12


def test_draws_depend_on_the_seed_and_not_on_the_cut():
    drawn = completions_in(sample())
    for options in ({"max_positions": 2}, {"remove_padding": False}):
        assert completions_in(sample(**options)) == drawn
    assert completions_in(sample(seed=4)) != drawn
    engine, unseeded = Engine(bare("llama")), []
    for seed in (0, None, 0):
        torch.manual_seed(seed) if seed is not None else None
        unseeded.append(completions_in(engine.sample(PROMPTS, max_new_tokens=4)))
    assert unseeded[0] == unseeded[2] != unseeded[1]


def test_first_tokens_come_as_often_as_the_model_says():
    model = bare("llama")
    batch = Engine(model).sample([SYSTEM], 4000, max_new_tokens=1, temperature=0.5, seed=0)
    shares = batch["labels"][:, -1].bincount(minlength=tiny.VOCAB) / 4000
    right = (model(torch.tensor([SYSTEM])).logits[0, -1] / 0.5).softmax(0)
    assert ((shares - right).abs() <= 4 * (right / 4000).sqrt() + 1e-3).all()


def sample_a_share(setup):
    prompts = PROMPTS[::2][1:] if dist.get_rank() else PROMPTS[:1]
    return completions_in(sample("lora", prompts, setup))


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks_draw_what_one_does(two_ranks, setup):
    assert sum(two_ranks.run(sample_a_share, setup), []) == completions_in(sample("lora"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["Hello"]}, "lists of token ids"),
        ({"prompts": [3, 4]}, "lists of token ids"),
        ({"prompts": [[3], []]}, "none of them empty"),
        ({"prompts": [[3, 99]]}, "vocabulary has 40 tokens"),
        ({"max_new_tokens": 64}, "may need 65 positions"),
        ({"n": 0}, "n is 0"),
        ({"temperature": 0}, "use a positive number"),
    ],
)
def test_a_bad_request_for_samples(arguments, message):
    with pytest.raises(MaskingError, match=message):
        Engine(bare("gpt2")).sample(**{"prompts": [[3, 4]], "max_new_tokens": 4, **arguments})
