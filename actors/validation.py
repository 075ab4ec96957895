"""Check what a Gymnasium environment returns. Each error names the method, the value and the space."""

import reprlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from matinee.errors import RunError
from matinee.spaces import Spaces

MAX_REWARD = float(np.finfo(np.float32).max)


def _abbreviate(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return " ".join(reprlib.Repr(maxother=120, maxstring=60).repr(value).split())


def create_error(method: str, name: str, value: Any, expected: object) -> RunError:
    expected_text = " ".join(str(expected).split())[:400]
    return RunError(f"the environment's {method}() returned {name} {_abbreviate(value)}, expected {expected_text}")


def unpack_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise create_error("reset", "the value", result, "(observation, info), in which info is a dict")
    return result[0], result[1]


def unpack_step(result: Any) -> tuple[Any, float, bool, bool, Any]:
    """The slow path, for a result that plain unpacking rejects. An array of one element counts as that element."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        hint = "the four values of the old Gym API lack truncated"
        raise create_error("step", "the value", result, f"(observation, reward, terminated, truncated, info); {hint}")
    scalars = []
    for name, value in zip(("the reward", "terminated =", "truncated ="), result[1:4], strict=True):
        try:
            scalars.append(float(np.asarray(value).item()))
        except (TypeError, ValueError):
            raise create_error("step", name, value, "one number") from None
    return result[0], scalars[0], bool(scalars[1]), bool(scalars[2]), result[4]


def check_rewards(rewards: list[float]) -> None:
    if not sum(map(abs, rewards)) <= MAX_REWARD:
        for reward in rewards:
            if not abs(reward) <= MAX_REWARD:
                raise create_error("step", "the reward", reward, "a number that is not NaN or infinite in float32")


class ObservationChecker:
    """`encode` checks each observation's shape, and `check_values` then checks a batch of them at once."""

    def __init__(self, spaces: Spaces, space: gymnasium.Space) -> None:
        self._spaces, self._space = spaces, space
        self._size = int(np.prod(spaces.shape))
        self._is_uint8 = spaces.dtype == "uint8"

    def encode(self, observation: Any, method: str) -> np.ndarray:
        """Encode `observation` into a new array, because an environment may reuse its observation buffer."""
        spaces = self._spaces
        try:
            encoded = spaces.encode(observation)
        except (TypeError, ValueError, LookupError, OverflowError):
            raise create_error(method, "the observation", observation, self._space) from None
        if encoded.shape != spaces.shape:
            # The order of an image's axes matters, whereas other observations are flattened.
            is_transposed = spaces.images and encoded.squeeze().shape != tuple(n for n in spaces.shape if n != 1)
            if encoded.size != self._size or is_transposed:
                raise create_error(method, "the observation", observation, self._space)
            encoded = encoded.reshape(spaces.shape)
        if self._is_uint8 and getattr(observation, "dtype", None) != np.uint8:
            values = np.asarray(observation).reshape(spaces.shape)
            # A cast wraps values outside 0..255, and turns an image scaled to 0..1 into zeros.
            if not (abs(values - encoded) < 1).all() or ((values != encoded).any() and values.max() <= 1):
                raise create_error(method, "the pixel", values[values != encoded][0].item(), self._space)
        return encoded

    def check_values(self, observations: np.ndarray, reset_rows: Any = ()) -> None:
        """Raise RunError for an invalid value. `reset_rows` are the indices of the observations from reset()."""
        if self._is_uint8 or (is_valid := self._spaces.find_valid(observations)).all():
            return
        row, index = np.argwhere(~is_valid.reshape(len(observations), -1))[0].tolist()
        value = observations[row].flat[index].item()
        expected = f"{self._space}{'' if np.isfinite(value) else ', with nothing NaN or infinite'}"
        name = "the observation" if self._size == 1 else f"an observation whose element {index} is"
        value = int(value) if value.is_integer() else value
        raise create_error("reset" if row in reset_rows else "step", name, value, expected)
