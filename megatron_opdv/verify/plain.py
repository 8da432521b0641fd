"""OPD-V as one would first write it with transformers: the trainer's oracle and its speed baseline.

It imports nothing of ours. Each response is a sequence of its own, with no padding, and logits are
made at response positions only.
"""

import copy
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

type Inputs = dict[str, Tensor]


class PlainTrainer:
    """Rows must give `teacher_images` and `negative_images`."""

    top_k, alpha, ema_rate = 100, 0.5, 0.05
    by_margin = True  # False weighs every token alike, as Vision-OPD does

    def __init__(
        self,
        model: Path,
        data: Path,
        *,
        train_encoder: bool = False,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        clip: float = 1.0,
        per_token: bool = False,
        teacher_image_options: dict[str, Any] | None = None,
        adapter: Path | None = None,
        teacher: Path | None = None,
        **adam: Any,
    ) -> None:
        self.folder, self.rows = data.parent, [json.loads(line) for line in data.read_text().splitlines()]
        self.clip, self.per_token, self.teacher_image_options = clip, per_token, teacher_image_options or {}
        self.processor = AutoProcessor.from_pretrained(model)
        self.student = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
        for name, weight in self.student.named_parameters():
            in_encoder = name.startswith(("model.vision_model.", "model.visual.")) and "merger" not in name
            weight.requires_grad_(train_encoder or not in_encoder)
        if adapter:
            from peft import PeftModel

            self.student = PeftModel.from_pretrained(
                self.student, str(adapter), is_trainable=True
            ).get_base_model()
        self.frozen, self.teacher_processor = bool(teacher), AutoProcessor.from_pretrained(teacher or model)
        if teacher:
            self.teacher = AutoModelForImageTextToText.from_pretrained(teacher, dtype=dtype).to(device)
        else:
            self.teacher = copy.deepcopy(self.student)
        self.teacher.requires_grad_(False)
        self.trained = {name: each for name, each in self.student.named_parameters() if each.requires_grad}
        for weight in self.trained.values():
            weight.grad = torch.zeros_like(weight)
        matrices = [weight for weight in self.trained.values() if weight.dim() > 1]
        vectors = [weight for weight in self.trained.values() if weight.dim() == 1]
        # As in Megatron, vectors do not decay.
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, fused=True, **adam)

    def step(self, responses: dict[int, list[list[int]]]) -> tuple[float, float]:
        """Train on the responses to some rows; return the loss and the gradient's norm."""
        self.optimizer.zero_grad(set_to_none=False)
        lengths = [len(ids) for group in responses.values() for ids in group]
        total = 0.0
        for row, group in responses.items():
            for ids, token_losses in zip(group, self.token_losses(self.rows[row], group), strict=True):
                loss = token_losses.sum() / (sum(lengths) if self.per_token else len(ids) * len(lengths))
                if loss.requires_grad:  # a row with no image does not reach a projector's adapters
                    loss.backward()
                total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip)
        self.optimizer.step()
        with torch.no_grad():
            for name, weight in () if self.frozen else self.trained.items():
                self.teacher.get_parameter(name).lerp_(weight, self.ema_rate)
        return total, float(norm)

    def token_losses(self, row: dict[str, Any], group: list[list[int]]) -> Iterator[Tensor]:
        full = self.inputs(row["problem"], self.images(row["images"]))
        positive, negative = (
            self.inputs(
                row["problem"], self.images(row[key]), self.teacher_processor, **self.teacher_image_options
            )
            for key in ("teacher_images", "negative_images")
        )
        for ids in group:
            liked, masked = (
                self.logits(self.teacher, view, ids).log_softmax(-1) for view in (positive, negative)
            )
            margins = (liked - masked)[range(len(ids)), ids]
            weights = margins.clamp(min=0) if self.by_margin else 1
            yield weights * self.divergence(self.logits(self.student, full, ids).log_softmax(-1), liked)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        top = student.topk(self.top_k).indices

        def buckets(logprobs: Tensor) -> Tensor:
            head = logprobs.gather(1, top)
            return torch.cat([head, (-head.logsumexp(1, keepdim=True).clamp(max=-1e-7).expm1()).log()], 1)

        def kl(first: Tensor, second: Tensor) -> Tensor:
            return (first.exp() * (first - second)).sum(1)

        p, q = buckets(student), buckets(teacher)
        if self.alpha in (0, 1):
            return kl(p, q) if self.alpha else kl(q, p)
        mixture = torch.logaddexp(p + math.log(1 - self.alpha), q + math.log(self.alpha))
        return (1 - self.alpha) * kl(p, mixture) + self.alpha * kl(q, mixture)

    def images(self, names: list[str]) -> list[Image.Image]:
        return [Image.open(self.folder / name).convert("RGB") for name in names]

    def inputs(
        self, problem: str, images: list[Image.Image], processor: Any = None, **options: Any
    ) -> Inputs:
        processor = processor or self.processor
        pieces = [piece for piece in re.split("(<image>)", problem) if piece]
        content = [
            {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces
        ]
        thinking = {"enable_thinking": False} if "enable_thinking" in processor.chat_template else {}
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, **thinking
        )
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt", **options)
        return {
            name: value.to(self.student.device) for name, value in inputs.items() if name != "attention_mask"
        }

    @staticmethod
    def logits(model: Any, prompt: Inputs, ids: list[int]) -> Tensor:
        fed = prompt["input_ids"].new_tensor([ids[:-1]])
        inputs = prompt | {"input_ids": torch.cat([prompt["input_ids"], fed], 1)}
        if "mm_token_type_ids" in prompt:
            inputs["mm_token_type_ids"] = torch.cat([prompt["mm_token_type_ids"], fed * 0], 1)
        return model(**inputs, use_cache=False, logits_to_keep=len(ids)).logits[0].float()
