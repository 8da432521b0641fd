"""The settings of a training run. Each field is the flag of the same name, with its default."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron_opdv.data.types import ImageLimits
from megatron_opdv.models.layout import Layout
from megatron_opdv.rollout.options import ServerOptions


@dataclass(frozen=True)
class Settings:
    hf_model: str
    data_path: Path
    save: Path
    given: frozenset[str] = frozenset()  # the fields that the user set
    layout: Layout = field(default_factory=Layout)
    servers: ServerOptions | None = None

    method: str = "opd-v"
    positive_view: str = "zoom"
    negative_view: str = "mask"
    distill_top_k: int = 100
    jsd_alpha: float = 0.5
    teacher_ema_rate: float = 0.05
    loss_aggregation: str = "response"
    vision_encoder: str = "shared"
    reward: str = "correct"
    plugin: tuple[Path, ...] = ()

    box_format: str = "xyxy"
    column: tuple[str, ...] = ()
    on_bad_row: str = "error"
    max_pixels: int | None = None
    min_pixels: int | None = None
    teacher_max_pixels: int | None = None
    no_image_splitting: bool = False
    max_prompt_length: int = 8192
    num_workers: int = 2
    feature_cache_mb: int = 0

    rollouts_per_prompt: int = 8
    max_response_length: int = 1024
    replay_rollouts: Path | None = None
    overlap_rollouts: bool = False
    max_logprob_gap: float = 0.1

    seed: int = 1234
    train_iters: int = 130
    global_batch_size: int = 48
    micro_batch_size: int | None = None
    max_tokens_per_pack: int = 8192
    lr: float = 2e-6
    min_lr: float = 0.0
    lr_decay_style: str = "constant"
    lr_decay_iters: int | None = None
    lr_warmup_iters: int = 10
    lr_warmup_fraction: float | None = None
    lr_warmup_init: float = 0.0
    weight_decay: float = 0.01
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    clip_grad: float = 1.0

    load: Path | None = None
    finetune: bool = False
    save_interval: int = 10
    keep_checkpoints: int = 0  # 0 keeps all
    exit_interval: int | None = None
    exit_duration_in_mins: int | None = None
    distributed_timeout_minutes: int = 60
    valid_data_path: Path | None = None
    eval_interval: int | None = None
    tensorboard_dir: Path | None = None
    wandb_project: str | None = None
    wandb_exp_name: str | None = None
    wandb_entity: str | None = None
    wandb_save_dir: Path | None = None
    gpu_memory_gb: float | None = None
    dry_run: bool = False
    world_size: int | None = None

    @property
    def warmup_steps(self) -> float:
        if self.lr_warmup_fraction is None:
            return self.lr_warmup_iters
        return self.lr_warmup_fraction * (self.lr_decay_iters or self.train_iters)

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(self.max_pixels, self.min_pixels, not self.no_image_splitting)

    @property
    def teacher_image_limits(self) -> ImageLimits:
        return ImageLimits(
            self.teacher_max_pixels or self.max_pixels, self.min_pixels, not self.no_image_splitting
        )

    def as_json(self) -> dict[str, Any]:
        values = asdict(self)
        del values["given"]
        return json.loads(json.dumps(values.pop("layout") | values, default=str))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
