"""Prepares a vLLM server for a model, or for the latest checkpoint of a run folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_opdv.checkpoint.folders import MANIFEST, checksum, latest
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.rollout.vllm.launch import Launch, find_vllm, server_launch
from megatron_opdv.run.decline import refuse_worse_model

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


def prepare_server(
    name: str,
    address: tuple[str, int],
    *,
    show: Callable[[str], None],
    vllm: str | None = None,
    max_length: int | None = None,
    lora_rank: int | None = None,
    vllm_flags: Sequence[str] = (),
    dry_run: bool = False,
) -> Launch:
    """Get a model's files ready to be served, and return how to start the server.

    Args:
        name: A hub name, a model folder or a run folder.
        address: The host and port to listen on.
        show: Is called with each line of progress or warning.
        vllm: The vllm program or its environment; see `find_vllm`.
        max_length: The most tokens of prompt and response.
        lora_rank: The highest rank of the LoRA adapters that the trainer will send it, if any.
        vllm_flags: Further flags of `vllm serve`, which override ours.
        dry_run: Export nothing and download no weights.

    Raises:
        UserError: The port is out of range, or vLLM or the model cannot be found.
    """
    host, port = address
    if not 0 < port < 65536:
        raise UserError(f"--port must be from 1 to 65535, not {port}")
    program = find_vllm(vllm)
    model = _model_to_serve(name, dry_run, show)
    launch = server_launch(program, model, address, max_length, lora_rank)
    launch.command.extend(vllm_flags)  # last, so that they win
    if dry_run:
        return launch

    model.tensor_files  # noqa: B018 (downloads the weights, and checks that they are whole)
    if host not in _LOOPBACK_HOSTS:
        show(
            f"warning: whoever can reach {host} port {port} can replace this server's weights and "
            "call its workers' methods. An API key does not guard those endpoints."
        )
    return launch


def _model_to_serve(name: str, dry_run: bool, show: Callable[[str], None]) -> HfModel:
    """Return the model `name`. For a run folder, that is the Hugging Face export of its last checkpoint.

    The export is made once for each checkpoint, and not in a dry run. `show` gets a line of progress.
    It raises UserError if the run's last checkpoint is clearly worse than the model that it began with.
    """
    run = Path(name)
    checkpoint = latest(run) if run.is_dir() else None
    if checkpoint is None:
        return find_model(name)

    refuse_worse_model(run)
    # The manifest lists the files' checksums, so a step that is trained again gets a new export.
    manifest_checksum = checksum(checkpoint.path / MANIFEST)
    folder = checkpoint.path.with_name(f"hf_{checkpoint.step:07d}_{manifest_checksum:08x}")
    if not folder.exists() and not dry_run:
        from megatron_opdv.checkpoint.export import export

        show(f"exporting {checkpoint.path} to {folder}")
        export(checkpoint.path, folder)
    elif checkpoint.trained_in_4bit:
        from megatron_opdv.checkpoint.export import warn_of_merged_weights

        warn_of_merged_weights(checkpoint)  # as the export did
    # The run's copy of the model's config exists even where a dry run has exported nothing.
    config_only = find_model(folder.with_name("model"))
    return replace(config_only, name=name, folder=folder)
