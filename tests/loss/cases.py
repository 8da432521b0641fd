"""Seeded random cases for `megatron_opdv.verify.loss_accuracy.measure`."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_opdv.verify.loss_accuracy import DTYPES, ROWS, Case


def is_resolvable(case):
    """A float32 log-sum-exp cannot resolve a very confident teacher's tail; test_pitfalls.py bounds that."""
    return not (case.loss == "scored" and case.rows == "peaked")


CASES = st.builds(
    Case,
    vocab=st.one_of(st.integers(1, 600), st.integers(600, 20000)),
    padding=st.sampled_from([0, 1, 128, 3000]),
    tokens=st.sampled_from([8, 4, 12, 0]),
    size=st.sampled_from([16, 3, 37, 64]),
    top_k=st.one_of(st.integers(1, 130), st.sampled_from([100, 700, 30000])),
    alpha=st.sampled_from([0.5, 0, 1, 0.01, 0.3, 0.99]),
    rows=st.sampled_from(ROWS),
    dtype=st.sampled_from(DTYPES),
    loss=st.sampled_from(["jsd", "scored", "jsd", "scored", "sft", "ppo"]),
    main_grad=st.booleans(),
    sequence_parallel=st.booleans(),
    seed=st.integers(0, 1000),
).filter(is_resolvable)


def random_cases(count):
    """Return about `count` of CASES as a list. Every process gets the same ones, in the same order."""
    cases = []

    @settings(max_examples=count, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(CASES)
    def collect(case):
        cases.append(case)

    collect()
    return cases
