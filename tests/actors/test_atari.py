"""The real emulator, through an actor and Redis."""

import uuid
from contextlib import closing

import ale_py
import gymnasium
import numpy as np
import pytest
import redis
import torch
from ale_py import roms
from counting_env import open_store, play_segments
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from results.toys import QUICK

import matinee
from matinee.actors.environments import Environment, describe_environment, find_environment
from matinee.actors.vector_envs import GymVectorEnv, open_vector_env
from matinee.agents import load_agent
from matinee.learner.devices import DeviceArrays
from matinee.replay import sampler as sampler_module
from matinee.replay.batches import get_trajectories, get_transitions, map_columns
from matinee.replay.reader import SegmentReader
from matinee.replay.redis_store import RedisStore
from matinee.replay.sampler import Sampler
from matinee.replay.segment import End
from matinee.run import job as job_module
from matinee.run.job import Job
from matinee.run.preflight.resolution import Machine, resolve_config


def create_atari_job(name, kwargs, **settings):
    environment = find_environment(name, kwargs)
    agent = load_agent(settings.get("algo", "dqn"))
    config = agent.create_config(dict(network="small", hidden=8, lanes=1, capacity=2000, precision="fp32") | settings)
    spaces, task = describe_environment(environment)
    return Job(agent, config, environment, spaces, task=task)


def read_rows(store, get_rows):
    layout = store.get_layout()
    batches = [get_rows(decoded, layout) for decoded in SegmentReader(store, layout).read()]
    return map_columns(lambda *columns: np.concatenate(columns), *batches)


def fill_store(job, segment_count, store=None):
    store = open_store(job, store)
    with closing(job.build_actor(store, 0, 0)) as actor:
        play_segments(actor, segment_count)
    return store


def test_sampled_stacks_are_byte_for_byte_those_that_the_actor_observed(redis_url, monkeypatch):
    job = create_atari_job("ALE/Pong-v5", {"max_num_frames_per_episode": 130}, lanes=2, segment_steps=7, capacity=100)
    store = open_store(job, RedisStore(redis_url, uuid.uuid4().hex))
    actor, recorded_steps = job.build_actor(store, 0, 0), []
    games = actor._shards[0].envs._games
    send, receive, sent_actions = games.send, games.recv, []
    observations = actor._shards[0].envs.current.observations.copy()

    def receive_and_record():
        nonlocal observations
        send(actions := sent_actions.pop())
        current, _, terminated, truncated, info = result = receive()
        next_observations = [
            info["final_obs"][env_index] if is_finished else current[env_index]
            for env_index, is_finished in enumerate(terminated | truncated)
        ]
        recorded_steps.append(
            [(s.tobytes(), a, s2.tobytes()) for s, a, s2 in zip(observations, actions, next_observations, strict=True)]
        )
        observations = current.copy()
        return result

    monkeypatch.setattr(games, "send", sent_actions.append)
    monkeypatch.setattr(games, "recv", receive_and_record)
    samplers = [
        Sampler(SegmentReader(store, job.layout), arrays) for arrays in (None, DeviceArrays(torch.device("cpu")))
    ]
    monkeypatch.setattr(sampler_module, "is_kept_decoded", lambda layout: False)
    samplers.append(Sampler(SegmentReader(store, job.layout)))
    for _ in range(12):
        play_segments(actor, 1)
        for sampler in samplers:
            sampler.refresh()
            batch = sampler.sample(40)
            columns = map(np.asarray, (batch.ids, batch.observations, batch.actions, batch.next_observations))
            for step_id, s, a, s2 in zip(*columns, strict=True):
                # Steps are numbered segment by segment, and within a segment environment by environment.
                segment, env_index, row = np.unravel_index(step_id, (12, 2, 7))
                assert (s.tobytes(), a, s2.tobytes()) == recorded_steps[7 * segment + row][env_index]
    assert store.get_status().episodes >= 4
    actor.close()
    store.delete()


@pytest.mark.parametrize("name", ["FreewayNoFrameskip-v4", "ALE/Freeway-v5"])
def test_a_step_is_four_frames_and_the_frame_limit_is_not_terminal(name):
    job = create_atari_job(name, {"max_num_frames_per_episode": 120, "noop_max": 0}, gamma=0.5)
    store = fill_store(job, 1)
    assert [episode.steps for episode in store.get_recent_episodes()] == [30]
    (decoded,) = SegmentReader(store, job.layout).read()
    assert set(get_transitions(decoded, job.layout).discounts) == {0.5}


def test_a_lost_life_cuts_the_return_but_the_game_and_its_raw_score_continue():
    job = create_atari_job(
        "MsPacmanNoFrameskip-v4", {"noop_max": 0}, clip_rewards=True, cut_at_lives=True, segment_steps=100
    )
    store = open_store(job)
    with closing(job.build_actor(store, 0, 0)) as actor:
        while not store.get_status().episodes:
            play_segments(actor, 1)
    rows = read_rows(store, get_transitions)

    emulator = ale_py.ALEInterface()
    emulator.setFloat("repeat_action_probability", 0)
    emulator.loadROM(roms.get_rom_path("ms_pacman"))
    emulator.reset_game()
    rewards, life_losses = [], []
    while not emulator.game_over():
        lives, action = emulator.lives(), emulator.getMinimalActionSet()[rows.actions[len(rewards)]]
        rewards.append(sum(emulator.act(action) for _ in range(4)))
        life_losses.append(emulator.lives() < lives)
    assert sum(life_losses) == 3 and max(rewards) >= 10
    assert store.get_recent_episodes() == [(sum(rewards), len(rewards))]
    assert rows.rewards[: len(rewards)].tolist() == np.sign(rewards).tolist()
    assert (rows.discounts[: len(rewards)] == 0).tolist() == life_losses
    expected_is_last = [is_lost or index % 100 == 99 for index, is_lost in enumerate(life_losses)]
    assert rows.is_last[: len(rewards)].tolist() == expected_is_last


def test_each_round_of_whole_episodes_starts_new_games():
    job = create_atari_job("ALE/Breakout-v5", {"max_num_frames_per_episode": 160}, algo="reinforce", lanes=3, max_lag=5)
    store = open_store(job, consumed_steps=0)
    store.set(job.build_network().to_bytes(), version=0)
    with closing(job.build_actor(store, 0, 0)) as actor:
        play_segments(actor, 3)
    rows = read_rows(store, get_trajectories)
    lengths = [episode.steps for episode in store.get_recent_episodes()]
    assert len(lengths) == (rows.times == 0).sum() == 9 and sum(lengths) == len(rows.times)
    assert (rows.observations[:, 0].any((1, 2)) == (rows.times >= 3)).all()


@pytest.fixture(scope="module")
def unpaused_games():
    """The job, the seeds, the actions [step, env], and each step's result and next observations."""
    job, seeds = create_atari_job("ALE/Breakout-v5", {"max_num_frames_per_episode": 200}), np.array([3, 4, 5])
    action_table = np.random.default_rng(0).integers(4, size=(80, 3))
    with closing(open_vector_env(job.environment, job.spaces, seeds, pausable=False)) as envs:
        return job, seeds, action_table, [(envs.step(actions), envs.current.observations) for actions in action_table]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_paused_environment_resumes_with_the_same_trajectory(unpaused_games, threads):
    job, seeds, action_table, expected_steps = unpaused_games
    step_counts, end_count = np.zeros(3, int), 0
    with closing(open_vector_env(job.environment, job.spaces, seeds, threads)) as envs:
        for active in np.random.default_rng(1).random((80, 3)) < 0.8:
            step = envs.step(action_table[step_counts, [0, 1, 2]], active)
            for env_index in np.flatnonzero(active):
                expected, observations = expected_steps[step_counts[env_index]]
                assert (step.rewards[env_index], step.ends[env_index]) == (
                    expected.rewards[env_index],
                    expected.ends[env_index],
                )
                assert (envs.current.observations[env_index] == observations[env_index]).all()
                if env_index in expected.finished:
                    end_count += 1
                    final = expected.final.observations[expected.finished == env_index]
                    assert np.array_equal(step.final.observations[step.finished == env_index], final)
            assert not step.rewards[~active].any() and not step.ends[~active].any()
            step_counts += active
    assert end_count >= 3


@pytest.mark.parametrize("game", ["Zaxxon", "Riverraid", "Enduro"])
def test_redis_holds_a_transition_of_a_visually_complex_game_in_a_kilobyte(redis_url, game):
    job = create_atari_job(f"ALE/{game}-v5", {}, n_step=5, lanes=2)
    store = fill_store(job, 12, RedisStore(redis_url, uuid.uuid4().hex))
    server = redis.Redis.from_url(redis_url)
    used_bytes = sum(server.memory_usage(key, samples=0) for key in server.keys(f"*{store.run}*"))
    assert used_bytes / store.get_status().held_steps <= 1000
    store.delete()


@pytest.mark.parametrize(
    ("name", "kwargs", "probability"),
    [
        ("PongNoFrameskip-v4", {}, 0),
        ("ALE/Pong-v5", {}, 0.25),
        ("ALE/Pong-v5", {"repeat_action_probability": 0}, 0),
        ("PongNoFrameskip-v4", {"repeat_action_probability": 0.1}, 0.1),
    ],
)
def test_the_task_has_the_sticky_action_probability(name, kwargs, probability):
    assert describe_environment(find_environment(name, kwargs))[1].sticky_actions == probability


def open_game(name, kwargs):
    job = create_atari_job(name, kwargs)
    return closing(open_vector_env(job.environment, job.spaces, np.arange(1), pausable=False))


@pytest.mark.parametrize("options", [{}, {"grayscale": False, "img_height": 40, "stack_num": 2, "frameskip": 3}])
def test_gymnasiums_path_gives_the_frames_rewards_and_lives_of_ales_vector_environment(options):
    """Mode 0 is Breakout's default, and only Gymnasium's path takes a mode."""
    kwargs, end_count = options | {"noop_max": 0}, 0
    with (
        open_game("BreakoutNoFrameskip-v4", kwargs) as ale_envs,
        open_game("BreakoutNoFrameskip-v4", kwargs | {"mode": 0}) as gym_envs,
    ):
        assert isinstance(gym_envs, GymVectorEnv) and not isinstance(ale_envs, GymVectorEnv)
        for actions in np.random.default_rng(0).integers(4, size=(100, 1)):
            expected, actual = ale_envs.step(actions), gym_envs.step(actions)
            assert (actual.rewards, actual.ends) == (expected.rewards, expected.ends)
            assert abs(gym_envs.current.observations.astype(int) - ale_envs.current.observations).max() <= 1
            end_count += actual.ends[0] == End.LIFE_LOST
    assert end_count


def test_a_mode_a_difficulty_and_a_random_frame_skip_are_applied():
    with open_game("Freeway-v4", {"mode": 3, "difficulty": 1}) as envs:
        game, skips = envs.envs[0].unwrapped, set()
        for _ in range(40):
            first_frame = game.ale.getEpisodeFrameNumber()
            envs.step(np.zeros(1, int))
            skips.add(game.ale.getEpisodeFrameNumber() - first_frame)
    assert (skips, game._game_mode, game._game_difficulty) == ({2, 3, 4}, 3, 1)


@pytest.mark.parametrize(("frameskip", "reward"), [(1, 4), (4, 1)])
def test_an_ids_wrappers_are_applied_and_frames_are_skipped_once(monkeypatch, frameskip, reward):
    wrapper = WrapperSpec("PaysForEachStep", "toy_envs:PaysForEachStep", {})
    kwargs = {"game": "pong", "frameskip": frameskip}
    spec = EnvSpec("Wrapped-v0", "ale_py.env:AtariEnv", kwargs=kwargs, additional_wrappers=(wrapper,))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with open_game(spec.id, {}) as envs:
        first_frame = envs.envs[0].unwrapped.ale.getEpisodeFrameNumber()
        assert envs.step(np.zeros(1, int)).rewards.tolist() == [reward]
        assert envs.envs[0].unwrapped.ale.getEpisodeFrameNumber() == first_frame + 4
        assert envs.current.observations.shape == (1, 4, 84, 84)


def test_a_game_from_a_factory_is_treated_as_atari():
    environment = Environment("game", factory=lambda: gymnasium.make("ALE/Breakout-v5"))
    spaces, task = describe_environment(environment)
    config = resolve_config({}, task, Machine())
    assert config.clip_rewards and config.cut_at_lives
    assert (config.eval_epsilon, task.sticky_actions) == (0.01, 0.25)
    with closing(open_vector_env(environment, spaces, np.arange(1))) as envs:
        assert End.LIFE_LOST in [envs.step(np.ones(1, int)).ends[0] for _ in range(60)]


def test_a_frame_limit_of_0_is_no_limit():
    with open_game("ALE/Pong-v5", {"max_num_frames_per_episode": 0}) as envs:
        assert not any(envs.step(np.zeros(1, int)).ends[0] for _ in range(20))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"repeat_action_probability": 1.5}, "from 0 to 1, not 1.5"),
        ({"frameskip": [4, 2]}, "increasing pair"),
        ({"noop_max": -1}, "noop_max must be a whole number"),
        ({"maxpool": "no"}, "true or false"),
        ({"episodic_life": True}, "Use --cut-at-lives"),
        ({"mode": 99}, "cannot make"),
    ],
)
def test_an_invalid_option_is_refused(kwargs, message):
    with pytest.raises(matinee.InputError, match=message):
        describe_environment(find_environment("ALE/Pong-v5", kwargs))


def test_other_image_options_are_trained_and_evaluated_under_the_protocol_that_is_reported(tmp_path):
    kwargs = dict(grayscale=False, img_height=42, img_width=48, stack_num=2, frameskip=8, max_num_frames_per_episode=80)
    policy, _ = matinee.train("ALE/Breakout-v5", out=tmp_path, env_kwargs=kwargs, **QUICK | {"steps": 128})
    assert policy.q_values(np.zeros((2, 42, 48, 3), np.uint8)).shape == (4,)
    result = matinee.evaluate(tmp_path, episodes=1)
    expected_protocol = {
        "frame_skip": 8,
        "start_frames": "0 to 29",
        "fire_at_reset": "1 frame, ignored with probability 0.25",
    }
    assert result.lengths == [10] and result.protocol.items() >= expected_protocol.items()


def test_a_pipelined_actor_stores_each_step_of_both_shards_once(monkeypatch):
    monkeypatch.setattr(job_module, "MIN_PIPELINED_ENVS", 2)
    kwargs = {"max_num_frames_per_episode": 80, "noop_max": 0}
    job = create_atari_job("PongNoFrameskip-v4", kwargs, lanes=3, segment_steps=4, exploration="ladder", n_step=1)
    store = open_store(job)
    store.set(job.build_network().to_bytes(), version=1)
    with closing(job.build_actor(store, 0, 0)) as actor:
        play_segments(actor, 12)
    segments = [get_transitions(decoded, job.layout) for decoded in SegmentReader(store, job.layout).read()]
    for shard, env_count in enumerate([2, 1]):
        columns = zip(
            *((rows.observations, rows.actions, rows.next_observations) for rows in segments[shard::2]), strict=True
        )
        observations, actions, next_observations = (
            np.concatenate([part.reshape(env_count, -1, *part.shape[1:]) for part in column], 1) for column in columns
        )
        with closing(open_vector_env(job.environment, job.spaces, np.arange(env_count), pausable=False)) as replayed:
            for row in range(actions.shape[1]):
                assert np.array_equal(observations[:, row], replayed.current.observations)
                step = replayed.step(actions[:, row].copy())
                assert np.array_equal(next_observations[:, row], (step.final or replayed.current).observations)
        assert actions.shape[1] > 40
    assert [episode.steps for episode in store.get_recent_episodes()] == [20] * 6
