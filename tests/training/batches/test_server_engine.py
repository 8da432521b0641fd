"""Two data-parallel ranks against a server that misbehaves: no hang, and no step lost."""

from collections import defaultdict

import pytest

from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from tests.processes import lines
from tests.rollout.fake_server import CHAT
from tests.rollout.samples import metrics, train


@pytest.mark.parametrize("mode", [[], pytest.param(["--overlap-rollouts"], marks=pytest.mark.slow)])
def test_the_run_goes_on_then_saves_and_stops_then_resumes(fake_server, tmp_path, mode):
    server = fake_server()
    # The check takes one request and each step two, apart from those that are repeated.
    server.faults[CHAT] = [None, 500, "hang", None, None, "cut", None, None, "restart"]
    server.faults["/reset_mm_cache"] = [None] * 5 + [500] * 4
    flags = ["--max-logprob-gap", "99", "--rollout-timeout", "5", "--train-iters", "6", *mode]

    status, output = train(server.model.folder, server.url, tmp_path, *flags, processes=2)
    assert not server.faults[CHAT]
    assert status == 1 and f"error: {server.url}/reset_mm_cache answered 500" in output, output
    assert "lacks the current weights" in output
    done = int((tmp_path / "run/latest_checkpointed_iteration.txt").read_text())
    assert 4 <= done < 6 and metrics(tmp_path, "step") == list(range(1, done + 1))

    status, output = train(server.model.folder, server.url, tmp_path, *flags)
    assert status == 0, output
    assert metrics(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


class WithRatio(PlainTrainer):
    """Weights stale responses by their importance ratio. The stand-in's log-probabilities are all -5.

    Attributes:
        stale: Whether the step's responses were drawn before the last update.
        ratios: Those of all stale tokens with a loss so far.
    """

    stale = False
    ratios = ()

    def token_losses(self, row, group):
        full = self.inputs(row["problem"], self.images(row["images"]))
        for token_ids, losses in zip(group, super().token_losses(row, group), strict=True):
            if not self.stale:
                yield losses
                continue
            logprobs = self.logits(self.student, full, token_ids).detach().log_softmax(-1)
            ratios = (logprobs[range(len(token_ids)), token_ids] + 5).exp()
            self.ratios += tuple(ratios[losses > 0].tolist())
            yield losses * ratios.clamp(max=2)


def test_overlapped_rollouts_are_weighted_by_their_ratio(fake_server, tmp_path):
    server = fake_server()
    case = parity.awkward_case(tmp_path / "case", server.model.folder)
    flags = ["--data-path", case.data, "--max-logprob-gap=99", "--train-iters=3", "--global-batch-size=4"]
    status, output = train(case.model, server.url, tmp_path, *flags, *parity.FLAGS, "--overlap-rollouts")
    assert status == 0, output
    plain, wanted = WithRatio(case.model, case.data, **parity.PLAIN_OPTIONS), []
    for path in sorted(tmp_path.glob("run/rollouts/*")):
        groups = defaultdict(list)
        for record in lines(path):
            groups[record["row"]].append(record["response_ids"])
        wanted.append(plain.step(groups))
        plain.stale = True  # the first step's responses are fresh
    assert any(abs(ratio - 1) > 0.2 for ratio in plain.ratios)
    for key, values in zip(("loss", "grad_norm"), zip(*wanted, strict=True), strict=True):
        assert metrics(tmp_path, key) == pytest.approx(values, rel=1e-4)
