"""Sliding windows and images that attend both ways, against a dense mask over each whole sequence."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from megatron_opdv.models.kernels.pattern_attention import pattern_attention
from megatron_opdv.models.kernels.patterns import Pattern, calls_for
from megatron_opdv.models.kernels.segments import Segments

CPU = torch.device("cpu")
PROMPTS = [23, 2, 9]
RESPONSES = [[19, 1, 5], [12, 3], [1]]
IMAGES = [range(2, 13), range(15, 18), range(27, 28)]
TOKENS = sum(PROMPTS) + sum(map(sum, RESPONSES))


def pack():
    is_visual = torch.zeros(sum(PROMPTS), dtype=torch.bool)
    for image in IMAGES:
        is_visual[list(image)] = True
    return Segments(PROMPTS, RESPONSES, CPU, is_visual=is_visual)


def dense_mask(pattern):
    """[queries, keys] of the pack, written out a pair at a time."""
    mask = torch.zeros(TOKENS, TOKENS, dtype=torch.bool)
    rows = torch.arange(TOKENS).split([*PROMPTS, *map(sum, RESPONSES)])
    for prompt, group, lengths in zip(rows, rows[len(PROMPTS) :], RESPONSES, strict=False):
        for response in group.split(lengths):
            sequence = [*prompt.tolist(), *response.tolist()]
            for position, query in enumerate(sequence):
                first = max(0, position + 1 - pattern.window) if pattern.window else 0
                mask[query, sequence[first : position + 1]] = True
    if pattern.images_both_ways:
        for image in IMAGES:
            for query in image:
                mask[query, query : image.stop] = True
    return mask


@pytest.mark.parametrize("images_both_ways", [False, True])
@pytest.mark.parametrize("window", [None, 2, 3, 5, 6, 9, 12, 19, 20, 23, 24, 30, 42, 99])
def test_output_and_gradients_are_those_of_a_dense_mask(window, images_both_ways):
    pattern = Pattern(window, images_both_ways)
    torch.manual_seed(0)
    inputs = [torch.randn(TOKENS, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    grad = torch.randn(TOKENS, 4, 8)

    out = pattern_attention(*inputs, pack(), pattern)
    by_head = [tensor.double().transpose(0, 1) for tensor in inputs]
    mask = dense_mask(pattern)
    expected = scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1).float()

    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad)
    )
    assert pattern.pairs(pack()) == mask.sum()


def test_responses_do_not_each_copy_the_window_of_their_prompt():
    segments = Segments([3000], [[100] * 8], CPU)
    calls = calls_for(segments, Pattern(1024), CPU)
    assert sum(len(call.key_rows) for call in calls.others) < 1.1 * segments.all.total
