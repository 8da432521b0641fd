"""Signs that a run is going wrong, read from its metrics.

The "sampler" is the engine that generates the responses, in this process or on vLLM servers. Its "gap" is the
mean difference between its log-probabilities and the trainer's. A step is "skipped" if it made no update.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_opdv.checkpoint import folders

type Steps = Sequence[Mapping[str, Any]]  # records of metrics.jsonl, by ascending step

WINDOW = 5  # steps to average over, so that one odd batch gives no warning

_MIN_STEPS = 3  # with a value, before a noisy metric is judged
_MIN_TRUST_FRACTION = 0.05
_MIN_SHARE_OF_FIRST_ENTROPY = 0.2
_MAX_TRUNCATED_FRACTION = 0.2
_MAX_LOGPROB_GAP = 0.1
_MIN_ACCURACY_FALL = 0.035  # a smaller fall is not worth a warning


def find_warnings(metrics: Steps) -> dict[str, str]:
    """Return a message for each sign that the run is going wrong, by the name of that sign.

    Only the first and the last WINDOW steps are read, so this can be called after every step.
    """
    recent = metrics[-WINDOW:]
    messages = {
        "empty_trust_region": _empty_trust_region(recent),
        "entropy_collapse": _entropy_collapse(metrics),
        "truncated_responses": _truncated_responses(recent),
        "sampler_drift": _sampler_drift(recent),
        "skipped_steps": _skipped_steps(recent),
    }
    return {name: message for name, message in messages.items() if message}


def learnt_nothing(metrics: Steps) -> str | None:
    """Return a warning if no step changed the weights. There is none unless `metrics` starts at step 1."""
    if not metrics or metrics[0]["step"] > 1:
        return None
    for step in metrics:
        if not step.get("skipped") and step.get("lr") != 0 and step.get("grad_norm") != 0:
            return None
    return "No step had both a gradient and a learning rate above 0, so the model has learnt nothing."


def got_worse(accuracies: Sequence[tuple[int, float]], folder: Path) -> str | None:
    """Return a warning if a run's last held-out accuracy is clearly below its best.

    Args:
        accuracies: (step, accuracy) pairs, by ascending step.
        folder: The run folder. The warning names the best step's checkpoint if that is still there.
    """
    if not accuracies:
        return None
    best_step, best = max(accuracies, key=lambda pair: pair[1])
    last_step, last = accuracies[-1]
    if best - last < _MIN_ACCURACY_FALL:
        return None
    best_checkpoint = folders.path_of(folder, best_step)
    if best_checkpoint.exists():
        fix = f"Export that one with --load {best_checkpoint}."
    else:
        fix = "Try fewer steps or a lower --lr."
        if best_step > 0:
            fix += " It has no checkpoint; --keep-best-checkpoint keeps the best."
    return (
        f"The last checkpoint is worse than the best: held-out accuracy is {last:.0%} at step {last_step}, "
        f"and was {best:.0%} at step {best_step}. {fix}"
    )


def finite_number(value: Any) -> float | None:
    """Return a stored metric as a float, or None if it is null, not a number, or not finite."""
    if isinstance(value, int | float) and abs(value) < 1e300:  # JSON's integers may be too large for a float
        return float(value)
    return None


def _empty_trust_region(recent: Steps) -> str | None:
    """Return a warning if too few recent response tokens have a non-zero loss weight, and else None.

    Those tokens are the trust region. A token's margin, the positive teacher's log-probability minus the
    negative teacher's, must be above 0 for it to be in it.
    """
    # Other methods log a trust fraction too, but only those with margins have a trust region.
    if _mean(recent, "margin_mean") is None:
        return None
    trust = _mean(recent, "trust_fraction", at_least=_MIN_STEPS)
    if trust is None or trust >= _MIN_TRUST_FRACTION:
        return None
    return (
        f"Only {trust:.1%} of response tokens are in the trust region (about half is healthy), so the "
        "model learns next to nothing. Look at the views with `opdv data check FILE --dump-views DIR`, "
        "and measure their signal with `opdv diagnose`."
    )


def _entropy_collapse(metrics: Steps) -> str | None:
    """Return a warning if the student's entropy has fallen to a small share of its start, and else None.

    It compares the means of the first and the last WINDOW steps, and so waits until those do not overlap.
    """
    if len(metrics) < 2 * WINDOW:
        return None
    first = _mean(metrics[:WINDOW], "entropy")
    last = _mean(metrics[-WINDOW:], "entropy", at_least=_MIN_STEPS)
    if not first or last is None or last >= _MIN_SHARE_OF_FIRST_ENTROPY * first:
        return None
    return (
        f"Entropy fell from {first:.2g} to {last:.2g}: the responses to a prompt are becoming all alike. "
        "On one-word answers that can be learning; otherwise lower --lr or --teacher-ema-rate."
    )


def _truncated_responses(recent: Steps) -> str | None:
    """Return a warning if many recent responses were cut at the length limit, and else None."""
    truncated = _mean(recent, "truncated_fraction", at_least=_MIN_STEPS)
    if truncated is None or truncated <= _MAX_TRUNCATED_FRACTION:
        return None
    return (
        f"{truncated:.0%} of responses are cut off at the length limit. Raise --max-response-length, "
        "or, if they repeat themselves, lower --lr."
    )


def _sampler_drift(recent: Steps) -> str | None:
    """Return a warning if the sampler's log-probabilities are far from the trainer's, and else None."""
    gap = _mean(recent, "rollout_logprob_gap")
    if gap is None or gap <= _MAX_LOGPROB_GAP:
        return None
    return (
        f"The sampler's log-probabilities differ from the trainer's by {gap:.2g} a token, more than "
        "rounding explains: responses do not come from the model being trained. Check that the server "
        "takes every weight push, and was started by `opdv serve` with the same model and image limits."
    )


def _skipped_steps(recent: Steps) -> str | None:
    """Return a warning if two or more recent steps had a gradient that was not finite, and else None."""
    skipped = 0
    for step in recent:
        # A step whose rows were all bad is skipped too, but not for its gradient. It has no responses.
        all_rows_bad = "response_length" in step and step["response_length"] is None
        if step.get("skipped") is True and not all_rows_bad:
            skipped += 1
    if skipped < 2:
        return None
    return (
        f"{skipped} of {len(recent)} steps in a row were skipped for a gradient that was not finite. "
        "Lower --lr, and resume from an earlier checkpoint."
    )


def _mean(steps: Steps, key: str, at_least: int = 1) -> float | None:
    """Return the mean of the metric `key`, or None if fewer than `at_least` steps have a finite value."""
    values = [finite_number(step.get(key)) for step in steps]
    finite = [value for value in values if value is not None]
    return fmean(finite) if len(finite) >= at_least else None
