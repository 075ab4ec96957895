"""One update on synthetic data while the actors start: it compiles the loss, and checks that it fits in memory."""

import copy
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matinee.config import Config
from matinee.errors import summarize_error
from matinee.learner.algorithm import Algorithm, GradientAlgorithm, Loss
from matinee.learner.devices import fork_rng, move_batch
from matinee.replay.batches import Batch, Trajectories
from matinee.replay.spec import DataSpec, Episodes
from matinee.spaces import Spaces

log = logging.getLogger(__name__)


def get_batch_size(config: Config, data_spec: DataSpec) -> int:
    """The usual number of rows in an update."""
    return data_spec.replay.batch if data_spec.replay else max(config.actors, 1) * config.lanes * config.segment_steps


def create_example_batch(data_spec: DataSpec, spaces: Spaces, size: int) -> Any:
    """A `Batch` or `Trajectories` of `size` rows, with the shapes and dtypes of a real one."""

    def create_zeros(dtype: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        return np.zeros((size, *shape), dtype)

    def create_masks() -> np.ndarray | None:
        return np.ones((size, spaces.actions), bool) if spaces.masked else None

    observations, item, space = np.repeat(spaces.create_example()[None], size, 0), data_spec.item, spaces.action_space
    actions = create_zeros("int64" if space.kind == "Discrete" else space.dtype, space.shape)
    extras = {name: create_zeros(spec.dtype, spec.shape) for name, spec in data_spec.extras.items()}
    if isinstance(item, Episodes):
        returns, times = create_zeros("float32"), create_zeros("int64")
        return Trajectories(observations, actions, returns, times, extras, create_masks())
    batch = Batch(observations, actions, create_zeros(item.dtype), observations.copy(), create_zeros(item.dtype))
    batch = batch._replace(masks=create_masks(), next_masks=create_masks(), extras=extras)
    if not data_spec.replay:
        return batch._replace(is_last=np.ones(size, bool))
    weights = np.ones(size, "float32") if data_spec.replay.prioritized else None
    return batch._replace(weights=weights, slots=np.arange(size), ids=np.arange(size))


def _compile_loss(algorithm: GradientAlgorithm, batch: Any, dynamic: bool) -> Callable[[GradientAlgorithm, Any], Loss]:
    compiled = torch.compile(type(algorithm).loss, dynamic=dynamic)
    compiled(algorithm, batch).value.backward()
    # A second compilation, for a batch of another size, would block the learner until it counts as hung.
    return torch.compiler.set_stance("eager_on_recompile")(compiled)


def warm_up(algorithm: Algorithm, data_spec: DataSpec) -> None:
    """Leaves the algorithm's state unchanged. Raises torch.OutOfMemoryError if an update does not fit on the GPU."""
    config = algorithm.config
    if not isinstance(algorithm, GradientAlgorithm) or (config.compile != "on" and algorithm.device.type != "cuda"):
        return
    try:
        duplicate = copy.deepcopy(algorithm)
    except (TypeError, RuntimeError) as error:
        log.warning("%s cannot be copied, so it is not compiled: %s", type(algorithm).__name__, summarize_error(error))
        return
    rows = create_example_batch(data_spec, algorithm.network.spaces, get_batch_size(config, data_spec))
    batch = move_batch(rows, algorithm.device)
    with fork_rng(algorithm.device):
        if config.compile == "on":
            start = time.monotonic()
            try:
                duplicate.compiled_loss = _compile_loss(duplicate, batch, data_spec.whole_episodes)
                algorithm.compiled_loss = duplicate.compiled_loss
                log.info("Compiled the loss in %.0f s.", time.monotonic() - start)
            except Exception as error:  # The compiler's errors have no common base class.
                log.warning("The loss could not be compiled, so it runs uncompiled: %s", summarize_error(error))
        duplicate.update(batch)
