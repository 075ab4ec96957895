"""The actor: steps its environments with the newest weights, and appends segments to the store."""

import math
import time
import uuid
from collections.abc import Sequence

import numpy as np

from matinee.actors.scores import ScoreWindow
from matinee.actors.segment_writer import SegmentWriter, count_groups
from matinee.actors.shards import PipelinedShard, Shard
from matinee.actors.vector_envs import VectorEnv
from matinee.config import Config
from matinee.errors import RunError
from matinee.metrics import average_metrics, check_metric_names
from matinee.policy.batch_policy import BatchPolicy, Progress
from matinee.replay.rate_limiter import Backlog
from matinee.replay.segment import MAX_DECODED_BYTES, MAX_SEGMENT_BYTES, Layout, encode_segment
from matinee.replay.spec import DataSpec, Transitions
from matinee.replay.store import NO_WEIGHTS, WEIGHTS_BYTES_PER_SECOND, EpisodeReport, Status, Store

MAX_FETCH_TIME_FRACTION = 0.1
"""Of an off-policy actor's time, for loading weights."""
MAX_SEGMENT_SECONDS = 2.0
"""With a slow environment, a shorter segment is sent after this long."""
MAX_EPISODE_STEPS = 100_000


class Actor:
    def __init__(
        self,
        config: Config,
        data_spec: DataSpec,
        layout: Layout,
        vector_envs: Sequence[VectorEnv],
        policy: BatchPolicy,
        store: Store,
        index: int = 0,
    ) -> None:
        """Several `vector_envs` are pipelined, and must be of type `AleVectorEnv`."""
        self._config, self._data_spec, self._layout = config, data_spec, layout
        self._policy, self._store, self._index = policy, store, index
        self._writer_id, self.segments_sent = uuid.uuid4().hex, 0
        self._shards = [self._create_shard(envs, is_pipelined=len(vector_envs) > 1) for envs in vector_envs]
        self._scores, self._has_reported_scores = ScoreWindow(config.lanes), False
        self._status = Status()
        """At the start of the current segment."""
        self._backlog = Backlog(config.max_lag)
        self._unsent: tuple[bytes, int, EpisodeReport] | None = None
        self._version, self._fetched_at, self._fetch_seconds = NO_WEIGHTS, -math.inf, 0.0
        self._segment_rows = 0
        """Steps of each environment in the current segment; 0 between segments."""
        self._active: np.ndarray | None = None
        """In a round of whole episodes, the environments whose episode has not ended."""
        self._send_deadline = math.inf

    def _create_shard(self, envs: VectorEnv, is_pipelined: bool) -> Shard:
        env_count = len(envs.current.observations)
        rows_per_cut = self._config.segment_steps * self._config.lanes // env_count
        # An on-policy update needs the newest steps of all environments.
        group_count = count_groups(self._layout, env_count, rows_per_cut) if self._data_spec.replay else 1
        return (PipelinedShard if is_pipelined else Shard)(self._layout, envs, self._policy, group_count)

    def step(self) -> bool:
        """Step each environment once, or send a segment. False if the actor must wait."""
        if self._unsent:
            self._backlog.add(self._store.append(self._writer_id, self.segments_sent, *self._unsent))
            self._unsent, self.segments_sent = None, self.segments_sent + 1
        elif self._segment_rows or self._begin_segment():
            self._step_environments()
        else:
            return False
        return True

    def collect_metrics(self) -> dict[str, float]:
        metrics = average_metrics([self._policy.collect_metrics(shard.state) for shard in self._shards])
        check_metric_names(metrics)
        return metrics | {"segments": self.segments_sent}

    def close(self) -> None:
        for shard in self._shards:
            shard.envs.close()

    def _begin_segment(self) -> bool:
        config, status = self._config, self._store.get_status()
        self._status = status
        if status.steps >= status.limit or not self._backlog.allows_segment(status.consumed_steps, status.steps):
            return False
        self._fetch_weights(status)
        if self._version != NO_WEIGHTS:
            self._update_exploration(status)
        elif not self._data_spec.replay:
            return False  # Only a replay's warm-up is played without the learner's weights.
        if self._data_spec.whole_episodes:
            self._segment_rows, self._active = MAX_EPISODE_STEPS, np.ones(config.lanes, bool)
        else:
            self._segment_rows = min(config.segment_steps, math.ceil((status.limit - status.steps) / config.lanes))
            self._send_deadline = math.inf if config.serial else time.monotonic() + MAX_SEGMENT_SECONDS
        return True

    def _update_exploration(self, status: Status) -> None:
        first, env_count = self._index * self._config.lanes, max(status.actors, self._index + 1) * self._config.lanes
        for shard in self._shards:
            progress = Progress(status.steps, first + np.arange(shard.env_count), env_count)
            self._policy.update_exploration(shard.state, progress)
            first += shard.env_count

    def _fetch_weights(self, status: Status) -> None:
        interval = max(
            (status.actors - 1) * status.weights_bytes / WEIGHTS_BYTES_PER_SECOND,
            0 if self._config.serial else self._fetch_seconds / MAX_FETCH_TIME_FRACTION,
        )
        is_due = not self._data_spec.replay or time.monotonic() - self._fetched_at >= interval
        if is_due and status.version not in (self._version, NO_WEIGHTS):
            start = time.thread_time()
            self._version, weights = self._store.get_weights()
            self._policy.network.load_bytes(weights)
            self._fetched_at, self._fetch_seconds = time.monotonic(), time.thread_time() - start

    def _step_environments(self) -> None:
        steps = [shard.step(self._version, self._active) for shard in self._shards]
        row_count = min(len(shard.writer) for shard in self._shards) - self._data_spec.item.lookahead
        if self._active is not None and (step := steps[0]):
            self._active = self._active.copy()
            self._active[step.finished] = False
            self._end_round_if_finished(row_count)
        elif row_count >= self._segment_rows or (row_count > 0 and time.monotonic() > self._send_deadline):
            self._cut_segment()

    def _end_round_if_finished(self, row_count: int) -> None:
        """Every environment finishes its one episode, because keeping the first to end would favour short ones."""
        assert self._active is not None
        frame_bytes = row_count * self._config.lanes * self._layout.frame_bytes
        if not self._active.any():
            self._cut_segment()
            (shard,) = self._shards
            shard.writer = SegmentWriter(self._layout, shard.envs.current)
            self._policy.reset_state(shard.state, np.arange(shard.env_count))  # It advanced in paused environments.
        elif row_count >= MAX_EPISODE_STEPS or frame_bytes > MAX_DECODED_BYTES * 0.9:
            raise RunError(
                f"an episode has not ended after {row_count:,} steps: truncate returns with --horizon, use fewer"
                " --lanes, or give the environment a time limit"
            )

    def _cut_segment(self) -> None:
        item, shard_index = self._data_spec.item, self.segments_sent % len(self._shards)
        writer, first_env = self._shards[shard_index].writer, shard_index * self._shards[0].env_count
        segment, episodes = writer.cut_segment(len(writer) - item.lookahead, isinstance(item, Transitions))
        data = encode_segment(segment, self._layout)
        if len(data) > MAX_SEGMENT_BYTES or segment.frame_count * self._layout.frame_bytes > MAX_DECODED_BYTES:
            raise RunError(f"a segment of {segment.steps:,} steps is too large: lower --lanes or --segment-steps")
        self._scores.add((first_env + index, episode) for index, episode in episodes)
        self._unsent = data, segment.steps, self._report_episodes(len(episodes), segment.steps)
        self._segment_rows = 0

    def _report_episodes(self, count: int, steps: int) -> EpisodeReport:
        # The longer a round of episodes, the likelier it is the one that crosses the limit.
        is_biased = self._data_spec.whole_episodes and self._status.steps + steps > self._status.limit
        if not count or (is_biased and self._has_reported_scores):
            return EpisodeReport(count)
        self._has_reported_scores = True
        return EpisodeReport(count, self._index, self._scores.get_episodes(self._status.actors))
