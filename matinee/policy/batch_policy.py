"""How an agent selects actions for a batch of environments. Actors, evaluation and `matinee.load` all call it."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from matinee.errors import RunError
from matinee.policy.graphs import CapturedInference, CudaGraphs, as_tuple
from matinee.policy.networks import Network

type State = dict[str, np.ndarray]
"""What a policy keeps between steps. Each array has a row for each environment."""


class Selection(NamedTuple):
    actions: np.ndarray
    """[B, *action shape]. Discrete actions count from 0."""
    extras: Mapping[str, np.ndarray] = {}
    """An array [B, ...] for each of the `DataSpec`'s extras."""
    state: Mapping[str, np.ndarray] = {}
    """The entries of the state that change."""


class Progress(NamedTuple):
    steps: int
    """Of the whole run."""
    env_indices: np.ndarray
    """For each row of the state, its index among all actors' environments."""
    env_count: int


class BatchPolicy:
    """A subclass defines `select_actions`, and draws its random numbers from `self.random`."""

    output_names: ClassVar[tuple[str, ...]] = ("outputs",)
    """Of the network's outputs, in ONNX. q_values enables `Policy.q_values`, and logits `Policy.probabilities`."""
    state_inputs: ClassVar[tuple[str, ...]] = ()
    """The entries of the state that the network takes after the observations, such as a recurrent state."""
    epsilon: float = 0
    """The probability of a random action in evaluation, for a policy that has one."""

    def __init__(self, network: Network) -> None:
        self.network, self.spaces, self.random = network, network.spaces, np.random.default_rng()
        device = network.get_device()
        self._captured = CapturedInference(network, device, CudaGraphs()) if device.type == "cuda" else None
        self._is_built_in = type(self).__module__.startswith("matinee.")

    def select_actions(self, observations: np.ndarray, masks: np.ndarray | None, state: State) -> Selection:
        """From encoded observations [B, ...], and the allowed actions [B, actions] if the environment has masks."""
        raise NotImplementedError

    def create_state(self, batch_size: int) -> State:
        return {}

    def reset_state(self, state: State, indices: np.ndarray) -> None:
        """The environments at `indices` start new episodes."""
        for name, initial in self.create_state(len(indices)).items():
            state[name] = state[name].copy()  # The array may also be in a recorded step's extras.
            state[name][indices] = initial

    def update_exploration(self, state: State, progress: Progress) -> None:
        """Actors call this before each segment, once they have the learner's weights."""

    def collect_metrics(self, state: State) -> Mapping[str, float]:
        """Logged as means over the actors."""
        return {}

    def describe_protocol(self) -> Mapping[str, Any]:
        """What an evaluation reports about how its actions were selected."""
        return {}

    def run_network(self, observations: np.ndarray, state: State) -> Any:
        """The network's output as an array, or a list of arrays if it has several. On a GPU this is one CUDA graph."""
        inputs = [observations, *(state[name] for name in self.state_inputs)]
        if self._captured:
            outputs = self._captured(inputs)
        else:
            with torch.inference_mode():
                outputs = [output.numpy() for output in as_tuple(self.network(*map(torch.from_numpy, inputs)))]
        return outputs[0] if len(outputs) == 1 else outputs

    def act(self, observations: np.ndarray, masks: np.ndarray | None, state: State) -> Selection:
        """`select_actions`, which also updates `state`."""
        selection = self.select_actions(observations, masks, state)
        if not self._is_built_in:
            selection = self._check_selection(selection, len(observations), masks)
        state.update(selection.state)
        return selection

    def _check_selection(self, selection: Selection, count: int, masks: np.ndarray | None) -> Selection:
        """An action out of range hangs ALE. Arrays are copied, because the policy may reuse them."""
        source, spaces = f"{type(self).__name__}.select_actions returned", self.spaces
        if not isinstance(selection, Selection):
            raise RunError(f"{source} a {type(selection).__name__}, expected a Selection")
        actions, shape = np.asarray(selection.actions).copy(), (count, *spaces.action_space.shape)
        if actions.shape != shape:
            raise RunError(f"{source} actions of shape {actions.shape}, expected {shape}")
        if not spaces.are_valid_actions(actions):
            expected = "finite numbers" if spaces.action_space.kind == "Box" else "integers in range, counted from 0"
            raise RunError(f"{source} the actions {actions[:8].tolist()}, expected {expected}")
        if masks is not None and not masks[np.arange(count), actions].all():
            raise RunError(f"{source} an action that the environment's mask forbids")
        extras = {name: np.asarray(values).copy() for name, values in selection.extras.items()}
        return Selection(actions, extras, selection.state)
