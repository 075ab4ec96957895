"""CUDA graphs emulated on the CPU: a replay runs the same operators on the same memory, and no Python of the update."""

import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from matinee.learner import datasets
from matinee.learner.cuda_graph import CapturedUpdate
from matinee.learner.devices import DeviceArrays
from matinee.learner.prefetch import Prefetcher
from matinee.replay.arrays import Arrays
from matinee.replay.batches import map_columns


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in operator.tags or operator is torch.ops.aten.nonzero.default:
            raise RuntimeError(f"{operator} synchronizes with the device")
        if operator.namespace != "aten" or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        values = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(values[argument.name])]
        result = operator(*args, **kwargs)
        self.calls.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result


class RecordedGraphs:
    def __init__(self):
        self.captures = 0

    def warm_up(self, update):
        return update()

    def capture(self, update):
        self.captures += 1
        recorder = OperatorRecorder()
        try:
            with torch.random.fork_rng(devices=[]), recorder:
                outputs = update()
        finally:  # A capture computes nothing.
            for tensor, original in reversed(recorder.overwritten):
                tensor.copy_(original)

        def replay():
            for operator, args, kwargs, result in recorder.calls:
                for static, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if static is not None and static.data_ptr() != new.data_ptr():
                        static.copy_(new)
            return outputs

        return replay


class NoGraphs(RecordedGraphs):
    def capture(self, update):
        return update


class HostTensors(TorchDispatchMode):
    """Records each operator that accesses an array on the host, which a graph would read only once."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.device.type == "cpu" and tensor.ndim for tensor in tensors):
            self.operators.append(operator)
        return result


class CopyingPrefetcher(Prefetcher):
    """Like a GPU's, its tensors share no memory with the host's batch, which the thread reads to set priorities."""

    def sample(self):
        return map_columns(torch.clone, super().sample())


def open_gpu_dataset(data_spec, store, algorithm, is_on_device):
    """A `ReplayDataset` with the prefetcher and the reader that it has on a GPU, whatever the algorithm's device."""

    def create_prefetcher(sampler, batch_size, _device):
        return CopyingPrefetcher(sampler, batch_size, algorithm.device)

    arrays = DeviceArrays(algorithm.device) if is_on_device else Arrays(0)
    dataset = datasets.ReplayDataset(data_spec.replay, data_spec.item, store, algorithm, arrays)
    with (
        mock.patch.object(dataset, "_algorithm", SimpleNamespace(device=torch.device("cuda"))),
        mock.patch.object(datasets, "Prefetcher", create_prefetcher),
    ):
        dataset.start(0, {})
    return dataset


def get_captured_update(update):
    """The `CapturedUpdate` in a result of `create_update`."""
    if isinstance(update, CapturedUpdate):
        return update
    return inspect.getclosurevars(update).nonlocals["run_update"].captured
