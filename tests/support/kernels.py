"""Plain PyTorch in place of GPU kernels, with the behaviour of theirs that matters here."""

import contextlib
import sys
import types
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

_TORCH_CROSS_ENTROPY = F.cross_entropy


def _attend(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False, **options):
    """Causal from the bottom right, with grouped heads, a window, a soft-cap and sinks."""
    key, value = (
        each.repeat_interleave(query.shape[-2] // key.shape[-2], -2) for each in (key, value)
    )
    scores = torch.einsum("...qhd,...khd->...hqk", query, key)
    scores = scores * (softmax_scale or query.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    columns = torch.arange(key.shape[-3])
    distance = columns[-query.shape[-3] :, None] - columns
    window, _ = options.get("window_size") or (len(columns), 0)
    scores = scores.masked_fill(((distance < 0) & causal) | (distance > window), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := options.get("s_aux")) is not None:
        total = total.logaddexp(sinks[:, None, None])
    return torch.einsum("...hqk,...khd->...qhd", (scores - total).exp(), value)


def _attend_to_each_sequence(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    window_size=None,
    softcap=None,
    s_aux=None,
    **options,
):
    options |= {"window_size": window_size, "softcap": softcap, "s_aux": s_aux}
    queries = query.split(cu_seqlens_q.diff().tolist())
    keys, values = (each.split(cu_seqlens_k.diff().tolist()) for each in (key, value))
    return torch.cat(
        [_attend(*each, **options) for each in zip(queries, keys, values, strict=True)]
    )


def _cuda_scores(query, key, bounds, is_causal, scale, window_size_left=None, window_size_right=0):
    """Each sequence's slices and its masked scores, of shape (heads, queries, keys)."""
    assert all(each.is_contiguous() for each in (query, key)) and window_size_right == 0
    query_bounds, key_bounds, most_queries, most_keys = bounds
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (most_queries, most_keys)
    assert query_bounds.dtype == torch.int32
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    for ends in zip(*(pairwise(each.tolist()) for each in bounds[:2]), strict=True):
        rows, columns = (slice(*each) for each in ends)
        scores = torch.einsum("qhd,khd->hqk", query[rows], key[columns]) * scale
        places = torch.arange(scores.shape[2])
        distance = (len(places) - scores.shape[1] + torch.arange(scores.shape[1]))[:, None] - places
        is_hidden = (distance < 0) | (distance > (window_size_left or len(places)))
        yield rows, columns, scores.masked_fill(is_hidden & is_causal, -torch.inf)


def _cuda_forward(query, key, value, *arguments, **options):
    *bounds, _, is_causal, _ = arguments
    output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[1], len(query))
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    for rows, columns, scores in _cuda_scores(query, key, bounds, is_causal, **options):
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[columns])
        logsumexp[:, rows] = scores.logsumexp(-1)
    return output, logsumexp, None, None, None


def _cuda_backward(upstream, query, key, value, output, logsumexp, *arguments, **options):
    """As FlashAttention does, it takes the weights from the log-sum-exp that it is given."""
    *bounds, _, is_causal, _, _ = arguments
    group = query.shape[1] // key.shape[1]
    keys, values = (each.repeat_interleave(group, 1) for each in (key, value))
    of_query, of_key, of_value = map(torch.empty_like, (query, keys, values))
    for rows, columns, scores in _cuda_scores(query, key, bounds, is_causal, **options):
        weights = (scores - logsumexp[:, rows, None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", upstream[rows], values[columns])
        mean = (upstream * output)[rows].sum(-1).T[..., None]
        of_scores = weights * (of_weights - mean) * options["scale"]
        of_query[rows] = torch.einsum("hqk,khd->qhd", of_scores, keys[columns])
        of_key[columns] = torch.einsum("hqk,qhd->khd", of_scores, query[rows])
        of_value[columns] = torch.einsum("hqk,qhd->khd", weights, upstream[rows])
    return of_query, *(each.unflatten(1, (-1, group)).sum(2) for each in (of_key, of_value))


def cuda_flash_kernel():
    """PyTorch's variable-length kernel, as its schema and its meta function describe it."""
    aten = mock.Mock(wraps=torch.ops.aten)
    aten._flash_attention_forward = mock.Mock(side_effect=_cuda_forward)
    aten._flash_attention_backward = mock.Mock(side_effect=_cuda_backward)
    return mock.patch("composer_masking.attention.kernels.aten", aten)


def _pad(values, indices, rows, width):
    padded = values.new_zeros(rows * width, *values.shape[1:]).index_copy(0, indices, values)
    return padded.unflatten(0, (rows, width))


def choose_flash(model):
    """A model can be built with it only on a GPU. GPT-2 keeps a copy of the choice."""
    for each in (model.config, *model.modules()):
        if hasattr(each, "_attn_implementation"):
            each._attn_implementation = "flash_attention_2"
    return model


def flash_attention():
    """Transformers' own code then chooses between the kernels, as it does on a GPU."""
    utilities = modeling_flash_attention_utils
    if hasattr(utilities, "_lazy_imports"):  # Transformers 5 loads them by the config's name.
        kernels = _attend, _attend_to_each_sequence, None, _pad, utilities._unpad_input

        def load(name, *_, **__):
            return {"flash_attention_2": kernels}[name]

        return mock.patch.multiple(utilities, _lazy_imports=load, _loaded_implementation=None)
    return mock.patch.multiple(
        utilities,
        create=True,
        flash_attn_func=_attend,
        flash_attn_varlen_func=_attend_to_each_sequence,
        index_first_axis=lambda values, indices: values[indices],
        pad_input=_pad,
        _flash_supports_window_size=True,
    )


class _OverwritingCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, labels):
        with torch.enable_grad():
            copy = logits.detach().clone().requires_grad_()
            loss = _TORCH_CROSS_ENTROPY(copy, labels)
            (context.gradient,) = torch.autograd.grad(loss, copy)
        logits.data.copy_(context.gradient)  # A kernel's write does not show in the version either.
        return loss.detach()

    @staticmethod
    def backward(context, scale):
        return scale * context.gradient, None


def ligers_cross_entropy():
    def cross_entropy(logits, labels, **_):
        return _OverwritingCrossEntropy.apply(logits, labels)

    return mock.patch.object(F, "cross_entropy", cross_entropy)


def with_ligers_fused_head(transformer):
    """While it trains, the model computes its loss from the head's weight and returns no logits."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.model(input_ids, attention_mask)[0]
        if labels is None:
            return CausalLMOutputWithPast(logits=self.lm_head(hidden))
        logits = hidden @ self.lm_head.weight.T
        return CausalLMOutputWithPast(loss=self.loss_function(logits, labels, logits.shape[-1]))

    transformer.forward = types.MethodType(forward, transformer)
    return transformer


@contextlib.contextmanager
def megablocks(model):
    """llm-foundry's own loss() then adds `lbl`, here a mean over a block's output."""
    seen = []
    moe = types.SimpleNamespace(
        clear_load_balancing_loss=seen.clear,
        batched_load_balancing_loss=lambda _: 0.1 * seen[0].square().mean(),
    )
    model.config.ffn_config["ffn_type"] = "mb_dmoe"
    model.model.transformer.blocks[0].ffn.register_forward_hook(lambda *call: seen.append(call[2]))
    names = ["megablocks", "megablocks.layers", "megablocks.layers.moe"]
    sys.modules.update(dict.fromkeys(names, moe))
    try:
        with mock.patch("llmfoundry.models.mpt.modeling_mpt.ffns_with_megablocks", ["mb_dmoe"]):
            yield
    finally:
        for name in names:
            del sys.modules[name]
