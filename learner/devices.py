"""Select a device, and copy arrays to and from it asynchronously."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

from matinee import hardware
from matinee.errors import DeviceError, InputError, RunError, summarize_error
from matinee.replay.arrays import Arrays
from matinee.replay.batches import Batch, Trajectories, map_columns
from matinee.replay.segment import Layout
from matinee.replay.storage import count_decoded_bytes

CUDA_ERROR = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS_|CUDNN_STATUS_|cuDNN error")

log = logging.getLogger(__name__)


def _find_device_error(device_type: str) -> str | None:
    """Why this process cannot compute on such a device, or None if a kernel ran on it."""
    if not getattr(torch, device_type).is_available():
        return f"torch {torch.__version__} finds no such GPU here"
    try:
        torch.ones(1, device=device_type).add_(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run a kernel on it ({summarize_error(error)})"
    return None


def choose_device(requested: str, prefers_gpu: bool = True, flag: str = "--device") -> torch.device:
    if requested != "auto":
        if error := _find_device_error(requested):
            raise InputError(f"{flag} {requested}: {error}. Use {flag} cpu")
        return torch.device(requested)
    if not prefers_gpu:
        return torch.device("cpu")
    error = _find_device_error("cuda")
    if error and hardware.has_nvidia_driver():
        log.warning("The GPU is not used: %s.", error)
    return torch.device("cpu" if error else "cuda")


@contextmanager
def wrap_device_errors(role: str) -> Iterator[None]:
    """`role` is "learner", "actor" or "evaluation"."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = "lower --batch or --capacity" if role == "learner" else "lower --lanes, or use --actor-device cpu"
        raise RunError(f"the {role} ran out of GPU memory: {remedy}. {summarize_error(error)}") from None
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            remedy = "--capacity, --batch or --hidden" if role == "learner" else "--lanes or --hidden"
            raise RunError(f"the {role} ran out of memory: lower {remedy}. {summarize_error(error)}") from None
        if not CUDA_ERROR.search(str(error)):
            raise
        raise DeviceError(f"the GPU failed: {summarize_error(error)}") from None


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def fits_on_device(device: torch.device, layout: Layout) -> bool:
    """Whether the decoded replay fits on this GPU, with memory left to grow its rings and to run updates."""
    return device.type == "cuda" and count_decoded_bytes(layout) < 0.4 * torch.cuda.mem_get_info(device)[0]


def to_device(host: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(host if host.flags.writeable else host.copy())
    if (device_type := device.type) == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device_type == "cuda" else tensor.to(device)


def move_batch[Rows: (Batch, Trajectories)](batch: Rows, device: torch.device) -> Rows:
    return map_columns(lambda column: to_device(column, device), batch)


def start_download(tensors: Mapping[str, Tensor], device: torch.device) -> Callable[[], dict[str, Tensor]]:
    """Queue a copy of the tensors as they are now. The result waits for it, on whichever thread calls it."""
    on_cuda = device.type == "cuda"
    copies = {name: tensor.detach().to("cpu", non_blocking=on_cuda, copy=True) for name, tensor in tensors.items()}
    copied = torch.cuda.Event(blocking=True) if on_cuda else None
    if copied is not None:
        copied.record()

    def finish() -> dict[str, Tensor]:
        if copied is not None:
            copied.synchronize()
        return copies

    return finish


class DeviceArrays(Arrays):
    """Random numbers come from the device's default generator, which a CUDA graph advances at each replay."""

    def __init__(self, device: torch.device) -> None:
        import array_api_compat.torch

        self.xp, self.device = array_api_compat.torch, device

    def upload(self, host: np.ndarray) -> Tensor:
        return to_device(host, self.device)

    def download(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def draw_uniform(self, count: int) -> Tensor:
        return torch.rand(count, dtype=torch.float64, device=self.device)
