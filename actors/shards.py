"""A shard is one vector environment of an actor, with its policy state and its segment writer."""

import numpy as np

from matinee.actors.segment_writer import SegmentWriter
from matinee.actors.vector_envs import AleVectorEnv, StepResult, VectorEnv
from matinee.policy.batch_policy import BatchPolicy, Selection
from matinee.replay.segment import Layout


class Shard:
    """Alternates inference and emulation."""

    def __init__(self, layout: Layout, envs: VectorEnv, policy: BatchPolicy, group_count: int) -> None:
        self.envs, self._policy, self.env_count = envs, policy, len(envs.current.observations)
        self.writer = SegmentWriter(layout, envs.current, group_count)
        self.state = policy.create_state(self.env_count)

    def _reset_finished(self, step: StepResult) -> None:
        if len(step.finished):
            self._policy.reset_state(self.state, step.finished)

    def step(self, version: int, active: np.ndarray | None = None) -> StepResult | None:
        """Act with the weights of this `version`, and return the step that was recorded."""
        selection = self._policy.act(*self.envs.current, self.state)
        step = self.envs.step(selection.actions, active)
        self._reset_finished(step)
        self.writer.add_step(selection, version, step, self.envs.current, active)
        return step


class PipelinedShard(Shard):
    """Returns while ALE's threads emulate, so that the other shard's inference and the encoding overlap with them."""

    envs: AleVectorEnv
    _pending: tuple[Selection, int] | None = None
    """The actions being emulated, and their weights' version."""

    def step(self, version: int, active: np.ndarray | None = None) -> StepResult | None:
        previous, step = self._pending, None
        if previous:
            self._reset_finished(step := self.envs.receive())
        self._pending = self._policy.act(*self.envs.current, self.state), version
        self.envs.send(self._pending[0].actions)
        if previous and step:
            self.writer.add_step(*previous, step, self.envs.current)
        return step
