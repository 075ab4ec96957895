import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.nn import functional

from matinee.actors.environments import Environment, describe_environment
from matinee.networks.inputs import ImageInput, VectorInput
from matinee.spaces import Part, Spaces


def create_pixels(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(4, 84, 84), (42, 50, 3), (44, 44)])
def test_calibrated_pixels_are_four_times_their_distance_from_the_mean(shape):
    inputs, images = ImageInput(Spaces((Part((), shape, "uint8"),), 2), 4, centred=True), create_pixels(5, *shape)
    inputs.calibrate(images)
    planes = (images.permute(0, 3, 1, 2) if shape[-1] == 3 else images.reshape(5, -1, *shape[-2:])).float()
    centred = (planes - planes.mean(0).bfloat16()) * 4 / 256
    expected = functional.pad(centred, (0, -planes.shape[3] % 4, 0, -planes.shape[2] % 4))
    torch.testing.assert_close(inputs(images), functional.pixel_unshuffle(expected, 4))
    assert torch.equal(inputs(images, bf16=True), inputs(images).bfloat16())


def test_discrete_parts_become_one_hot_codes_from_their_start():
    spaces = Spaces((Part(("a",), (), "int64", (3,), (-1,)), Part(("b", 0), (2,), "float32")), 2)
    row = spaces.encode({"a": 1, "b": (np.array([0.5, 7]),)})
    assert VectorInput(spaces)(torch.from_numpy(row)[None]).tolist() == [[0.5, 7, 0, 0, 1]]


class ZeroEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}


@pytest.mark.parametrize(
    ("space", "scales"),
    [
        (Box(0, 255, (25, 25), np.uint8), 3),
        (Box(-np.finfo("f").max, np.finfo("f").max, (20, 20)), 1),
        (Box(-np.inf, np.inf, (20, 20)), [10_000] + [1] * 19),
        (Box(0, 1, (20, 20)), 1e-4),
        (Box(0, 1, (5,)), 1e-4),
    ],
    ids=["codes declared as pixels", "widest bounds", "mixed scales", "tiny image", "tiny vector"],
)
def test_inputs_are_scaled_by_their_data(space, scales):
    spaces, _ = describe_environment(Environment("", {"space": space}, factory=ZeroEnv))
    data = torch.from_numpy((np.random.default_rng(0).random((500, *space.shape)) * scales).astype(space.dtype))
    inputs = ImageInput(spaces, 1, centred=True) if spaces.images else VectorInput(spaces)
    inputs.calibrate(data)
    deviations = inputs(data).std(0)
    assert deviations.min() > 0.09 and deviations.max() < 2
