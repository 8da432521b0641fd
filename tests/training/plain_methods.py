"""The other methods on top of the plain implementation, written from their definitions."""

import math

import numpy as np
import torch
from PIL import Image

from megatron_opdv.data.views import HINT
from megatron_opdv.scoring.answers import is_correct
from megatron_opdv.verify.plain import PlainTrainer


class VisionOpd(PlainTrainer):
    def teacher_prompt(self, row):
        return self.inputs(row["problem"], self.images(row["teacher_images"]), self.teacher_processor)

    def token_losses(self, row, group):
        full, seen = self.inputs(row["problem"], self.images(row["images"])), self.teacher_prompt(row)
        for ids in group:
            student, teacher = self.logits(self.student, full, ids), self.logits(self.teacher, seen, ids)
            yield self.divergence(student.log_softmax(-1), teacher.log_softmax(-1))


class SeqKd(VisionOpd):
    alpha, ema_rate = 0, 0

    def divergence(self, student, teacher):
        return super().divergence(student, (teacher / 0.5).log_softmax(-1))


class Opsd(VisionOpd):
    def teacher_prompt(self, row):
        return self.inputs(
            row["problem"] + HINT.format(row["answer"]), self.images(row["images"]), self.teacher_processor
        )


class VaOpd(PlainTrainer):
    """With --positive-view zoom: on the student's own image, the first gradient would be zero."""

    alpha = 1

    def token_losses(self, row, group):
        images = self.images(row["teacher_images"])
        small = [
            each.resize((round(each.width / 10), round(each.height / 10)), Image.BILINEAR) for each in images
        ]
        coarse = [each.resize(image.size, Image.NEAREST) for each, image in zip(small, images, strict=True)]
        full = self.inputs(row["problem"], self.images(row["images"]))
        clear, blocky = (
            self.inputs(row["problem"], each, self.teacher_processor) for each in (images, coarse)
        )
        sharp = [self.logits(self.teacher, clear, ids).log_softmax(-1) for ids in group]
        gains = [
            (each - self.logits(self.teacher, blocky, ids).log_softmax(-1))[range(len(ids)), ids].numpy()
            for each, ids in zip(sharp, group, strict=True)
        ]
        means = np.array([gain.mean() for gain in gains], dtype=np.float64)
        shares = np.exp((means - means.mean()) / (means.std() or 1))
        for ids, teacher, gain, share in zip(group, sharp, gains, shares / shares.sum(), strict=True):
            kl = self.divergence(self.logits(self.student, full, ids).log_softmax(-1), teacher)
            order, top = np.argsort(-gain, kind="stable").tolist(), math.ceil(len(ids) / 5)
            halves = [kl[part].mean() for part in (order[:top], order[top:]) if part]
            # The caller divides by the length and by the responses; this method's shares already sum to 1.
            yield sum(halves) / len(halves) * share * len(group) * len(ids)


class Grpo(PlainTrainer):
    def token_losses(self, row, group):
        full = self.inputs(row["problem"], self.images(row["images"]))
        texts = [self.processor.tokenizer.decode(ids, skip_special_tokens=True) for ids in group]
        rewards = [float(is_correct(text, row["answer"], row["problem"])) for text in texts]
        for ids, reward in zip(group, rewards, strict=True):
            logprobs = self.logits(self.student, full, ids).log_softmax(-1)[range(len(ids)), ids]
            ratio, advantage = (logprobs - logprobs.detach()).exp(), reward - np.mean(rewards)
            yield -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)


class Sft(PlainTrainer):
    def token_losses(self, row, group):
        full = self.inputs(row["problem"], self.images(row["images"]))
        for ids in group:
            yield torch.nn.functional.cross_entropy(
                self.logits(self.student, full, ids), torch.tensor(ids), reduction="none"
            )


PLAIN = {
    "opd-v": PlainTrainer,
    "vision-opd": VisionOpd,
    "seq-kd": SeqKd,
    "opsd": Opsd,
    "va-opd": VaOpd,
    "grpo": Grpo,
    "sft": Sft,
}
