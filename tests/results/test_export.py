import copy
import sys

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from results.toys import QUICK, Bandit
from torch import nn

import matinee

CASES = {
    "vector": (Box(-50, 90, (3,), np.float64), {}),
    "matrix, logits": (Box(0, 9, (2, 3)), {"algo": "reinforce"}),
    "one-hot": (Discrete(5, start=-2), {}),
    "table": (Discrete(5, start=3), {"algo": "q-learning"}),
    "table of a tuple": (Tuple([MultiDiscrete([3, 2]), MultiBinary(2)]), {"algo": "q-learning"}),
    "dict": (Dict(a=Box(0, 9, (2,)), b=Discrete(3)), {}),
    "frames": (Box(0, 255, (4, 84, 84), np.uint8), {}),
    "colour, odd sides": (Box(0, 255, (45, 50, 3), np.uint8), {}),
    "float image": (Box(0, 1, (24, 24)), {}),
    "own module": (Box(0, 9, (3,)), {"network": nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Tanh())}),
}


def to_model_input(observation):
    if isinstance(observation, dict):
        return np.hstack(list(observation.values()), dtype=np.float32)
    return np.hstack(observation) if isinstance(observation, tuple) else observation


@pytest.mark.parametrize("case", CASES)
def test_onnx_gives_the_policys_outputs_for_raw_observations_in_any_batch(tmp_path, case):
    space, settings = CASES[case]
    policy, _ = matinee.train(
        lambda: Bandit(copy.deepcopy(space), start=4), out=tmp_path, precision="fp32", **QUICK | settings
    )
    path = matinee.export(tmp_path, tmp_path / "model.onnx", network=settings.get("network"))
    model = onnxruntime.InferenceSession(path.read_bytes())
    assert model.get_modelmeta().custom_metadata_map["action_start"] == "4"
    assert sys.prefix.encode() not in path.read_bytes()
    space.seed(0)
    for batch_size in (1, 7):
        observations = [space.sample() for _ in range(batch_size)]
        (outputs,) = model.run(
            None, {"observations": np.array([to_model_input(observation) for observation in observations])}
        )
        assert (outputs.dtype, outputs.shape) == (np.float32, (batch_size, 3)) and outputs.any()
        is_stochastic = policy.batch_policy.output_names == ("logits",)
        if is_stochastic:
            outputs = np.exp(outputs) / np.exp(outputs).sum(1, keepdims=True)
        expected = map(policy.probabilities if is_stochastic else policy.q_values, observations)
        np.testing.assert_allclose(outputs, list(expected), atol=1e-5)


def test_export_without_onnx_names_the_extra(tmp_path, monkeypatch):
    matinee.train(Bandit, out=tmp_path, **QUICK)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(matinee.InputError, match=r'pip install "\.\[onnx\]"'):
        matinee.export(tmp_path, tmp_path / "model.onnx")
