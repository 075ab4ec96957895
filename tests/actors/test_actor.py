from dataclasses import replace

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

from matinee.actors import actor as actor_module
from matinee.actors.environments import Environment
from matinee.actors.vector_envs import create_env_seeds
from matinee.errors import RunError
from matinee.replay.batches import get_transitions, map_columns
from matinee.replay.reader import SegmentReader
from matinee.replay.store import StoreUnavailable


def read_transitions(store):
    layout = store.get_layout()
    batches = [get_transitions(decoded, layout) for decoded in SegmentReader(store, layout).read()]
    return map_columns(lambda *columns: np.concatenate(columns), *batches)


def create_weights_preferring(action, job):
    network = job.build_network()
    with torch.no_grad():
        network.head.weight.zero_()
        network.head.bias[1 + action] = 10
    return network.to_bytes()


def test_environment_seeds_are_distinct_across_generations_and_evaluation():
    seeds = [
        create_env_seeds(7, generation, 1024, evaluation) for generation in range(50) for evaluation in (False, True)
    ]
    assert len(np.unique(seeds)) == 100 * 1024
    assert np.min(seeds) >= 0 and np.max(seeds) < 2**31


def test_runs_with_neighbouring_seeds_share_no_environment_seed():
    assert (
        len(np.unique([create_env_seeds(seed, generation, 16) for seed in range(20) for generation in range(4)]))
        == 1280
    )


def test_environments_explore_differently_and_one_seed_reproduces_the_actions():
    def collect_actions(generation):
        job = create_counting_job(segment_steps=30)
        store = open_store(job)
        play_segments(job.build_actor(store, 0, generation), 1)
        return {tuple(actions) for actions in read_transitions(store).actions.reshape(3, 30).tolist()}

    assert len(collect_actions(0) | collect_actions(1)) == 6
    assert collect_actions(1) == collect_actions(1)


@pytest.mark.parametrize(
    "actor_count, env_count, exponents", [(1, 1, [1]), (2, 1, [1, 8]), (8, 1, range(1, 9)), (2, 4, range(1, 9))]
)
def test_the_ladder_spans_all_environments_of_all_actors(actor_count, env_count, exponents):
    job = create_counting_job(exploration="ladder", lanes=env_count)
    store, epsilons = open_store(job, actors=actor_count), []
    store.set(create_weights_preferring(0, job), version=1)
    for index in range(actor_count):
        play_segments(actor := job.build_actor(store, index, index), 1)
        epsilons.extend(actor._shards[0].state["epsilon"])
    assert epsilons == pytest.approx([0.4**exponent for exponent in exponents])


def test_each_environment_explores_with_its_ladder_epsilon():
    job = create_counting_job(exploration="ladder", lanes=2, segment_steps=1000, capacity=2000)
    store = open_store(job)
    store.set(create_weights_preferring(2, job), version=1)
    play_segments(job.build_actor(store, 0, 0), 1)
    assert (read_transitions(store).actions.reshape(2, -1) != 2).mean(1) == pytest.approx([0.4 * 3 / 4, 0], abs=0.04)


def test_the_next_segment_uses_new_weights_and_records_their_version():
    job = create_counting_job(n_step=1, epsilon_start=0, epsilon_end=0)
    store = open_store(job)
    actor = job.build_actor(store, 0, 0)
    for version, action in enumerate([3, 0, 2], 1):
        store.set(create_weights_preferring(action, job), version=version)
        play_segments(actor, 1)
    segments = [decoded.segment for decoded in SegmentReader(store, job.layout).read()]
    assert [(segment.version, set(segment.actions)) for segment in segments] == [(1, {3}), (2, {0}), (3, {2})]


@pytest.mark.parametrize("actor_count, fetch_count", [(1, 5), (10**12, 1)])
def test_the_interval_between_weight_fetches_grows_with_the_actor_count(actor_count, fetch_count):
    job = create_counting_job(n_step=1)
    store = open_store(job, actors=actor_count)
    actor = job.build_actor(store, 0, 0)
    for version in range(5):
        store.set(create_weights_preferring(0, job), version=version)
        play_segments(actor, 1)
    assert len({decoded.segment.version for decoded in SegmentReader(store, job.layout).read()}) == fetch_count


@pytest.mark.parametrize("is_appended", [False, True], ids=["the request was lost", "the reply was lost"])
def test_a_failed_write_is_retried_and_stored_once(monkeypatch, is_appended):
    job = create_counting_job()
    store = open_store(job)
    actor, append = job.build_actor(store, 0, 0), store.append

    def fail_append(*arguments):
        if is_appended:
            append(*arguments)
        raise StoreUnavailable

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(store, "append", fail_append)
        play_segments(actor, 1)
    play_segments(actor, 2)
    assert store.get_status().steps == 30
    assert_complete_and_ordered(map(State.decode, read_transitions(store).observations))


@pytest.mark.parametrize("max_lag", [0, 2])
def test_an_actor_waits_once_it_is_max_lag_segments_ahead(max_lag):
    job = create_counting_job(max_lag=max_lag)
    store = open_store(job, consumed_steps=0)
    actor = job.build_actor(store, 0, 0)
    play_segments(actor, max_lag + 1)
    assert not actor.step()
    store.set(consumed_steps=15)
    play_segments(actor, 1)
    assert not actor.step()


def test_an_actor_stops_within_a_step_of_each_environment_past_the_limit():
    job = create_counting_job()
    store = open_store(job, limit=20)
    actor = job.build_actor(store, 0, 0)
    while actor.step():
        pass
    assert store.get_status().steps == 21


def test_a_slow_environment_sends_short_segments_that_hold_every_step(monkeypatch):
    monkeypatch.setattr(actor_module, "MAX_SEGMENT_SECONDS", -1)
    job = create_counting_job(serial=False)
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 20)
    assert store.get_status().steps == 20 * 3
    assert_complete_and_ordered(map(State.decode, read_transitions(store).observations))


def test_scores_are_those_of_whole_episodes_each_reported_once():
    job = create_counting_job(lanes=1, n_step=1, segment_steps=3)
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 20)
    final_states = [
        state for state in map(State.decode, read_transitions(store).next_observations) if state.step == state.length
    ]
    scores = [(sum(final.rewind(age).reward for age in range(final.step)), final.step) for final in final_states]
    assert store.get_recent_episodes() == scores and len(scores) > 5


class EndlessEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(4)

    def __init__(self, reward=0.0, observation=0.0):
        self._reward, self._observation = reward, observation

    def reset(self, *, seed=None, options=None):
        return np.zeros(4), {}

    def step(self, action):
        return np.full(4, self._observation), self._reward, False, False, {}


def build_endless_actor(kwargs, **settings):
    job = replace(create_counting_job(**settings), environment=Environment("EndlessEnv", kwargs, factory=EndlessEnv))
    store = open_store(job)
    store.set(create_weights_preferring(0, job), version=0)
    return job.build_actor(store, 0, 0)


def test_an_endless_episode_does_not_fill_the_actors_memory():
    actor = build_endless_actor({})
    play_segments(actor, 50)
    assert actor._shards[0].writer._frames.counts.tolist() == [3, 3, 3]


def test_an_endless_episode_stops_a_run_that_needs_whole_episodes(monkeypatch):
    monkeypatch.setattr(actor_module, "MAX_EPISODE_STEPS", 50)
    with pytest.raises(RunError, match="has not ended after 50 steps"):
        play_segments(build_endless_actor({}, algo="reinforce"), 1)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
@pytest.mark.parametrize("kwargs", [{"reward": np.nan}, {"reward": 1e300}, {"observation": np.inf}])
def test_a_non_finite_reward_or_observation_raises_a_run_error(kwargs):
    with pytest.raises(RunError, match="NaN or infinite"):
        play_segments(build_endless_actor(kwargs), 1)


@pytest.mark.parametrize("masked", [False, True])
def test_short_segments_of_many_environments_hold_each_step_once_and_repeat_few_frames(masked):
    job = create_counting_job(stacked=True, masked=masked, lanes=64, segment_steps=2, capacity=10_000)
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 24)
    assert_complete_and_ordered(assert_true_transitions(read_transitions(store), 0.5, 3))
    for decoded in list(SegmentReader(store, job.layout).read())[16:]:
        # Each episode's end adds its final frame and the next one's stack, less the frame that it replaces.
        episode_frames = 4 * np.count_nonzero(decoded.segment.ends & 3)
        assert decoded.segment.steps == 64 * 2 and decoded.segment.frame_count - episode_frames < 1.2 * 64 * 2
