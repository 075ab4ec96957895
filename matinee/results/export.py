"""Write a policy's network as ONNX."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from matinee.errors import InputError, import_extra
from matinee.policy.batch_policy import BatchPolicy
from matinee.policy.graphs import as_tuple
from matinee.results.output import write_atomically
from matinee.spaces import Spaces

OPSET = 18


class ExportedNetwork(nn.Module):
    """`Spaces.encode` and the network, in one graph."""

    def __init__(self, policy: BatchPolicy) -> None:
        super().__init__()
        self.network, self._shape = policy.network, policy.spaces.shape

    def forward(self, observations: Tensor, state: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = as_tuple(self.network(observations.reshape(observations.shape[0], *self._shape), *state))
        return tuple(output.float() if output.is_floating_point() else output for output in outputs)


def _create_example_batch(spaces: Spaces) -> np.ndarray:
    """Of two rows, since torch would treat a batch size of 1 as a constant."""
    first = spaces.parts[0]
    if not first.path:
        return np.zeros((2, *first.shape), first.dtype)
    return np.zeros((2, *spaces.shape), "int64" if all(part.classes for part in spaces.parts) else "float32")


def write_onnx(policy: BatchPolicy, path: Path, metadata: dict[str, str]) -> None:
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    state = [torch.from_numpy(policy.create_state(2)[name]) for name in policy.state_inputs]
    # The exporter lists the optional packages that it lacks, and warns of its own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with write_atomically(path) as partial, warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                ExportedNetwork(policy).eval(),
                (torch.from_numpy(_create_example_batch(policy.spaces)), state),
                input_names=["observations", *policy.state_inputs],
                output_names=policy.output_names,
                dynamic_shapes=({0: "batch"}, [{0: "batch"}] * len(state)),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise InputError(f"torch cannot export this network: {error.__cause__ or error}") from None
        assert program is not None
        program.model.metadata_props.update(metadata, action_start=str(policy.spaces.action_start))
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        partial.write_bytes(program.model_proto.SerializeToString())
