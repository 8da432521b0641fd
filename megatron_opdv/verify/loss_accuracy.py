"""The losses against their float64 formulas, on any device and any number of ranks. Needs only torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_opdv.loss import distill, policy_loss, score_tokens
from megatron_opdv.loss.formula import plain_jsd

ROWS = ("plain", "peaked", "flat", "tied", "rising")  # kinds of rows of logits; see `draw_inputs`
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_REAL_VOCABULARIES = (49280, 151936, 248320)  # SmolVLM's, Qwen3-VL's and Qwen3.5's
_SMALLEST_NORM = 0.05  # errors are relative to a result's norm, or to this if the norm is smaller
_INITIAL_MAIN_GRAD = 2.0**-20  # not 0, so that overwriting main_grad differs from adding to it


@dataclass(frozen=True)
class Case:
    """One set of random inputs, and the loss to compute on them."""

    vocab: int = 1000
    padding: int = 0  # the LM head's rows beyond the vocabulary; more are added until ranks divide them
    tokens: int = 8
    size: int = 16  # the student's hidden size
    wider: int = 0  # the teacher's hidden size minus the student's
    top_k: int = 100
    alpha: float = 0.5  # the teacher's share in the JSD's mixture
    rows: str = "plain"  # the shape of the logits' distribution: one of ROWS
    dtype: torch.dtype = torch.float32
    loss: str = "jsd"  # or "scored": with the teacher's log-sum-exp and rollout ratios; "sft"; "ppo"
    main_grad: bool = False  # whether the loss adds the weight's gradient to `weight.main_grad`
    sequence_parallel: bool = False
    seed: int = 0

    def tolerance(self, name: str) -> float:
        """Return the largest relative error allowed in the result `name`.

        Gradients are rounded to the input's type; all else is float32 throughout.
        """
        if name.endswith("gradient"):
            return max(1e-4, torch.finfo(self.dtype).eps)
        return 1e-4


class LossInputs(NamedTuple):
    """The tensors that a loss takes."""

    hidden: Tensor  # [tokens, hidden size]
    weight: Tensor  # [vocabulary, hidden size]
    teacher_hidden: Tensor  # [tokens, teacher's hidden size]
    teacher_weight: Tensor  # [vocabulary, teacher's hidden size]
    token_weights: Tensor  # [tokens]; every third is 0
    token_ids: Tensor  # [tokens]


def standard_cases() -> list[Case]:
    """Return cases that cover the real vocabularies with each kind of row and type, and the edge cases."""
    return _real_vocabulary_cases() + _edge_cases()


def _real_vocabulary_cases() -> list[Case]:
    """Return a case for each real vocabulary size and each kind of logits, with the dtypes taken in turn."""
    cases = []
    for vocab_index, vocab in enumerate(_REAL_VOCABULARIES):
        for rows_index, rows in enumerate(ROWS):
            case = Case(
                vocab=vocab,
                padding=128 if rows_index % 2 else 0,
                tokens=4,
                rows=rows,
                dtype=DTYPES[(rows_index + vocab_index) % len(DTYPES)],
                loss="scored" if rows in ("plain", "flat") else "jsd",
                main_grad=vocab_index == 1,
                seed=rows_index,
            )
            cases.append(case)
    return cases


def _edge_cases() -> list[Case]:
    """Return cases at the limits: odd sizes, no tokens, wider teachers, and extreme K and alpha."""
    cases = []
    for dtype in DTYPES:
        for alpha in (0, 0.2, 1):
            cases.append(Case(vocab=5003, padding=5, size=37, alpha=alpha, dtype=dtype, loss="scored"))
        for loss in ("scored", "ppo"):
            cases.append(Case(vocab=4096, size=320, dtype=dtype, loss=loss, main_grad=True))
        for tokens in (0, 1):
            cases.append(Case(tokens=tokens, dtype=dtype, main_grad=True))
    cases += [
        Case(wider=9, dtype=torch.float32, loss="scored"),
        Case(wider=304, dtype=torch.bfloat16, loss="scored"),
        Case(wider=9, dtype=torch.float16, loss="scored"),
        Case(wider=304, dtype=torch.float32),
        Case(wider=9, dtype=torch.bfloat16),
        Case(wider=304, dtype=torch.float16),
    ]
    for top_k in (1, 1024, 1025):  # the CUDA kernel takes K up to 1024
        for rows in ("plain", "tied"):
            cases.append(Case(vocab=9000, top_k=top_k, rows=rows))
    cases += [
        Case(vocab=1, top_k=1),
        Case(vocab=3, top_k=100),
        Case(vocab=256, top_k=255),
        Case(vocab=257, top_k=257),
        Case(rows="peaked", alpha=0),
        Case(rows="peaked", alpha=1),
        Case(loss="sft"),
        # The widest shard that the CUDA kernel takes, and one that falls back to PyTorch.
        Case(vocab=2**19, tokens=2, size=4),
        Case(vocab=2**19 + 1, tokens=2, size=4),
    ]
    return cases


def draw_inputs(case: Case) -> LossInputs:
    """Draw a case's inputs on the CPU, from its seed. The teacher is the student plus noise.

    `case.rows` shapes each token's logits: their standard deviation is 2 for "plain", 12 for "peaked" and
    0.01 for "flat"; "tied" makes many of them equal; and "rising" sorts the vocabulary by the first
    token's logits.
    """
    generator = torch.Generator().manual_seed(case.seed)

    def normal(rows: int, columns: int = case.size) -> Tensor:
        return torch.randn(rows, columns, generator=generator)

    logit_std = {"peaked": 12, "flat": 0.01}.get(case.rows, 2)
    hidden = normal(case.tokens) * (logit_std / case.size**0.5)
    weight = normal(case.vocab)
    if case.rows == "tied":
        # On a grid, logits are exact in every type. In the first row all are equal.
        hidden = (hidden * 2).round() / 2
        hidden[:1] = 0
        weight = weight.round()
    if case.rows == "rising" and case.tokens:
        # The first row's logits ascend, so that its best tokens crowd together.
        first_logits = weight @ hidden[0]
        weight = weight[first_logits.argsort()]

    teacher_hidden = hidden + normal(case.tokens) / case.size**0.5
    teacher_weight = weight + normal(case.vocab) / 10
    if case.wider:
        extra_hidden = normal(case.tokens, case.wider) / case.wider**0.25
        extra_weight = normal(case.vocab, case.wider) / case.wider**0.25
        teacher_hidden = torch.cat([teacher_hidden, extra_hidden], dim=1)
        teacher_weight = torch.cat([teacher_weight, extra_weight], dim=1)

    token_weights = torch.rand(case.tokens, generator=generator) + 0.1
    token_weights[1::3] = 0
    if case.loss == "ppo":  # they are advantages, of either sign
        token_weights[::2] *= -1
    return LossInputs(
        hidden=hidden.to(case.dtype),
        weight=weight.to(case.dtype),
        teacher_hidden=teacher_hidden.to(case.dtype),
        teacher_weight=teacher_weight.to(case.dtype),
        token_weights=token_weights,
        token_ids=torch.randint(case.vocab, (case.tokens,), generator=generator),
    )


def measure(
    case: Case, device: torch.device | str = "cpu", group: ProcessGroup | None = None
) -> dict[str, float]:
    """Compute a case's loss with our code and with its float64 formula, and compare the results.

    Args:
        case: The inputs and the loss.
        device: Where both are computed.
        group: The tensor-parallel ranks that share the vocabulary. Each of them must make this call.

    Returns:
        This rank's error in each result, by the result's name. It is relative to the norm of the whole
        result, or to 0.05 if that is more.
    """
    inputs = LossInputs(*(tensor.to(device) for tensor in draw_inputs(case)))
    expected, old_logprobs = _float64_results(case, inputs)
    norms = {name: max(_SMALLEST_NORM, float(value.norm())) for name, value in expected.items()}

    # The weights are padded with NaN, which spreads to the results if the loss reads the padding.
    shard = _Shard(case, group)
    local_inputs = inputs._replace(
        hidden=shard.tokens(inputs.hidden).clone().requires_grad_(),
        weight=shard.vocabulary(inputs.weight, fill=torch.nan).requires_grad_(),
        teacher_hidden=shard.tokens(inputs.teacher_hidden),
        teacher_weight=shard.vocabulary(inputs.teacher_weight, fill=torch.nan),
    )
    expected["hidden gradient"] = shard.tokens(expected["hidden gradient"])
    expected["weight gradient"] = shard.vocabulary(expected["weight gradient"], fill=0)

    actual = _our_results(case, local_inputs, old_logprobs, group)
    return {name: float((actual[name] - value).norm()) / norms[name] for name, value in expected.items()}


def failures(case: Case, errors: dict[str, float]) -> list[str]:
    """Return a message for each of `measure`'s errors that is above the case's tolerance, or NaN."""
    messages = []
    for name, error in errors.items():
        if not error <= case.tolerance(name):
            messages.append(f"{name} is off by {error:.1e} in {case}")
    return messages


class _Shard:
    """Cuts this tensor-parallel rank's part out of a whole tensor."""

    def __init__(self, case: Case, group: ProcessGroup | None) -> None:
        self._case = case
        self._rank = 0 if group is None else group.rank()
        self._world_size = 1 if group is None else group.size()

    def vocabulary(self, whole: Tensor, fill: float) -> Tensor:
        """Pad a [vocabulary, hidden size] tensor with rows of `fill`, and copy this rank's rows."""
        padding = self._case.padding
        padding += -(self._case.vocab + padding) % self._world_size  # up to a multiple of the ranks
        padded = torch.cat([whole, whole.new_full((padding, whole.shape[1]), fill)])
        return padded.chunk(self._world_size)[self._rank].clone()

    def tokens(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a [tokens, hidden size] tensor: all, without sequence parallelism."""
        if not self._case.sequence_parallel:
            return whole
        return whole.tensor_split(self._world_size)[self._rank]


def _float64_results(case: Case, inputs: LossInputs) -> tuple[dict[str, Tensor], Tensor]:
    """Compute the loss and its gradients in float64, from whole logits.

    Returns:
        The results by name, and made-up log-probabilities [tokens] of the older policy that they assume.
    """
    hidden = inputs.hidden.double().requires_grad_()
    weight = inputs.weight.double().requires_grad_()
    token_weights = inputs.token_weights.double()
    ids = inputs.token_ids[:, None]

    logits = hidden @ weight.T
    teacher_logits = inputs.teacher_hidden.double() @ inputs.teacher_weight.double().T
    all_logprobs = logits.log_softmax(1)
    logprobs = all_logprobs.gather(1, ids)[:, 0]
    entropy = -(all_logprobs.exp() * all_logprobs).sum(1)
    # The older policy differs by a fixed amount from -1 to 1 nats at each token.
    drift = torch.arange(1, case.tokens + 1, device=ids.device).sin()
    old_logprobs = (logprobs.detach() + drift).float()
    ratio = (logprobs - old_logprobs).exp()

    weighted = token_weights != 0
    results = {"logprobs": logprobs[weighted], "entropy": entropy[weighted]}
    if case.loss == "sft":
        losses = -token_weights * logprobs
    elif case.loss == "ppo":
        # The bounds are those of the `clip=(0.2, 0.28)` in `_our_results`.
        losses = -torch.minimum(token_weights * ratio, token_weights * ratio.clamp(0.8, 1.28))
    else:
        ranked_ids = logits.detach().argsort(dim=1, descending=True, stable=True)
        losses = token_weights * plain_jsd(logits, teacher_logits, ranked_ids[:, : case.top_k], case.alpha)
    if case.loss == "scored":
        losses = losses * ratio.detach().clamp_max(2)  # the capped importance weight
        results["teacher lse"] = teacher_logits.logsumexp(1)
        results["teacher logprobs"] = teacher_logits.log_softmax(1).gather(1, ids)[:, 0]

    results["loss"] = losses.sum()
    hidden_grad, weight_grad = torch.autograd.grad(results["loss"], (hidden, weight))
    results["hidden gradient"] = hidden_grad
    results["weight gradient"] = weight_grad
    return {name: value.detach() for name, value in results.items()}, old_logprobs


def _our_results(
    case: Case, inputs: LossInputs, old_logprobs: Tensor, group: ProcessGroup | None
) -> dict[str, Tensor]:
    """Compute the results that `_float64_results` names with our loss, from this rank's inputs."""
    hidden, weight, teacher_hidden, teacher_weight, token_weights, ids = inputs
    main_grad = torch.full_like(weight, _INITIAL_MAIN_GRAD, dtype=torch.float32)
    weight.main_grad = main_grad  # type: ignore[attr-defined]

    results = {}
    options: dict[str, Any] = {
        "vocab_size": case.vocab,
        "group": group,
        "sequence_parallel": case.sequence_parallel,
    }
    if case.loss == "scored":
        teacher_lse, teacher_logprobs = score_tokens(teacher_hidden, teacher_weight, ids, **options)
        results["teacher lse"] = teacher_lse
        results["teacher logprobs"] = teacher_logprobs
        options.update(teacher_lse=teacher_lse, rollout_logprobs=old_logprobs)
    if case.loss == "ppo":
        options.update(clip=(0.2, 0.28), old_logprobs=old_logprobs)
    options["accumulate_main_grad"] = case.main_grad
    if case.loss in ("sft", "ppo"):
        output = policy_loss(hidden, weight, ids, token_weights, **options)
    else:
        options.update(token_ids=ids, top_k=case.top_k, alpha=case.alpha)
        output = distill(hidden, weight, teacher_hidden, teacher_weight, token_weights, **options)

    # A factor checks that the backward pass scales by the incoming gradient. With main_grad it must be 1.
    factor = 1 if case.main_grad else -2
    hidden_grad, weight_grad = torch.autograd.grad(output.loss * factor, (hidden, weight))
    results["loss"] = output.loss.detach()
    results["logprobs"] = output.logprobs
    results["entropy"] = output.entropy
    results["hidden gradient"] = hidden_grad / factor
    results["weight gradient"] = main_grad - _INITIAL_MAIN_GRAD + weight_grad / factor
    return results
