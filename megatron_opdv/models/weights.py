"""Moves weights between ranks' shards and whole Hugging Face tensors. No rank ever holds the whole model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import EMBEDDING, HEAD, Family
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.lora.targets import adapter_rules, is_adapter
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import Block, Rule


def own_blocks(rule: Rule, flat: Tensor, dims: ParallelDims, start: int = 0) -> Iterator[Block]:
    return rule.blocks(flat, dims.tensor.rank(), dims.tensor.size(), start)


def check_tensors(family: Family, source: HfModel) -> None:
    """Refuse a folder whose tensors are not those of its config."""
    rules = family.rules(1)
    with ExitStack() as stack:
        files = _open(source, stack)
        for part in (part for rule in rules.values() for part in rule.parts):
            shape = tuple(files[part.name].get_slice(part.name).get_shape()) if part.name in files else None
            if shape != part.shape:
                found = "is missing" if shape is None else f"has the shape {shape}"
                raise UserError(
                    f"--hf-model: {part.name} {found}, but config.json wants {part.shape}. "
                    "Save the model again with transformers."
                )
        if source.tied and "lm_head.weight" in files:
            head, table = (
                files[name].get_slice(name)[:64]
                for name in ("lm_head.weight", rules[EMBEDDING].parts[0].name)
            )
            if not torch.equal(head, table):
                raise UserError(
                    "--hf-model: config.json ties the head to the embedding, but their weights differ. "
                    "Set tie_word_embeddings to false."
                )


@torch.no_grad()
def read_first_values(
    model: VisionLanguageModel, source: HfModel, rule: Rule, flat: Tensor, start: int = 0
) -> None:
    """Fill this rank's parameter, from element `start` on."""
    blocks = own_blocks(rule, flat, model.dims, start)
    if model.lora and is_adapter(rule):
        whole = model.lora.first_value(rule.parts[0])
        for block in blocks:
            block.data.copy_(whole[block.region])
        return
    with ExitStack() as stack:
        files = _open(source, stack)
        for block in blocks:
            stored, (rows, columns) = files[block.part.name].get_slice(block.part.name), block.region
            piece = stored[rows, columns] if len(block.part.shape) == 2 else _matrix(stored[rows])[:, columns]
            block.data.copy_(piece)


@torch.no_grad()
def load_weights(model: VisionLanguageModel, source: HfModel) -> None:
    for rule, parameter in model.mapped_parameters():
        # A file is opened for each parameter, so that its mapped pages do not pile up in this process.
        read_first_values(model, source, rule, parameter.zero_().view(-1))


@torch.no_grad()
def gather_tensors(
    model: VisionLanguageModel, wanted: Callable[[Rule], bool]
) -> Iterator[tuple[str, Tensor]]:
    """Yield whole Hugging Face tensors on a replica's first rank. All its ranks must iterate to the end."""
    tensor, pipeline = model.dims.tensor, model.dims.pipeline
    own = {rule.name: parameter for rule, parameter in model.mapped_parameters()}
    tied = model.share_embeddings_and_output_weights
    rules, device = model.rules, model.device
    for stage, names in enumerate(model.parameters_by_stage):
        for name, dtype in names:
            if not wanted(rules[name]) or (tied and name == HEAD):
                continue
            rule = rules[name]
            ranks = 1 if rule.dim is None else tensor.size()
            if stage == pipeline.rank():
                shards = own[name].detach().reshape(1, -1)
                if ranks > 1:
                    local, shards = shards, shards.new_empty(ranks, shards.shape[1])
                    dist.all_gather(list(shards), local[0], group=tensor)
                if stage and not tensor.rank():
                    dist.send(shards, group=pipeline, group_dst=0)
            elif pipeline.rank() == tensor.rank() == 0:
                rows, columns = rule.local_matrix(ranks)
                shards = torch.empty(ranks, rows * columns, dtype=dtype, device=device)
                dist.recv(shards, group=pipeline, group_src=stage)
            if pipeline.rank() == tensor.rank() == 0:
                yield from _assemble(rule, shards).items()


def gather_merged(model: VisionLanguageModel, frozen: bool) -> Iterator[tuple[str, Tensor]]:
    """Copies of the adapted weights with their adapters added; with `frozen`, all the others too."""
    lora, adapters = model.lora, dict(gather_tensors(model, is_adapter))
    assert lora
    for name, weight in gather_tensors(
        model, lambda rule: not is_adapter(rule) and (frozen or bool(adapter_rules(rule, lora)))
    ):
        yield name, lora.merged(name, weight, adapters).to(weight.dtype)


def _assemble(rule: Rule, shards: Tensor) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for rank, shard in enumerate(shards):
        for block in rule.blocks(shard, rank, len(shards)):
            part = block.part
            if block.data.shape == part.matrix:
                whole[part.name] = block.data.reshape(part.shape)
                continue
            if part.name not in whole:
                whole[part.name] = shard.new_empty(part.shape)
            _matrix(whole[part.name])[block.region] = block.data
    return whole


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)


def _open(source: HfModel, stack: ExitStack) -> dict[str, Any]:
    files = {path: stack.enter_context(safe_open(path, "pt")) for path in set(source.tensor_files.values())}
    return {name: files[path] for name, path in source.tensor_files.items()}
