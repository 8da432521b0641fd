"""The files that tell an export's user how to ask it: its usage, and its model card.

The usage is a JSON file with training's question, system prompt and response length.
"""

from pathlib import Path

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.inference import model_card, usage
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.storage import USAGE, write_whole


def write_notes(folder: Path, checkpoint: Checkpoint, limits: ImageLimits, *, as_validated: bool) -> None:
    """Add the usage and the model card to an export. An imported model was not trained, and gets neither.

    Args:
        folder: The export, with its configs and its processor. An adapter's keeps the card that it has.
        checkpoint: What is exported.
        limits: The pixel limits that the export's processor has.
        as_validated: Whether the export has the weights and the limits that the run scored.
    """
    run = checkpoint.path.parent
    if not read_run_config(run).get("settings"):
        return
    run_usage = usage.usage_of_run(run)
    USAGE.write(folder / usage.FILE, run_usage.as_record())
    # An export of adapters alone has no config.json, and has a README.md already.
    if not (folder / "config.json").exists():
        return

    prompts = load_prompt_builder(folder, limits)
    context = find_model(folder).config.text_config.max_position_embeddings
    card = model_card.model_card(checkpoint, run_usage, prompts, context, as_validated=as_validated)
    write_whole(folder / model_card.FILE, card)
