"""The losses against their float64 formulas, on any device and any number of ranks. Needs only torch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_opdv.loss import distill, policy_loss, score_tokens
from megatron_opdv.loss.formula import plain_jsd

ROWS = ("plain", "peaked", "flat", "tied", "rising")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Case:
    vocab: int = 1000
    padding: int = 0  # at least; more is added until the ranks divide the rows
    tokens: int = 8
    size: int = 16
    wider: int = 0  # how much wider the teacher is
    top_k: int = 100
    alpha: float = 0.5
    rows: str = "plain"
    dtype: torch.dtype = torch.float32
    loss: str = "jsd"  # or "scored": with the teacher's log-sum-exp and rollout ratios; "sft"; "ppo"
    main_grad: bool = False
    sequence_parallel: bool = False
    seed: int = 0

    def tolerance(self, name: str) -> float:
        """Gradients are rounded to the input's type; all else is float32 throughout."""
        return max(1e-4, torch.finfo(self.dtype).eps) if name.endswith("gradient") else 1e-4


def standard_cases() -> list[Case]:
    """The real vocabularies with each kind of row and type, then the edges."""
    cases = []
    for j, vocab in enumerate((49280, 151936, 248320)):
        for i, rows in enumerate(ROWS):
            loss = "scored" if rows in ("plain", "flat") else "jsd"
            padding, dtype = 128 * (i % 2), DTYPES[(i + j) % 3]
            cases += [Case(vocab, padding, 4, rows=rows, dtype=dtype, loss=loss, main_grad=j == 1, seed=i)]
    for dtype in DTYPES:
        cases += [Case(5003, 5, size=37, alpha=a, dtype=dtype, loss="scored") for a in (0, 0.2, 1)]
        cases += [Case(4096, size=320, dtype=dtype, loss=loss, main_grad=True) for loss in ("scored", "ppo")]
        cases += [Case(tokens=tokens, dtype=dtype, main_grad=True) for tokens in (0, 1)]
    for dtype, wider, loss in zip(DTYPES * 2, (9, 304) * 3, ["scored"] * 3 + ["jsd"] * 3, strict=True):
        cases.append(Case(wider=wider, dtype=dtype, loss=loss))
    cases += [Case(9000, top_k=k, rows=rows) for k in (1, 1024, 1025) for rows in ("plain", "tied")]
    cases += [Case(vocab, top_k=k) for vocab, k in ((1, 1), (3, 100), (256, 255), (257, 257))]
    cases += [Case(rows="peaked", alpha=alpha) for alpha in (0, 1)]
    return [*cases, Case(loss="sft"), Case(2**19, tokens=2, size=4), Case(2**19 + 1, tokens=2, size=4)]


def draw_inputs(case: Case) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Hidden states and weight of the student, then of the teacher; token weights; token ids."""
    generator = torch.Generator().manual_seed(case.seed)

    def draw(rows: int) -> Tensor:
        return torch.randn(rows, case.size, generator=generator)

    spread = {"peaked": 12, "flat": 0.01}.get(case.rows, 2) / case.size**0.5
    hidden, weight = draw(case.tokens) * spread, draw(case.vocab)
    if case.rows == "tied":  # on a grid, logits are exact in every type; in the first row all are equal
        hidden, weight = (hidden * 2).round() / 2, weight.round()
        hidden[:1] = 0
    if case.rows == "rising" and case.tokens:  # the first row's best tokens crowd together
        weight = weight[(weight @ hidden[0]).argsort()]
    teacher = hidden + draw(case.tokens) / case.size**0.5, weight + draw(case.vocab) / 10
    if case.wider:
        more = (
            torch.randn(len(each), case.wider, generator=generator) / case.wider**0.25 for each in teacher
        )
        teacher = torch.cat([teacher[0], next(more)], 1), torch.cat([teacher[1], next(more)], 1)
    token_weights = torch.rand(case.tokens, generator=generator) + 0.1
    token_weights[1::3] = 0
    if case.loss == "ppo":
        token_weights[::2] *= -1
    ids = torch.randint(case.vocab, (case.tokens,), generator=generator)
    hidden, weight, teacher_hidden, teacher_weight = (t.to(case.dtype) for t in (hidden, weight, *teacher))
    return hidden, weight, teacher_hidden, teacher_weight, token_weights, ids


def _expected(case: Case, inputs: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """The float64 results, and log-probabilities of an older policy."""
    hidden, weight, teacher_hidden, teacher_weight, weights = (t.double() for t in inputs[:5])
    ids, rows = inputs[5], weights != 0
    logits = hidden.requires_grad_() @ weight.requires_grad_().T
    teacher_logits = teacher_hidden @ teacher_weight.T
    log_p = logits.log_softmax(1)
    logprobs = log_p.gather(1, ids[:, None])[:, 0]
    old = (logprobs.detach() + torch.arange(case.tokens, device=ids.device).add(1).sin()).float()
    ratio = (logprobs - old).exp()
    wanted = {"logprobs": logprobs[rows], "entropy": -(log_p.exp() * log_p).sum(1)[rows]}
    if case.loss == "sft":
        losses = -weights * logprobs
    elif case.loss == "ppo":
        losses = -torch.minimum(weights * ratio, weights * ratio.clamp(0.8, 1.28))
    else:
        top_ids = logits.detach().argsort(dim=1, descending=True, stable=True)[:, : case.top_k]
        losses = weights * plain_jsd(logits, teacher_logits, top_ids, case.alpha)
    if case.loss == "scored":
        losses = losses * ratio.detach().clamp_max(2)
        wanted["teacher lse"] = teacher_logits.logsumexp(1)
        wanted["teacher logprobs"] = teacher_logits.log_softmax(1).gather(1, ids[:, None])[:, 0]
    wanted["loss"] = losses.sum()
    gradients = torch.autograd.grad(wanted["loss"], (hidden, weight))
    wanted["hidden gradient"], wanted["weight gradient"] = gradients
    return {name: value.detach() for name, value in wanted.items()}, old


def measure(
    case: Case, device: torch.device | str = "cpu", group: ProcessGroup | None = None
) -> dict[str, float]:
    """This rank's error in each result, relative to that result's whole norm, or to 0.05 if that is more."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    inputs = [tensor.to(device) for tensor in draw_inputs(case)]
    wanted, old = _expected(case, inputs)
    norms = {name: max(0.05, float(value.norm())) for name, value in wanted.items()}
    hidden, weight, teacher_hidden, teacher_weight, weights, ids = inputs

    def own_rows(whole: Tensor, fill: float) -> Tensor:
        padding = case.padding + -(case.vocab + case.padding) % ranks
        return torch.cat([whole, whole.new_full((padding, whole.shape[1]), fill)]).chunk(ranks)[rank].clone()

    weight, teacher_weight = own_rows(weight, torch.nan).requires_grad_(), own_rows(teacher_weight, torch.nan)
    wanted["weight gradient"] = own_rows(wanted["weight gradient"], 0)
    if case.sequence_parallel:
        hidden, teacher_hidden, wanted["hidden gradient"] = (
            whole.tensor_split(ranks)[rank] for whole in (hidden, teacher_hidden, wanted["hidden gradient"])
        )
    hidden = hidden.clone().requires_grad_()
    earlier = 2.0**-20  # what main_grad held before
    main_grad = weight.main_grad = torch.full_like(weight, earlier, dtype=torch.float32)  # type: ignore[attr-defined]

    got = {}
    options: dict[str, Any] = {"vocab_size": case.vocab, "group": group}
    options["sequence_parallel"] = case.sequence_parallel
    if case.loss == "scored":
        scores = score_tokens(teacher_hidden, teacher_weight, ids, **options)
        got["teacher lse"], got["teacher logprobs"] = scores
        options |= {"teacher_lse": got["teacher lse"], "rollout_logprobs": old}
    if case.loss == "ppo":
        options |= {"clip": (0.2, 0.28), "old_logprobs": old}
    options["accumulate_main_grad"] = case.main_grad
    if case.loss in ("sft", "ppo"):
        out = policy_loss(hidden, weight, ids, weights, **options)
    else:
        options |= {"token_ids": ids, "top_k": case.top_k, "alpha": case.alpha}
        out = distill(hidden, weight, teacher_hidden, teacher_weight, weights, **options)
    factor = 1 if case.main_grad else -2
    hidden_grad, weight_grad = torch.autograd.grad(out.loss * factor, (hidden, weight))
    got |= {"loss": out.loss.detach(), "logprobs": out.logprobs, "entropy": out.entropy}
    got["hidden gradient"] = hidden_grad / factor
    got["weight gradient"] = main_grad - earlier + weight_grad / factor
    return {name: float((got[name] - value).norm()) / norms[name] for name, value in wanted.items()}


def failures(case: Case, errors: dict[str, float]) -> list[str]:
    wrong = {name: error for name, error in errors.items() if not error <= case.tolerance(name)}
    return [f"{name} is off by {error:.1e} in {case}" for name, error in wrong.items()]
