import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model

pytestmark = pytest.mark.fast


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.sampled_from(["smolvlm", "qwen3_vl", "qwen3_5"]),
    st.sampled_from([1, 2]),
    st.lists(st.floats(0, 1), max_size=4),
)
def test_any_flat_cuts_cover_each_element_once_and_in_the_same_place(tiny_model, name, ranks, cuts):
    rules = family_of(find_model(tiny_model(name)).config).rules(ranks).values()
    counts = {part.name: torch.zeros(part.matrix) for rule in rules for part in rule.parts}
    for rule in rules:
        size = math.prod(rule.local_matrix(ranks))
        edges = [0, *sorted(int(cut * size) for cut in cuts), size]
        for rank in range(1 if rule.dim is None else ranks):
            flat, whole = (
                torch.arange(float(size)),
                {part.name: torch.zeros(part.matrix) for part in rule.parts},
            )
            for block in rule.blocks(flat, rank, ranks):
                whole[block.part.name][block.region] = block.data
            for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                for block in rule.blocks(flat[start:end], rank, ranks, start):
                    assert torch.equal(block.data, whole[block.part.name][block.region])
                    counts[block.part.name][block.region] += 1
    assert all((count == 1).all() for count in counts.values())
