"""Moves weights between ranks' shards and whole Hugging Face tensors. No rank ever holds the whole model.

A `Rule` says which Hugging Face tensors (its `parts`) one of our parameters holds, and how ranks shard it.
A `Block` is a rectangle of such a tensor, with the view of local memory that holds it. `source` is the
model's Hugging Face files.
"""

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
from megatron_opdv.models.layers.four_bit import FourBitLinear
from megatron_opdv.models.lora.targets import adapter_rules, is_adapter
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import Block, Part, Rule

_COMPARED_ROWS = 64  # of a stored head and the embedding that it is tied to


def process_groups(rule: Rule, dims: ParallelDims) -> tuple[ProcessGroup, ProcessGroup]:
    """Return a parameter's two process groups: the one that shards it, and the one that copies a shard.

    Experts are sharded over the expert-parallel ranks, and all else over the tensor-parallel ones, if at
    all.
    """
    if rule.is_expert:
        return dims.expert, dims.expert_data
    return dims.tensor, dims.data_and_context


def local_blocks(rule: Rule, flat: Tensor, dims: ParallelDims, start: int = 0) -> Iterator[Block]:
    """Yield the Hugging Face blocks in `flat`, this rank's flattened shard from element `start` on."""
    shard_group, _ = process_groups(rule, dims)
    return rule.blocks(flat, shard_group.rank(), shard_group.size(), start)


def check_tensors(family: Family, source: HfModel) -> None:
    """Raise a UserError if a model's files do not hold the tensors that its config describes.

    If the config ties the head to the embedding and the files hold both, their first rows must be equal
    too.
    """
    rules = family.rules(ranks=1)
    for rule in rules.values():
        for part in rule.parts:
            _check_shape(part, source)

    if source.tied and family.hf_head in source.shapes:
        with source.reading() as open_slice:
            head = open_slice(family.hf_head)[:_COMPARED_ROWS]
            embedding = open_slice(rules[EMBEDDING].parts[0].name)[:_COMPARED_ROWS]
            if not torch.equal(head, embedding):
                raise UserError(
                    "--hf-model: config.json ties the head to the embedding, but their weights differ. "
                    "Set tie_word_embeddings to false."
                )


def _check_shape(part: Part, source: HfModel) -> None:
    """Raise a UserError if a tensor that holds `part` is missing from the files, or has another shape."""
    for stored in stored_as(part, source.expert_form):
        shape = source.shapes.get(stored.name)
        if shape != stored.shape:
            found = "is missing" if shape is None else f"has the shape {shape}"
            raise UserError(
                f"--hf-model: {stored.name} {found}, but config.json wants {stored.shape}. "
                "Save the model again with transformers."
            )


@torch.no_grad()
def read_initial_values(
    model: VisionLanguageModel, source: HfModel, rule: Rule, flat: Tensor, start: int = 0
) -> None:
    """Fill a piece of this rank's shard of a parameter with the values that it has before training.

    Args:
        model: Gives the process groups and the adapters.
        source: Holds the values of all but adapters.
        rule: The parameter's rule.
        flat: [elements], is filled. It may have any dtype; the padding of a vocabulary is left as it is.
        start: The index of `flat[0]` in the flattened shard.
    """
    blocks = local_blocks(rule, flat, model.dims, start)
    if model.lora and is_adapter(rule):
        adapter = model.lora.initial_value(rule.parts[0])
        for block in blocks:
            block.data.copy_(adapter[block.region])
        return
    with source.reading() as open_slice:
        for block in blocks:
            part = block.part
            rows, columns = block.region
            if len(part.shape) == 2:
                values = open_slice(part.name)[rows, columns]
            elif not part.shape:  # a single number
                values = open_slice(part.name)[...]
            else:
                whole_rows = read_rows(part, rows, source.expert_form, open_slice)
                values = _as_matrix(whole_rows)[:, columns]
            block.data.copy_(values)


@torch.no_grad()
def load_weights(model: VisionLanguageModel, source: HfModel) -> None:
    """Fill all of this rank's parameters from a Hugging Face model, and start any adapters.

    Each is zeroed first, as a padded vocabulary's last rows are in no file. 4-bit layers are quantised
    here.
    """
    four_bit_layers = {
        module.weight: module for module in model.modules() if isinstance(module, FourBitLinear)
    }
    # A file is opened for each parameter, so that its mapped pages do not pile up in this process.
    for rule, parameter in model.mapped_parameters():
        if parameter in four_bit_layers:
            _load_in_four_bits(model, source, rule, four_bit_layers[parameter])
        else:
            parameter.zero_()
            read_initial_values(model, source, rule, parameter.view(-1))


def _load_in_four_bits(model: VisionLanguageModel, source: HfModel, rule: Rule, layer: FourBitLinear) -> None:
    """Quantise one layer's weight from the source's own values, whatever the model's dtype."""
    dense = torch.empty(layer.dense_shape, dtype=torch.float32, device=model.device)
    read_initial_values(model, source, rule, dense.view(-1))
    layer.quantise(dense)


@torch.no_grad()
def gather_tensors(
    model: VisionLanguageModel, wanted: Callable[[Rule], bool]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the names and values of whole Hugging Face tensors on the first rank, and nothing on the others.

    Every rank must iterate to the end.

    Args:
        model: This rank's share of the model.
        wanted: Says, by its rule, whether to gather a parameter. A tied head is always left out.
    """
    dims = model.dims
    leads_stage = dims.is_stage_leader and dims.data.rank() == 0  # one rank in each stage, over all replicas
    is_first_rank = leads_stage and dims.first_stage
    parameters = {rule.name: parameter for rule, parameter in model.mapped_parameters()}
    for stage, names_and_dtypes in enumerate(model.parameters_by_stage):
        for name, dtype in names_and_dtypes:
            rule = model.rules[name]
            is_tied_head = name == HEAD and model.share_embeddings_and_output_weights
            if is_tied_head or not wanted(rule):
                continue
            shard_group, replica_group = process_groups(rule, dims)
            num_shards = 1 if rule.dim is None else shard_group.size()

            # One copy of the owning stage gathers its shards. A later stage sends them to the first rank.
            if stage == dims.pipeline.rank() and replica_group.rank() == 0:
                shards = _all_gather_shards(parameters[name], num_shards, shard_group)
                if stage > 0 and leads_stage:
                    dist.send(shards, group=dims.pipeline, group_dst=0)
            elif is_first_rank:
                rows, columns = rule.local_matrix(num_shards)
                shards = torch.empty(num_shards, rows * columns, dtype=dtype, device=model.device)
                dist.recv(shards, group=dims.pipeline, group_src=stage)
            if is_first_rank:
                yield from _assemble(rule, shards).items()


def gather_merged(model: VisionLanguageModel, frozen: bool) -> Iterator[tuple[str, Tensor]]:
    """Like `gather_tensors`, yield copies of the adapted weights with their adapters added.

    Args:
        model: This rank's share of a model that has adapters.
        frozen: Whether to yield the weights that have no adapter too.
    """
    lora = model.lora
    assert lora
    adapters = dict(gather_tensors(model, is_adapter))

    def wanted(rule: Rule) -> bool:
        if is_adapter(rule):
            return False
        return frozen or bool(adapter_rules(rule, lora))

    for name, weight in gather_tensors(model, wanted):
        yield name, lora.merged(name, weight, adapters).to(weight.dtype)


def _all_gather_shards(parameter: Tensor, num_shards: int, group: ProcessGroup) -> Tensor:
    """Return every rank's flattened shard of a parameter, [num_shards, elements]."""
    local = parameter.detach().reshape(1, -1)
    if num_shards == 1:
        return local
    shards = local.new_empty(num_shards, local.shape[1])
    dist.all_gather(list(shards), local[0], group=group)
    return shards


def _assemble(rule: Rule, shards: Tensor) -> dict[str, Tensor]:
    """From a parameter's flattened shards, [ranks, elements], to the Hugging Face tensors that it holds."""
    if rule.is_expert:  # the shards are whole experts in order, so these large tensors need no copy
        part = rule.parts[0]
        return {part.name: shards.view(part.shape)}
    tensors: dict[str, Tensor] = {}
    for rank, shard in enumerate(shards):
        for block in rule.blocks(shard, rank, len(shards)):
            part = block.part
            if block.data.shape == part.matrix:  # the block is the whole tensor
                tensors[part.name] = block.data.reshape(part.shape)
                continue
            if part.name not in tensors:
                tensors[part.name] = shard.new_empty(part.shape)
            _as_matrix(tensors[part.name])[block.region] = block.data
    return tensors


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)
