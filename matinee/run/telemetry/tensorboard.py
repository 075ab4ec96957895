"""The lines of progress.jsonl as TensorBoard scalars, against steps."""

from pathlib import Path

from matinee.metrics import MetricsSnapshot


class TensorBoard:
    def __init__(self, run_directory: Path, start_steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run_directory / "tensorboard"), purge_step=start_steps + 1, flush_secs=10)

    def write_scalars(self, snapshot: MetricsSnapshot, is_logged: bool) -> None:
        for name, value in snapshot.to_record().items() if is_logged else ():
            if value is not None and name != "steps":
                self._writer.add_scalar(name, value, snapshot.steps)

    def close(self) -> None:
        self._writer.close()
