"""Sends a run's figures to TensorBoard, and to Weights & Biases where that was asked for."""

from torch.utils.tensorboard import SummaryWriter

from megatron_opdv.config.settings import Settings
from megatron_opdv.storage import Record


class Trackers:
    """A run's TensorBoard writer, and its Weights & Biases run if --wandb-project is given."""

    def __init__(self, settings: Settings, run_id: str, done: int) -> None:
        """Open them for the run `run_id`. TensorBoard drops what it has of the steps after `done`."""
        folder = settings.tensorboard_dir or settings.save / "tensorboard"
        self._tensorboard = SummaryWriter(folder, purge_step=done + 1)
        self._wandb = None
        if settings.wandb_project:
            import wandb

            self._wandb = wandb.init(
                project=settings.wandb_project,
                entity=settings.wandb_entity,
                name=settings.wandb_exp_name or settings.save.name,
                dir=settings.wandb_save_dir or settings.save,
                id=run_id,
                resume="allow",
                config=settings.as_json(),
            )
            # W&B's own step counter cannot go back after a resume, so plot against ours.
            self._wandb.define_metric("*", step_metric="step")

    def add(self, metrics: Record) -> None:
        """Log one step's metrics, under their `step`. Those that are None are left out."""
        step = metrics["step"]
        numbers = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        for key, value in numbers.items():
            self._tensorboard.add_scalar(key, value, step)
        if self._wandb:
            self._wandb.log(numbers | {"step": step})

    def flush(self) -> None:
        """Write TensorBoard's pending events to its file."""
        self._tensorboard.flush()

    def close(self) -> None:
        """Finish the Weights & Biases run, and close TensorBoard's file."""
        if self._wandb:
            self._wandb.finish()
        self._tensorboard.close()
