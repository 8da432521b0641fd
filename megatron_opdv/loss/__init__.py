"""Losses at the output layer that never hold the logits whole. Only `topk_jsd` is a stable name."""

from megatron_opdv.loss.head import HeadOutput
from megatron_opdv.loss.objectives import distill, policy_loss, score_tokens, topk_jsd
from megatron_opdv.loss.paths import describe_path

__all__ = ["HeadOutput", "describe_path", "distill", "policy_loss", "score_tokens", "topk_jsd"]
