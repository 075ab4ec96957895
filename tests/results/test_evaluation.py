import json
import logging
import signal
from dataclasses import replace

import gymnasium
import pytest
from results.toys import QUICK, QUICK_TABULAR, FadeInEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import matinee
from matinee.run.storage.run_directory import RunDirectory


class ShortOrLong(FadeInEnv):
    """Each episode lasts 1 step or 50, with equal chance."""

    seeds_seen = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds_seen.append(seed)
        self.length = int(self.np_random.choice([1, 50]))
        return 0, {}


def test_short_episodes_get_no_more_weight_than_long_ones(tmp_path):
    matinee.train(ShortOrLong, out=tmp_path, **QUICK | {"lanes": 16})
    result = matinee.evaluate(tmp_path, env=ShortOrLong, episodes=200)
    assert len(result.returns) == 200 and set(result.returns) == {1, 50}
    assert result.mean == pytest.approx(25.5, abs=3 * 24.5 / 200**0.5)


def test_evaluation_is_reproducible_and_shares_no_seed_with_training(tmp_path):
    def record_seeds(action):
        ShortOrLong.seeds_seen.clear()
        outcome = action()
        return outcome, set(ShortOrLong.seeds_seen) - {None, 0}  # 0 only describes the environment.

    _, training_seeds = record_seeds(lambda: matinee.train(ShortOrLong, out=tmp_path, **QUICK))
    first, evaluation_seeds = record_seeds(lambda: matinee.evaluate(tmp_path, env=ShortOrLong, episodes=21))
    assert len(evaluation_seeds) == 21 and training_seeds and not evaluation_seeds & training_seeds
    assert matinee.evaluate(tmp_path, env=ShortOrLong, episodes=21) == first
    assert matinee.evaluate(tmp_path, env=ShortOrLong, episodes=21, seed=1).returns != first.returns


def test_an_endless_episode_is_capped_and_reported(tmp_path):
    def make_endless_env():
        return FadeInEnv(length=-1)

    matinee.train(make_endless_env, out=tmp_path, **QUICK_TABULAR)
    result = matinee.evaluate(tmp_path, env=make_endless_env, episodes=1)
    assert (result.returns, result.capped, result.protocol["step_cap"]) == ([27_000], 1, 27_000)


@pytest.mark.parametrize("frames", [2000, pytest.param(108_000, marks=pytest.mark.slow)])
def test_an_agent_that_never_fires_in_breakout_is_capped_and_reported(tmp_path, frames):
    kwargs = {} if frames == 108_000 else {"max_num_frames_per_episode": frames}
    settings = dict(learning_rate=1e-12, eval_epsilon=0, env_kwargs=kwargs, steps=64, network="small")
    policy, _ = matinee.train("BreakoutNoFrameskip-v4", out=tmp_path, **QUICK | settings)
    policy.network.head.weight.data.zero_()
    policy.network.head.bias.data.zero_()  # All actions tie, and the first does nothing.
    directory = RunDirectory(tmp_path)
    saved = directory.read_checkpoint()
    snapshot = replace(saved.snapshot, network=policy.network.to_bytes())
    directory.checkpoints.write(replace(saved, snapshot=snapshot))

    result = matinee.evaluate(tmp_path, episodes=1)
    assert result.lengths == [frames // 4] and result.capped == 1 and "1 of them capped" in str(result)
    expected = {"frame_cap": frames, "sticky_actions": 0, "noop_max": 30, "epsilon": 0, "episodes": 1}
    assert result.protocol.items() >= expected.items()


def test_eval_prints_only_json_with_its_protocol(tmp_path, matinee_command):
    _, history = matinee.train("CartPole-v1", out=tmp_path / "run", **QUICK)
    result = json.loads(matinee_command("eval", "run", "--episodes", 3, "--json", "--video", "a.mp4").stdout)
    assert result["mean"] == pytest.approx(sum(result["returns"]) / 3) and result["returns"] == result["lengths"]
    assert result["protocol"]["checkpoint"] == f"latest at {history.summary['steps']} steps"
    assert (tmp_path / "a.mp4").exists()


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_evaluation_during_training_keeps_the_best_checkpoint(tmp_path, serial, caplog):
    def stop_after_three_evaluations(record):
        if sum("Evaluation at" in message for message in caplog.messages) == 2 and "Evaluation at" in record.msg:
            signal.raise_signal(signal.SIGTERM)
        return True

    logger = logging.getLogger("matinee.run.evaluation.evaluator")
    logger.addFilter(stop_after_three_evaluations)
    try:
        matinee.train("CartPole-v1", out=tmp_path, serial=serial, eval_seconds=0.3, eval_episodes=3, max_minutes=3)
    finally:
        logger.removeFilter(stop_after_three_evaluations)
    evaluations = RunDirectory(tmp_path).read_records("evaluations.jsonl")
    assert len(evaluations) >= 3 and all(line["protocol"]["episodes"] == 3 for line in evaluations)
    best = max(reversed(evaluations), key=lambda line: line["mean"])
    again = matinee.evaluate(tmp_path, best=True, episodes=3, seed=best["protocol"]["seed"])
    assert (again.returns, again.protocol["checkpoint"]) == (best["returns"], f"best at {best['steps']} steps")


def test_tensorboard_has_the_numbers_of_the_log_across_a_resume(tmp_path):
    matinee.train("CartPole-v1", out=tmp_path, tensorboard=True, **QUICK)
    _, history = matinee.resume(tmp_path, steps=512)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert len(history) >= 2
    for name in ("score", "loss", "updates"):
        logged = [(line["steps"], pytest.approx(line[name])) for line in history if line.get(name) is not None]
        assert [(event.step, event.value) for event in events.Scalars(name)] == logged


class MaskCheckingWrapper(gymnasium.Wrapper):
    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        assert self.info["action_mask"][action], "a masked action was played"
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


@pytest.mark.parametrize("algo", ["dqn", "reinforce", "q-learning"])
def test_no_masked_action_is_played_in_taxi(tmp_path, algo):
    def make_taxi():
        return MaskCheckingWrapper(gymnasium.make("Taxi-v4"))

    matinee.train(make_taxi, out=tmp_path, algo=algo, serial=True, steps=3000)
    result = matinee.evaluate(tmp_path, env=make_taxi, episodes=4)
    # An illegal pick-up or drop-off would cost 10 rather than 1.
    assert all(score >= -length for score, length in zip(result.returns, result.lengths, strict=True))


class MaskedActionEnv(gymnasium.Env):
    """Two steps. In the second, the one allowed action costs 1; the other, never tried, keeps a higher value."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.is_second_step = False
        return 0, {"action_mask": [1, 1]}

    def step(self, action):
        terminated, self.is_second_step = self.is_second_step, True
        return 1, -1.0 * terminated, terminated, False, {"action_mask": [0, 1]}


@pytest.mark.parametrize("settings", [{"algo": "q-learning"}, {"double": False}, {"double": True}])
def test_the_target_ignores_masked_actions(tmp_path, settings):
    one_step = {"n_step": 1, "dueling": False, "samples_per_step": 16} if "double" in settings else {}
    policy, _ = matinee.train(MaskedActionEnv, out=tmp_path, serial=True, steps=4000, gamma=0.5, **settings, **one_step)
    assert policy.q_values(0) == pytest.approx([-0.5, -0.5], abs=0.02)
    assert policy.act(1, action_mask=[0, 1]) == 1
