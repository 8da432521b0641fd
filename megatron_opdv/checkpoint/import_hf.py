"""From a Hugging Face model to a Megatron checkpoint of step 0, which any layout can load.

A layout is a choice of parallel sizes. The "source" is the Hugging Face model. Each "rule" of its family's
weight map says which `Part`s (Hugging Face tensors) one Megatron parameter holds. A "block" is a rectangle of
such a tensor, viewed as a matrix.
"""

from datetime import timedelta
from pathlib import Path

from megatron_opdv.checkpoint import model_copy, store
from megatron_opdv.checkpoint.folders import Retention
from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.models.experts.forms import read_rows
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.weight_map import Block, Part
from megatron_opdv.models.weights import check_tensors


def import_model(name: str, folder: Path) -> None:
    """Write a Hugging Face model as a run folder that holds a checkpoint of step 0, for --load.

    Args:
        name: The model's folder, or its name on the hub.
        folder: The run folder to write. It must be new or empty.

    Raises:
        UserError: If the model is not supported, the folder is taken, or there are several processes.
    """
    source = find_model(name)
    family = family_of(source.config)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--save: {folder} already exists. Remove it, or choose another folder.")
    check_tensors(family, source)
    world = World(Layout(), timedelta(hours=1))
    if world.size > 1:
        raise UserError("the conversion runs in one process; start it with python, not torchrun.")
    with world.failing_together():
        model_copy.write_copy(folder, source, Trainable(family), source.fingerprint)

    parts = {}
    for rule in family.rules(ranks=1).values():
        if rule.role == "constant":  # the copy of the model has it
            continue
        for part in rule.parts:
            parts[part.name] = part  # tied weights name one part twice
    blocks = (("student", _read_whole(source, part)) for part in parts.values())
    manifest = {
        "step": 0,
        "updates": 0,
        "kinds": ["student"],
        "identity": {"hf_model": source.fingerprint},
    }
    store.save(folder, blocks, manifest, world, Retention())


def _read_whole(source: HfModel, part: Part) -> Block:
    """Read one of the source's tensors as a block that covers its whole matrix."""
    all_rows = slice(0, part.shape[0])
    with source.reading() as open_tensor:
        values = read_rows(part, all_rows, source.expert_form, open_tensor)
        return Block(part, row=0, column=0, data=values.reshape(part.matrix))
