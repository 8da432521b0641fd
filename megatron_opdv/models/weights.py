"""Moves weights between ranks' shards and whole Hugging Face tensors. No rank ever holds the whole model."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.errors import UserError
from megatron_opdv.models.experts.forms import read_rows, stored_as
from megatron_opdv.models.families.base import EMBEDDING, HEAD, Family
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.lora.targets import adapter_rules, is_adapter
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import Block, Rule


def process_groups(rule: Rule, dims: ParallelDims) -> tuple[ProcessGroup, ProcessGroup]:
    """The ranks that a parameter is cut over, if it is cut; and those that hold this rank's piece too."""
    return (dims.expert, dims.expert_data) if rule.is_expert else (dims.tensor, dims.data_and_context)


def local_blocks(rule: Rule, flat: Tensor, dims: ParallelDims, start: int = 0) -> Iterator[Block]:
    cut = process_groups(rule, dims)[0]
    return rule.blocks(flat, cut.rank(), cut.size(), start)


def check_tensors(family: Family, source: HfModel) -> None:
    """Refuse a folder whose tensors are not those of its config."""
    rules = family.rules(1)
    for part in (part for rule in rules.values() for part in rule.parts):
        for stored in stored_as(part, source.expert_form):
            if (shape := source.shapes.get(stored.name)) != stored.shape:
                found = "is missing" if shape is None else f"has the shape {shape}"
                raise UserError(
                    f"--hf-model: {stored.name} {found}, but config.json wants {stored.shape}. "
                    "Save the model again with transformers."
                )
    if source.tied and "lm_head.weight" in source.shapes:
        with source.reading() as tensor:
            if not torch.equal(tensor("lm_head.weight")[:64], tensor(rules[EMBEDDING].parts[0].name)[:64]):
                raise UserError(
                    "--hf-model: config.json ties the head to the embedding, but their weights differ. "
                    "Set tie_word_embeddings to false."
                )


@torch.no_grad()
def read_initial_values(
    model: VisionLanguageModel, source: HfModel, rule: Rule, flat: Tensor, start: int = 0
) -> None:
    """Fill this rank's parameter, from element `start` on."""
    blocks = local_blocks(rule, flat, model.dims, start)
    if model.lora and is_adapter(rule):
        whole = model.lora.first_value(rule.parts[0])
        for block in blocks:
            block.data.copy_(whole[block.region])
        return
    with source.reading() as tensor:
        for block in blocks:
            part, (rows, columns) = block.part, block.region
            if len(part.shape) == 2:
                block.data.copy_(tensor(part.name)[rows, columns])
            else:
                block.data.copy_(_matrix(read_rows(part, rows, source.expert_form, tensor))[:, columns])


@torch.no_grad()
def load_weights(model: VisionLanguageModel, source: HfModel) -> None:
    for rule, parameter in model.mapped_parameters():
        # A file is opened for each parameter, so that its mapped pages do not pile up in this process.
        read_initial_values(model, source, rule, parameter.zero_().view(-1))


@torch.no_grad()
def gather_tensors(
    model: VisionLanguageModel, wanted: Callable[[Rule], bool]
) -> Iterator[tuple[str, Tensor]]:
    """Yield whole Hugging Face tensors on the first rank. Every rank must iterate to the end."""
    dims, pipeline = model.dims, model.dims.pipeline
    leads = dims.is_stage_leader and dims.data.rank() == 0  # its whole stage
    own = {rule.name: parameter for rule, parameter in model.mapped_parameters()}
    tied = model.share_embeddings_and_output_weights
    rules, device = model.rules, model.device
    for stage, names in enumerate(model.parameters_by_stage):
        for name, dtype in names:
            if not wanted(rules[name]) or (tied and name == HEAD):
                continue
            rule = rules[name]
            cut, copies = process_groups(rule, dims)
            ranks = 1 if rule.dim is None else cut.size()
            if stage == pipeline.rank() and copies.rank() == 0:
                shards = own[name].detach().reshape(1, -1)
                if ranks > 1:
                    local, shards = shards, shards.new_empty(ranks, shards.shape[1])
                    dist.all_gather(list(shards), local[0], group=cut)
                if stage and leads:
                    dist.send(shards, group=pipeline, group_dst=0)
            elif leads and dims.first_stage:
                rows, columns = rule.local_matrix(ranks)
                shards = torch.empty(ranks, rows * columns, dtype=dtype, device=device)
                dist.recv(shards, group=pipeline, group_src=stage)
            if leads and dims.first_stage:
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
    if rule.is_expert:  # the largest tensors, and in order already
        return {rule.parts[0].name: shards.view(rule.parts[0].shape)}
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
