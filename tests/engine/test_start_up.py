"""What the start-up check sees, and what it lets pass. It runs on both stacks."""

import gc
from unittest import mock

import pytest
import torch
import transformers

from composer_masking import Engine, collate_completions
from composer_masking.attention.tree import TreeAttention
from composer_masking.engine.comparison import Comparer
from composer_masking.precision import in_float32, rounding_tolerance, without_tf32
from tests.support import batches, kernels, tiny
from tests.support.engine import assert_as_stock, gradient_of, step, stock_gradient
from tests.support.marks import quick_only
from tests.support.reference import relative_error

TREE, CPU = batches.shared_prefixes(), torch.device("cpu")
HALF_TYPES = [torch.bfloat16, torch.float16]


def gaps_of(run):
    """Call ``run``, and return the Gap of each comparison that it makes."""
    gaps, gap = [], Comparer.gap

    def noting(*args):
        gaps.append(gap(*args))
        return gaps[-1]

    with mock.patch.object(Comparer, "gap", noting):
        run()
    return gaps


def attention_with_a_gradient_times(factor):
    attend = TreeAttention._attend

    def faulty(*args):
        result = attend(*args)
        return result.detach() + factor * (result - result.detach())

    return mock.patch.object(TreeAttention, "_attend", faulty)


@pytest.mark.parametrize("is_stored_in_half", [True, False])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_a_fault_of_a_twentieth_shows_in_half_precision(dtype, is_stored_in_half):
    model = tiny.tiny_transformer("llama").to(dtype if is_stored_in_half else torch.float32)
    with attention_with_a_gradient_times(1.05):
        run = step(model, TREE, dtype=None if is_stored_in_half else dtype)
    assert run.warned("outside the linear layers, because on a tiny input its gradient was") == 1


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("model_type", quick_only(tiny.TYPES, ["gemma2", "gpt2", "mixtral", "t5"]))
def test_a_right_model_in_half_precision_passes_with_room(model_type, dtype):
    kind = {**dict.fromkeys(tiny.SEQ2SEQ, "seq2seq"), **dict.fromkeys(tiny.MASKED, "masked_lm")}
    batch = getattr(batches, kind.get(model_type, "shared_prefixes"))()
    engine = Engine(tiny.tiny_transformer(model_type).to(dtype).train())
    with mock.patch("composer_masking.engine.parity.ParityCheck.documents_failure"):
        gaps = gaps_of(lambda: engine.plan(batch))
    assert gaps and all(2 * gap.error < gap.tolerance for gap in gaps)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_real_model_in_half_precision_passes_with_room(name, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(dtype).train()
    texts = [
        f"Count from {first}: " + ", ".join(map(str, range(first, 40))) for first in (1, 9, 30)
    ]
    rows = tokenizer(texts).input_ids
    batch = collate_completions([row[:4] for row in rows], [row[4:] for row in rows])
    gaps = gaps_of(lambda: Engine(model).plan(batch))
    assert len(gaps) > 2 and all(2 * gap.error < gap.tolerance for gap in gaps)


def test_a_fault_that_needs_one_of_the_batchs_tokens():
    def mix_after_the_last_token(module, args, output):
        return output + (args[0] == tiny.VOCAB - 1)[..., None].roll(1, 1) * output.roll(3, 1)

    model, mix_after_the_last_token.is_positionwise = tiny.build_model("llama"), True
    model.get_input_embeddings().register_forward_hook(mix_after_the_last_token)
    batch = {key: value[:, :24].clone() for key, value in TREE.items()}
    batch["input_ids"][:, 0] = tiny.VOCAB - 1
    assert "is off, because on some of the batch's rows" in assert_as_stock(model, batch)[1]


def test_its_cost_does_not_grow_with_the_rows():
    model, sizes = tiny.tiny_transformer("llama", max_position_embeddings=4096), []
    model.model.norm.register_forward_hook(lambda *call: sizes.append(call[2].shape[:2].numel()))
    tokens = torch.randint(2, tiny.VOCAB, (64, 4000), generator=torch.Generator().manual_seed(0))
    Engine(model).plan({"input_ids": tokens, "labels": tokens})
    assert max(sizes) <= 192 and sum(sizes) < 700


def test_flash_attention_is_judged_by_the_noise_of_its_own_precision():
    def planned():
        model = kernels.choose_flash(tiny.tiny_transformer("llama").bfloat16())
        with kernels.flash_attention():
            return step(model, TREE)

    assert not planned().warned("is off")
    with attention_with_a_gradient_times(1.2):
        assert planned().warned("remove_padding is off") == 1


def test_a_kernel_that_refuses_float32_is_checked_in_its_own_precision():
    def refuse_float32(module, args):
        assert args[0].dtype != torch.float32

    model = tiny.tiny_transformer("llama").bfloat16()
    model.model.norm.register_forward_pre_hook(refuse_float32)
    assert not step(model, TREE).warned("is off")


def test_widening_gives_float32s_gradient_and_keeps_no_copy_of_a_weight():
    model = tiny.tiny_transformer("llama").bfloat16()
    weights, kept = dict(model.named_parameters()), []
    with in_float32(model, CPU):
        hook = model.lm_head.register_forward_hook(
            lambda *_: kept.extend(each for each in gc_tensors() if hasattr(each, "widened_from"))
        )
        model(**TREE).loss.backward()
    hook.remove()
    assert not kept and all(model.get_parameter(name) is weights[name] for name in weights)
    gradient = gradient_of(model)
    assert relative_error(gradient, stock_gradient(model.float(), TREE)) < 2**-8


def gc_tensors():
    return (each for each in gc.get_objects() if type(each) is torch.Tensor)


def test_tf32_is_read_and_turned_off_under_either_name():
    matmul, cuda = torch.backends.cuda.matmul, torch.device("cuda")
    name, on = (
        ("fp32_precision", "tf32")
        if hasattr(torch.backends, "fp32_precision")
        else ("allow_tf32", True)
    )
    before = getattr(matmul, name)
    setattr(matmul, name, on)
    try:
        with without_tf32():
            assert rounding_tolerance([torch.float32], cuda) == 1e-3
        assert rounding_tolerance([torch.float32], cuda) == 8 * torch.finfo(torch.float16).eps
    finally:
        setattr(matmul, name, before)
