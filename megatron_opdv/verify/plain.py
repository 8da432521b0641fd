"""OPD-V as one would first write it with transformers: the trainer's oracle and its speed baseline.

It imports nothing of ours. Each response is a sequence of its own, with no padding, and logits are
made at response positions only.

OPD-V distils a teacher that sees the "positive" images (`teacher_images`, such as a crop of the evidence)
into the student, on the tokens that the teacher finds likelier with those than with the "negative" images.
A row's `problem` is its question, with `<image>` where each image goes.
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

type Inputs = dict[str, Tensor]  # the keyword arguments of transformers' forward pass


class PlainTrainer:
    """Trains a transformers model with OPD-V on given responses. Another method overrides `token_losses`."""

    top_k = 100
    alpha = 0.5  # the teacher's share in the JSD's mixture
    ema_rate = 0.05  # how far a step moves the teacher towards the student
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
        """Load the student and the teacher, and make the optimizer.

        Args:
            model: The student's Hugging Face folder.
            data: JSON lines with `problem`, `images`, `teacher_images` and `negative_images`.
            train_encoder: Whether the vision encoder trains too. The projector always does.
            dtype: The type of both models' weights.
            device: Where both models run.
            clip: The largest norm of the gradient.
            per_token: Average the loss over all tokens, not over each response and then over responses.
            teacher_image_options: Further keywords of the processor, for the teacher's views.
            adapter: A PEFT folder. With it, only its adapters train.
            teacher: The folder of a frozen teacher. Without it, the teacher is the student's moving average.
            **adam: Keywords of `torch.optim.AdamW`.
        """
        self.folder = data.parent
        self.rows = [json.loads(line) for line in data.read_text().splitlines()]
        self.clip = clip
        self.per_token = per_token
        self.teacher_image_options = teacher_image_options or {}
        self.processor = AutoProcessor.from_pretrained(model)
        self.teacher_processor = AutoProcessor.from_pretrained(teacher or model)

        self.student = _load_student(model, dtype, device, train_encoder, adapter)
        self.frozen = bool(teacher)  # whether the teacher stays as it is
        if teacher:
            self.teacher = AutoModelForImageTextToText.from_pretrained(teacher, dtype=dtype).to(device)
        else:
            self.teacher = copy.deepcopy(self.student)
        self.teacher.requires_grad_(False)

        self.trained = {}  # the student's parameters that train, by name
        for name, weight in self.student.named_parameters():
            if weight.requires_grad:
                weight.grad = torch.zeros_like(weight)
                self.trained[name] = weight
        matrices = [weight for weight in self.trained.values() if weight.dim() > 1]
        vectors = [weight for weight in self.trained.values() if weight.dim() == 1]
        # As in Megatron, vectors do not decay.
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, fused=True, **adam)

    def step(self, responses: dict[int, list[list[int]]]) -> tuple[float, float]:
        """Take one optimizer step, and move the teacher.

        Args:
            responses: For each row's index, its responses as token ids.

        Returns:
            The loss, and the gradient's norm before clipping.
        """
        self.optimizer.zero_grad(set_to_none=False)
        lengths = [len(ids) for group in responses.values() for ids in group]
        total_loss = 0.0
        for row, group in responses.items():
            for ids, token_losses in zip(group, self.token_losses(self.rows[row], group), strict=True):
                divisor = sum(lengths) if self.per_token else len(ids) * len(lengths)
                loss = token_losses.sum() / divisor
                if loss.requires_grad:  # a row with no image does not reach a projector's adapters
                    loss.backward()
                total_loss += loss.item()

        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip)
        self.optimizer.step()
        if not self.frozen:
            with torch.no_grad():
                for name, weight in self.trained.items():
                    self.teacher.get_parameter(name).lerp_(weight, self.ema_rate)
        return total_loss, float(norm)

    def token_losses(self, row: dict[str, Any], group: list[list[int]]) -> Iterator[Tensor]:
        """Yield the weighted loss [response tokens] of each response in `group`, all of which answer `row`.

        A token's loss is the JSD between the student and the teacher on the positive images. Its weight is
        its margin, if above 0: how much likelier the teacher finds it with those images than with the
        negative.
        """
        student_prompt = self.inputs(row["problem"], self.images(row["images"]))
        positive_prompt = self._teacher_inputs(row, "teacher_images")
        negative_prompt = self._teacher_inputs(row, "negative_images")
        for ids in group:
            positive = self.logits(self.teacher, positive_prompt, ids).log_softmax(-1)
            negative = self.logits(self.teacher, negative_prompt, ids).log_softmax(-1)
            margins = (positive - negative)[range(len(ids)), ids]
            weights = margins.clamp(min=0) if self.by_margin else 1
            student = self.logits(self.student, student_prompt, ids).log_softmax(-1)
            yield weights * self.divergence(student, positive)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the JSD [tokens] between two sets of log-probabilities [tokens, vocabulary].

        The student's `top_k` tokens are compared one by one, and all others as one tail. An `alpha` of 0
        gives KL(teacher, student), and one of 1 the reverse.
        """
        top_ids = student.topk(self.top_k).indices
        student = _top_and_tail(student, top_ids)
        teacher = _top_and_tail(teacher, top_ids)
        if self.alpha == 0:
            return _kl(teacher, student)
        if self.alpha == 1:
            return _kl(student, teacher)
        mixture = torch.logaddexp(student + math.log(1 - self.alpha), teacher + math.log(self.alpha))
        return (1 - self.alpha) * _kl(student, mixture) + self.alpha * _kl(teacher, mixture)

    def images(self, names: list[str]) -> list[Image.Image]:
        """Open the image files that a row names, in RGB."""
        return [Image.open(self.folder / name).convert("RGB") for name in names]

    def inputs(
        self, problem: str, images: list[Image.Image], processor: Any = None, **options: Any
    ) -> Inputs:
        """Turn one user turn into a model's inputs, with a batch size of 1.

        Args:
            problem: The text, with `<image>` where each image goes.
            images: The images, in that order.
            processor: By default the student's.
            **options: Further keywords of the processor.
        """
        processor = processor or self.processor
        content = []
        for piece in re.split("(<image>)", problem):
            if piece == "<image>":
                content.append({"type": "image"})
            elif piece:
                content.append({"type": "text", "text": piece})
        thinking = {"enable_thinking": False} if "enable_thinking" in processor.chat_template else {}
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, **thinking
        )
        options["add_special_tokens"] = False  # the template has written them
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt", **options)
        device = self.student.device
        return {name: value.to(device) for name, value in inputs.items() if name != "attention_mask"}

    def _teacher_inputs(self, row: dict[str, Any], image_field: str) -> Inputs:
        """Return the teacher's inputs for a row's question, with the images in its field `image_field`."""
        images = self.images(row[image_field])
        return self.inputs(row["problem"], images, self.teacher_processor, **self.teacher_image_options)

    @staticmethod
    def logits(model: Any, prompt: Inputs, ids: list[int]) -> Tensor:
        """Return the float32 logits [response tokens, vocabulary] that predict the response `ids`."""
        response = prompt["input_ids"].new_tensor([ids[:-1]])  # the last token predicts nothing
        inputs = dict(prompt)
        inputs["input_ids"] = torch.cat([prompt["input_ids"], response], dim=1)
        for name in prompt.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = torch.cat([prompt[name], torch.zeros_like(response)], dim=1)
        output = model(**with_served_masks(model, inputs), use_cache=False, logits_to_keep=len(ids))
        return output.logits[0].float()


def with_served_masks(model: Any, inputs: Inputs) -> dict[str, Any]:
    """Return the inputs, with the attention masks for a model whose forward pass would make others.

    In the unified Gemma 4, that pass lets an image attend both ways in every layer. The model's own
    `create_masks_for_generate` does so only in the sliding layers, as vLLM and the other Gemma 4s do.
    """
    if model.config.model_type != "gemma4_unified":
        return inputs
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    token_types = inputs["mm_token_type_ids"]
    masks = model.create_masks_for_generate(model.config, embeddings, None, None, None, token_types)
    return inputs | {"attention_mask": masks}


def _load_student(
    folder: Path, dtype: torch.dtype, device: str, train_encoder: bool, adapter: Path | None
) -> Any:
    """Load the model, with `requires_grad` set on just the weights that train."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
    is_unified = model.config.model_type == "gemma4_unified"
    encoder = model.model.embed_vision if is_unified else model.get_encoder("image")
    for name, weight in encoder.named_parameters():
        is_projector = "merger" in name or "multimodal_embedder" in name  # some lie within their encoder
        weight.requires_grad_(train_encoder or is_projector)
    for name, weight in model.named_parameters():
        if "audio" in name:
            weight.requires_grad_(False)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(adapter), is_trainable=True).get_base_model()
    return model


def _top_and_tail(logprobs: Tensor, top_ids: Tensor) -> Tensor:
    """Return the log-probabilities [tokens, K + 1] of `top_ids` [tokens, K], and of all others together."""
    top = logprobs.gather(1, top_ids)
    top_total = top.logsumexp(1, keepdim=True).clamp(max=-1e-7)  # so that the tail is never empty
    tail = (-top_total.expm1()).log()
    return torch.cat([top, tail], dim=1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first, second) for each row of two sets of log-probabilities."""
    return (first.exp() * (first - second)).sum(1)
