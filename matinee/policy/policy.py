"""The policy that `matinee.load` returns: an agent's `BatchPolicy`, for one environment's raw observations."""

from typing import Any

import numpy as np

from matinee.errors import InputError
from matinee.policy.batch_policy import BatchPolicy
from matinee.policy.exploration import compute_log_softmax
from matinee.spaces import MASK_KEY


class Policy:
    def __init__(self, batch_policy: BatchPolicy) -> None:
        self.batch_policy, self.network, self.spaces = batch_policy, batch_policy.network, batch_policy.spaces
        self.epsilon = 0.0
        """The probability of a random action."""
        self.reset()

    def reset(self) -> None:
        """Call this at the start of each episode. It clears any recurrent state."""
        self._state = self.batch_policy.create_state(1)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """An action that `env.step` accepts. Pass `info["action_mask"]` if the environment gives one."""
        encoded = self._encode(observation)
        if action_mask is None and self.spaces.has_mask_key:
            action_mask = observation[MASK_KEY]
        masks = None if action_mask is None else np.asarray(action_mask, bool).reshape(1, -1)
        if masks is not None and masks.size != self.spaces.actions:
            raise InputError(f"action_mask has {masks.size} values, expected {self.spaces.actions}")
        self.batch_policy.epsilon = self.epsilon
        selection = self.batch_policy.act(encoded, masks if masks is not None and masks.any() else None, self._state)
        return self.spaces.decode_actions(selection.actions)[0]

    def q_values(self, observation: Any) -> np.ndarray:
        return self._compute_output("q_values", "has no Q-values", observation)[0]

    def probabilities(self, observation: Any) -> np.ndarray:
        return np.exp(compute_log_softmax(self._compute_output("logits", "has no probabilities", observation)))[0]

    def _compute_output(self, name: str, error: str, observation: Any) -> np.ndarray:
        names = self.batch_policy.output_names
        if name not in names:
            remedy = {"q_values": "use q_values(observation)", "logits": "use probabilities(observation)"}.get(names[0])
            raise InputError(f"this policy {error}: {remedy or f'its outputs are {names}'}")
        outputs = self.batch_policy.run_network(self._encode(observation), self._state)
        return outputs[names.index(name)] if isinstance(outputs, list) else outputs

    def _encode(self, observation: Any) -> np.ndarray:
        spaces = self.spaces
        try:
            if spaces.images and np.shape(observation) != spaces.shape:
                raise ValueError(f"its shape is {np.shape(observation)}")
            encoded = spaces.encode(observation).reshape(1, *spaces.shape)
        except (ValueError, TypeError, LookupError) as error:
            expected = ", ".join(f"{''.join(f'[{key!r}]' for key in part.path)} {part.shape}" for part in spaces.parts)
            raise InputError(f"expected one observation of shape {expected.strip()}: {error}") from None
        if spaces.dtype != "uint8" and not spaces.find_valid(encoded).all():
            raise InputError(f"the observation {observation!r} is outside the space that this policy was trained on")
        return encoded
