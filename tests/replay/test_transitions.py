"""From an environment, through an actor and a store, to batches: every row is a transition that occurred."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import gymnasium
import numpy as np
import pytest
import torch
from counting_env import (
    State,
    assert_complete_and_ordered,
    assert_true_transitions,
    create_counting_job,
    open_store,
    play_segments,
)
from user_agents import MemoryAgent, MemoryPolicy

from matinee.actors.environments import Environment
from matinee.learner.devices import DeviceArrays
from matinee.replay import ArraySpec
from matinee.replay import sampler as sampler_module
from matinee.replay.arrays import Arrays
from matinee.replay.batches import get_trajectories, get_transitions, map_columns
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler
from matinee.replay.segment import End
from matinee.replay.storage import CompressedStepStorage


@pytest.fixture(params=["decoded", "compressed", "tensors"])
def open_sampler(request, monkeypatch):
    monkeypatch.setattr(sampler_module, "is_kept_decoded", lambda layout: request.param != "compressed")

    def create_sampler(store, alpha=None):
        torch.manual_seed(0)
        arrays = DeviceArrays(torch.device("cpu")) if request.param == "tensors" else Arrays(0)
        sampler = Sampler(SegmentReader(store, store.get_layout()), arrays, alpha)
        assert isinstance(sampler.storage, CompressedStepStorage) == (request.param == "compressed")
        sampler.refresh()
        return sampler

    return create_sampler


def read_rows(store, get_rows):
    layout = store.get_layout()
    batches = [get_rows(decoded, layout) for decoded in SegmentReader(store, layout).read()]
    return map_columns(lambda *columns: np.concatenate(columns), *batches)


@pytest.mark.parametrize("alpha", [None, 0.5], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
def test_rows_are_correct_across_segment_boundaries_evictions_and_restarts(store, open_sampler, alpha, stacked):
    job = create_counting_job(stacked, masked=True, capacity=37)
    sampler = open_sampler(open_store(job, store), alpha)
    for generation in range(2):
        actors = [job.build_actor(store, index, 2 * generation + index) for index in range(2)]
        for actor in actors * 3:
            play_segments(actor, 1)
            sampler.refresh()
            batch = sampler.sample(40)
            assert_true_transitions(batch, gamma=0.5, n_step=3)
            steps = store.get_status().steps
            assert steps - 37 <= batch.ids.min() <= batch.ids.max() < steps
            sampler.update_priorities(batch, batch.rewards)
    assert sampler.reader.skipped_count == 0


@pytest.mark.parametrize("n_step, segment_steps", [(1, 1), (5, 1), (2, 7), (12, 3), (3, 40)])
def test_rows_are_correct_for_any_length_of_return_and_segment(open_sampler, n_step, segment_steps):
    job = create_counting_job(stacked=True, n_step=n_step, segment_steps=segment_steps, capacity=23)
    store = open_store(job)
    sampler, actor = open_sampler(store), job.build_actor(store, 0, 0)
    for _ in range(max(3, 30 // segment_steps)):
        play_segments(actor, 1)
        sampler.refresh()
        assert_true_transitions(sampler.sample(20), 0.5, n_step)


def test_a_late_reader_samples_each_of_the_newest_transitions_equally_often(store, open_sampler):
    job = create_counting_job(capacity=40)
    play_segments(job.build_actor(open_store(job, store), 0, 0), 10)
    counts = Counter(open_sampler(store).sample(20_000).ids.tolist())
    assert sorted(counts) == list(range(110, 150))
    assert all(abs(count - 500) < 100 for count in counts.values())


def test_an_empty_replay_refuses_to_sample(open_sampler):
    with pytest.raises(LookupError, match="no transition"):
        open_sampler(open_store(create_counting_job())).sample(1)


def test_frames_are_evicted_with_their_transitions():
    job = create_counting_job(stacked=True, capacity=30)
    store = open_store(job)
    actor, sampler = job.build_actor(store, 0, 0), Sampler(SegmentReader(store, job.layout))
    for _ in range(40):
        play_segments(actor, 1)
        sampler.refresh()
    # Three segments of 3 environments of 7 steps, each of which could end an episode and add 5 frames.
    assert len(sampler.storage.columns["frames"]) <= 1.15 * 3 * 3 * 7 * 5


class DoublingEnv(gymnasium.Env):
    """Rewards 1, 2, 4 and 8, and then the episode ends."""

    observation_space, action_space = gymnasium.spaces.Box(0, 4, (4,)), gymnasium.spaces.Discrete(4)

    def __init__(self, terminates):
        self._terminates = terminates

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return np.zeros(4), {}

    def step(self, action):
        self._step += 1
        is_finished = self._step == 4
        return (
            np.full(4, self._step),
            2 ** (self._step - 1),
            is_finished and self._terminates,
            is_finished and not self._terminates,
            {},
        )


@pytest.mark.parametrize("terminates, discounts", [(False, [0.125, 0.125, 0.25, 0.5]), (True, [0.125, 0, 0, 0])])
def test_three_step_returns_stop_at_the_episodes_end(store, open_sampler, terminates, discounts):
    job = replace(
        create_counting_job(segment_steps=3),
        environment=Environment("DoublingEnv", {"terminates": terminates}, factory=DoublingEnv),
    )
    play_segments(job.build_actor(open_store(job, store), 0, 0), 4)
    batch = open_sampler(store).sample(200)
    columns = batch.observations[:, 0], batch.rewards, batch.next_observations[:, 0], batch.discounts
    rows = set(zip(*(column.tolist() for column in columns), strict=True))
    assert rows == set(zip([0, 1, 2, 3], [3, 6, 8, 8], [3, 4, 4, 4], discounts, strict=True))


def test_clipping_applies_to_each_reward_and_not_to_the_score(store):
    job = create_counting_job(clip_rewards=True, lanes=1, segment_steps=4)
    job = replace(job, environment=Environment("DoublingEnv", {"terminates": True}, factory=DoublingEnv))
    play_segments(job.build_actor(open_store(job, store), 0, 0), 1)
    (decoded,) = SegmentReader(store, job.layout).read()
    assert get_transitions(decoded, job.layout).rewards.tolist() == [1.75, 1.75, 1.5, 1]
    assert store.get_recent_episodes() == [(15, 4)]


@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
@pytest.mark.parametrize("n_step", [1, 3])
def test_ordered_transitions_hold_each_step_once(store, stacked, n_step):
    job = create_counting_job(stacked, masked=True, n_step=n_step, capacity=1000)
    play_segments(job.build_actor(open_store(job, store), 0, 0), 8)
    batch = read_rows(store, get_transitions)
    states = assert_true_transitions(batch, 0.5, n_step)
    assert len(states) == 8 * 15
    assert_complete_and_ordered(states)


@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
@pytest.mark.parametrize("n_step, segment_steps", [(1, 1), (1, 5), (3, 5), (12, 3)])
def test_is_last_marks_episode_ends_and_each_environments_last_row_in_a_segment(stacked, n_step, segment_steps):
    job = create_counting_job(stacked, n_step=n_step, segment_steps=segment_steps, capacity=1000)
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 60 // segment_steps)
    batch = read_rows(store, get_transitions)
    next_states = [
        State.decode(row).advance(action) for row, action in zip(batch.observations, batch.actions, strict=True)
    ]
    is_boundary = np.arange(3 * 60) % segment_steps == segment_steps - 1
    is_final = np.array([state.step == state.length for state in next_states])
    assert batch.is_last.tolist() == (is_final | is_boundary).tolist()
    if segment_steps > 1:
        # Terminations, truncations and boundaries each occur alone.
        assert {state.is_terminal for state in compress(next_states, is_final & ~is_boundary)} == {False, True}
        assert (is_boundary & ~is_final).any()


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("cut_at_lives", "last_rows"), [(False, [3, 7, 9]), (True, [1, 3, 5, 7, 9])])
def test_is_last_marks_a_lost_life_only_under_cut_at_lives(n_step, cut_at_lives, last_rows):
    job = create_counting_job(lanes=1, segment_steps=10, n_step=n_step, cut_at_lives=cut_at_lives)
    job = replace(job, environment=Environment("DoublingEnv", {"terminates": True}, factory=DoublingEnv))
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 1)
    (decoded,) = SegmentReader(store, job.layout).read()
    ends = decoded.segment.ends.copy()
    ends[[1, 5]] |= int(End.LIFE_LOST)
    batch = get_transitions(decoded._replace(segment=replace(decoded.segment, ends=ends)), job.layout)
    assert np.flatnonzero(batch.is_last).tolist() == last_rows


class TaggingPolicy(MemoryPolicy):
    """Adds an extra that is unique to each step: the state that it observed."""

    def select_actions(self, observations, masks, state):
        selection = super().select_actions(observations, masks, state)
        return selection._replace(extras=selection.extras | {"tags": np.array(list(map(State.decode, observations)))})


class TaggingAgent(MemoryAgent):
    def get_data_spec(self, settings, task):
        data_spec = super().get_data_spec(settings, task)
        return replace(data_spec, extras=data_spec.extras | {"tags": ArraySpec((4,), "int64")})

    def build_policy(self, network, settings, *, evaluation):
        return TaggingPolicy(network)


def create_tagging_job(stacked, **settings):
    return replace(create_counting_job(stacked, algo="user_agents:MemoryAgent", **settings), agent=TaggingAgent())


def assert_aligned_extras(batch):
    states = assert_true_transitions(batch, gamma=0.5, n_step=3)
    assert batch.extras["tags"].tolist() == [list(state) for state in states]
    assert batch.extras["memory"].tolist() == [[state.step, 2 * state.step] for state in states]


@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
def test_sampled_extras_stay_aligned_with_their_steps_through_eviction_and_ring_growth(open_sampler, stacked):
    job = create_tagging_job(stacked, capacity=37)
    store = open_store(job)
    sampler, allocation_counts = open_sampler(store), []
    # Shorter segments repeat more frames, so the rings grow again after they have wrapped around.
    for generation, (env_count, segment_steps, segment_count) in enumerate([(3, 6, 10), (1, 1, 40)]):
        actor = job.override(segment_steps=segment_steps, lanes=env_count).build_actor(store, 0, generation)
        for _ in range(segment_count):
            play_segments(actor, 1)
            sampler.refresh()
            assert_aligned_extras(sampler.sample(20))
        allocation_counts.append(sampler.storage.allocation_count)
    assert allocation_counts[1] > allocation_counts[0] and sampler.reader.skipped_count == 0


@pytest.mark.parametrize("env_count, segment_steps", [(3, 5), (16, 2)], ids=["one group", "four groups"])
def test_ordered_extras_stay_aligned_with_their_steps(store, env_count, segment_steps):
    job = create_tagging_job(True, lanes=env_count, segment_steps=segment_steps, capacity=1000)
    play_segments(job.build_actor(open_store(job, store), 0, 0), 8)
    assert_aligned_extras(read_rows(store, get_transitions))


def play_trajectories(job, store, segment_count):
    open_store(job, store, consumed_steps=0).set(job.build_network().to_bytes(), version=0)
    play_segments(job.build_actor(store, 0, 0), segment_count)
    rows = read_rows(store, get_trajectories)
    states = [State.decode(observation) for observation in rows.observations]
    assert_complete_and_ordered(states)
    for state, observation, mask in zip(states, rows.observations, rows.masks, strict=True):
        assert (observation == state.encode(observation.ndim > 1)).all() and (mask == state.mask).all()
    # A new policy is uniform is_finished the three allowed actions.
    assert rows.log_probs == pytest.approx(np.log(1 / 3))
    return rows, states


@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
def test_a_round_holds_one_whole_episode_of_each_environment(store, stacked):
    job = create_counting_job(stacked, masked=True, algo="reinforce", horizon=0, max_lag=10)
    rows, states = play_trajectories(job, store, 4)
    assert sum(state.step + 1 == state.length for state in states) == store.get_status().episodes == 4 * 3
    assert rows.times.tolist() == [state.step for state in states]
    expected = 0
    for state, action, actual in reversed(list(zip(states, rows.actions, rows.returns, strict=True))):
        expected = state.advance(action).reward + (0 if state.step + 1 == state.length else 0.5 * expected)
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("stacked", [False, True], ids=["vectors", "stacks"])
def test_truncated_returns_extend_horizon_steps_past_their_segment(store, stacked):
    job = create_counting_job(stacked, masked=True, algo="reinforce", horizon=2, segment_steps=3, lanes=1, max_lag=20)
    rows, states = play_trajectories(job, store, 12)
    rewards = [state.advance(action).reward for state, action in zip(states, rows.actions, strict=True)]
    for index, state in enumerate(states[:-3]):
        stop = min(index + state.length - state.step, index // 3 * 3 + 3 + 2)
        assert rows.returns[index] == pytest.approx(sum(0.5**k * r for k, r in enumerate(rewards[index:stop])))
