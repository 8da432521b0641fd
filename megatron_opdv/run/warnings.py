"""Signs that a run is going wrong, read from its metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

WINDOW = 5  # steps to average over, so that one odd batch gives no warning
_WORSE = 0.035  # a smaller fall in accuracy is not worth a warning


def find_warnings(metrics: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Kind -> message. Reads only the first and last few steps, so it can be called after every step."""
    start, recent = metrics[:WINDOW], metrics[-WINDOW:]
    found = {}

    trust = _mean(recent, "trust_fraction", at_least=3)
    # Other methods log a trust fraction too, but only those with margins have a trust region.
    if trust is not None and trust < 0.05 and _mean(recent, "margin_mean") is not None:
        found["empty_trust_region"] = (
            f"Only {trust:.1%} of response tokens are in the trust region (about half is healthy), so the "
            "model learns next to nothing. Look at the views with `opdv data check FILE --dump-views DIR`, "
            "and measure their signal with `opdv diagnose`."
        )

    first, last = _mean(start, "entropy"), _mean(recent, "entropy", at_least=3)
    if len(metrics) >= 2 * WINDOW and first and last is not None and last < 0.2 * first:
        found["entropy_collapse"] = (
            f"Entropy fell from {first:.2g} to {last:.2g}: the responses to a prompt are becoming all alike. "
            "On one-word answers that can be learning; otherwise lower --lr or --teacher-ema-rate."
        )

    truncated = _mean(recent, "truncated_fraction", at_least=3)
    if truncated is not None and truncated > 0.2:
        found["truncated_responses"] = (
            f"{truncated:.0%} of responses are cut off at the length limit. Raise --max-response-length, "
            "or, if they repeat themselves, lower --lr."
        )

    gap = _mean(recent, "rollout_logprob_gap")
    if gap is not None and gap > 0.1:
        found["sampler_drift"] = (
            f"The sampler's log-probabilities differ from the trainer's by {gap:.2g} a token, more than "
            "rounding explains: responses do not come from the model being trained. Check that the server "
            "takes every weight push, and was started by `opdv serve` with the same model and image limits."
        )

    with_responses = [step for step in recent if step.get("response_length", 1) is not None]
    skipped = sum(step.get("skipped") is True for step in with_responses)
    if skipped >= 2:
        found["skipped_steps"] = (
            f"{skipped} of {len(recent)} steps in a row were skipped for a gradient that was not finite. "
            "Lower --lr, and resume from an earlier checkpoint."
        )
    return found


def learnt_nothing(metrics: Sequence[Mapping[str, Any]]) -> str | None:
    """A warning if no step changed the weights. Gives none unless `metrics` starts at the first step."""
    taken = (each for each in metrics if not each.get("skipped"))
    learnt = any(0 not in (each.get("lr"), each.get("grad_norm")) for each in taken)
    if learnt or not metrics or metrics[0]["step"] > 1:
        return None
    return "No step had both a gradient and a learning rate above 0, so the model has learnt nothing."


def got_worse(accuracies: Sequence[tuple[int, float]], folder: Path) -> str | None:
    """A warning if the last of these (step, accuracy) pairs is clearly below the best."""
    if not accuracies:
        return None
    (step, best), (last_step, last) = max(accuracies, key=lambda each: each[1]), accuracies[-1]
    if best - last < _WORSE:
        return None
    kept = folder / f"iter_{step:07d}"
    cure = f"Export that one with --load {kept}." if kept.exists() else "Try fewer steps or a lower --lr."
    if step and not kept.exists():
        cure += " It has no checkpoint; --keep-best-checkpoint keeps the best."
    return (
        f"The last checkpoint is worse than the best: held-out accuracy is {last:.0%} at step {last_step}, "
        f"and was {best:.0%} at step {step}. {cure}"
    )


def number(value: Any) -> float | None:
    """A metric's value, or None where it is absent, null or not finite."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def _mean(steps: Sequence[Mapping[str, Any]], key: str, at_least: int = 1) -> float | None:
    values = [value for step in steps if (value := number(step.get(key))) is not None]
    return fmean(values) if len(values) >= at_least else None
