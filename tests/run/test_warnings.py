import pytest

from megatron_opdv.run.warnings import find_warnings
from tests.report.runs import healthy

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("change", "kind", "fix"),
    [
        ({"trust_fraction": 0.0}, "empty_trust_region", "opdv diagnose"),
        ({"entropy": 0.1}, "entropy_collapse", "--lr"),
        ({"truncated_fraction": 0.4}, "truncated_responses", "--max-response-length"),
        ({"rollout_logprob_gap": 0.27}, "sampler_drift", "weight push"),
        ({"skipped": True}, "skipped_steps", "--lr"),
    ],
)
def test_each_fault_warns_alone_and_not_for_one_odd_step(change, kind, fix):
    good = [healthy(step) for step in range(1, 11)]
    assert find_warnings([*good, healthy(11, **change)]) == {}
    found = find_warnings(good + [healthy(step, **change) for step in range(11, 16)])
    assert list(found) == [kind] and fix in found[kind]


def test_absent_and_broken_figures_warn_of_nothing():
    assert find_warnings([]) == {}
    assert find_warnings([healthy(1, trust_fraction=0.0, margin_mean=None)] * 9) == {}  # as with grpo
    for value in (None, float("nan"), float("inf"), "0", 10**400):
        assert find_warnings([dict.fromkeys(healthy(1), value)] * 20) == {}
