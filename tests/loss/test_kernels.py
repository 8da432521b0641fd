"""The kernels' own source, run on the CPU through the real wrapper."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.loss.build import SOURCES
from megatron_opdv.loss.kernels import Kernels
from megatron_opdv.loss.ops import Ops
from megatron_opdv.loss.paths import check_kernels
from tests.loss import emulated

# File, right text, wrong text, and what must give it away.
BREAKAGES = [
    ("common.cuh", "start + i < width ? row", "start + i <= width ? row", "heap-buffer-overflow"),
    ("common.cuh", "is_aligned(row) && start", "start", "misaligned address"),
    ("select.cuh", "if (slot < MAX_TILES) keys", "if (slot <= MAX_TILES) keys", "out of bounds"),
    ("select.cuh", "__syncthreads();  // every tile's numbers are written", "", "is off by"),
    ("divergence.cuh", "if (sizeof(T) < sizeof(float)) __syncthreads();", "", "gradient is off by"),
    (
        "divergence.cuh",
        "sum = warp_reduce(sum, Sum());",
        "if (lane) sum = warp_reduce(sum, Sum());",
        "warp diverged",
    ),
]


def test_kernels_agree_with_float64_under_the_sanitizers(tmp_path):
    library = emulated.build(tmp_path / "kernels.so", "-O1", "-g", *emulated.SANITIZERS)
    statuses, log = emulated.run_sanitized("all", library)
    assert statuses == [0], log


def test_broken_kernels_fail_that_test(tmp_path):
    libraries = []
    for number, (file, right, wrong, _) in enumerate(BREAKAGES):
        sources = shutil.copytree(SOURCES, tmp_path / str(number))
        text = (sources / file).read_text()
        assert text.count(right) == 1
        (sources / file).write_text(text.replace(right, wrong))
        libraries.append(emulated.build(sources / "kernels.so", *emulated.SANITIZERS, sources=sources))
    statuses, log = emulated.run_sanitized("first", *libraries)
    assert len(statuses) == len(BREAKAGES) and all(statuses), log
    for *_, sign in BREAKAGES:
        assert sign in log
        log = log.split(sign, 1)[1]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    widths=st.lists(st.one_of(st.integers(1, 600), st.integers(600, 40000)), min_size=1, max_size=5),
    k=st.one_of(st.integers(1, 150), st.integers(150, 1100)),
    levels=st.sampled_from([1, 3, 1000, 10**6]),
)
def test_top_k_is_that_of_a_stable_sort(emulated_library, widths, k, levels):
    generator = torch.Generator().manual_seed(k)
    logits = torch.randint(levels, (4, sum(widths)), generator=generator) * 8.0 / levels - 4
    logits[1], logits[2] = logits[1].sort().values, logits[2].sort(descending=True).values
    logits[3] *= 0  # 0.0 and -0.0
    wanted = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    tail = logits.double().scatter(1, wanted, -1e30).logsumexp(1)
    tokens = torch.zeros(4, dtype=torch.long)
    for ops in (Ops(), Kernels(emulated_library)):
        scans = [
            ops.scan(shard, sum(widths[:i]), tokens, wanted.shape[1])
            for i, shard in enumerate(logits.split(widths, 1))
        ]
        _, ids, buckets = ops.merge(*map(torch.stack, zip(*scans, strict=True)))
        assert torch.equal(ids, wanted)
        assert torch.equal(buckets[:, :-1], logits.gather(1, wanted))
        torch.testing.assert_close(buckets[:, -1], tail.float())


@pytest.mark.parametrize("name", ["scan", "merge", "dot", "divergence", "write_gradient"])
def test_start_up_check_names_a_kernel_that_is_one_percent_off(emulated_library, name):
    kernels = Kernels(emulated_library)
    right = getattr(kernels, name)

    def wrong(*arguments):
        out = right(*arguments)
        return out * 1.01 if isinstance(out, torch.Tensor) else (out[0] * 1.01, *out[1:])

    state = torch.get_rng_state()
    check_kernels(kernels, torch.device("cpu"))
    assert torch.equal(state, torch.get_rng_state())
    setattr(kernels, name, wrong)
    with pytest.raises(RuntimeError, match=f"the {name} kernel disagrees"):
        check_kernels(kernels, torch.device("cpu"))
