"""Different experiments are never pooled, skipped or resumed as one another."""

import json
import shutil
from functools import partial

import gymnasium
import pytest
from results.toys import QUICK, Bandit, write_run
from torch import nn

import matinee
from matinee.agents.dqn.algorithm import DQN
from matinee.results.runs import find_runs, group_runs
from matinee.run import commands
from matinee.run.storage.fingerprints import compute_fingerprint
from matinee.run.storage.run_directory import RunDirectory

MDP = 'terminal = ["b"]\ntransitions = [["a", "go", "b", 1, {reward}]]\n'
TINY = dict(algo="q-learning", serial=True, steps=64, lanes=1)


def get_groups(path):
    return {(group.env, group.label): len(group.runs) for group in group_runs(find_runs([path])[0])}


def evaluate_source(source):
    names = {"gymnasium": gymnasium, "partial": partial, "nn": nn, "__name__": "__main__"}
    exec(source, names)
    return names["value"]


@pytest.mark.parametrize(
    "template",
    [
        "value = lambda: gymnasium.make('CartPole-v{}')",
        "G = {}\nvalue = lambda: gymnasium.make('A', gravity=G)",
        "value = (lambda options: lambda: gymnasium.make('A', **options))(dict(sizes=[{}]))",
        "import argparse, random\nargs = argparse.Namespace(size={}, seed=random.random())\nvalue = lambda: args.size",
        "value = partial(gymnasium.make, 'A', size={})",
        "def helper(): return {}\nclass value:\n def loss(self): return helper()",
        "class Base:\n weight = {}\nclass value(Base): pass",
        "value = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.{}))",
        "class Net(nn.Module):\n def forward(self, x): return x + {}\nvalue = nn.Sequential(Net())",
    ],
)
def test_a_fingerprint_follows_code_and_constants_but_not_comments_or_initial_weights(template):
    first, again, other = (f"{prefix}{template.format(n)}" for prefix, n in (("", 1), ("# Comment\n\n", 1), ("", 2)))
    assert (
        compute_fingerprint(evaluate_source(first))
        == compute_fingerprint(evaluate_source(again))
        != compute_fingerprint(evaluate_source(other))
    )


def test_a_fingerprint_ignores_state_that_the_code_changes():
    value = evaluate_source(
        "calls, log = 0, []\nclass value:\n count = 0\n def __init__(self):\n  global calls\n  calls += 1\n"
        "  log.append(1)\n  value.count += 1"
    )
    before = compute_fingerprint(value)
    value()
    assert compute_fingerprint(value) == before


def test_algorithms_networks_and_environments_given_in_python_get_rows_of_their_own(tmp_path):
    class HalvedRewardDQN(DQN):
        def loss(self, batch):
            return super().loss(batch._replace(rewards=batch.rewards / 2))

    variants = [
        {},
        {"algorithm": DQN},
        {"algorithm": HalvedRewardDQN},
        {"network": nn.Linear(2, 3)},
        {"network": nn.Linear(2, 4)},
    ]
    for index, variant in enumerate(variants):
        for seed in range(2):
            matinee.train(Bandit, out=tmp_path / f"own/{index}-{seed}", seed=seed, **QUICK | variant)
    assert list(get_groups(tmp_path / "own").values()) == [2] * 5
    assert any("algorithm=HalvedRewardDQN" in label for _, label in get_groups(tmp_path / "own"))
    for seed, env in enumerate([lambda: gymnasium.make("CartPole-v1"), lambda: gymnasium.make("Acrobot-v1")]):
        matinee.train(env, out=tmp_path / f"envs/{seed}", seed=seed, **QUICK)
    assert len({env for env, _ in get_groups(tmp_path / "envs")}) == 2


def test_other_code_is_resumed_only_on_request_and_is_then_another_experiment(tmp_path):
    for seed in range(2):
        matinee.train(lambda: Bandit(start=0), out=tmp_path / str(seed), seed=seed, **QUICK)
    with pytest.raises(matinee.InputError, match=r"other code or constants.*accept_changes"):
        matinee.resume(tmp_path / "0", env=lambda: Bandit(start=0 * len("edited")), steps=512)
    with pytest.raises(matinee.InputError, match="built-in algorithm"):
        matinee.resume(tmp_path / "0", env=lambda: Bandit(start=0), algorithm=DQN)
    matinee.resume(tmp_path / "0", env=Bandit, steps=512, accept_changes=True)
    assert ("env_code", 256) in [
        (change.name, change.steps) for change in RunDirectory(tmp_path / "0").read_description().changes
    ]
    assert list(get_groups(tmp_path).values()) == [1, 1]


def test_an_edited_mdp_file_is_refused_by_a_sweep_and_by_continue_but_a_comment_is_not(tmp_path):
    file, out = tmp_path / "chain.toml", tmp_path / "sweep"
    file.write_text(MDP.format(reward=1))
    matinee.sweep(str(file), out=out, seeds=1, **TINY)
    (run,) = out.glob("*/*/seed-0")
    file.write_text(f"# A comment.\n{MDP.format(reward=1)}", newline="\r\n")
    commands.start_run(commands.UserCode(str(file)), TINY, run, or_resume=True)
    file.write_text(MDP.format(reward=100))
    with pytest.raises(matinee.InputError, match=r"(?s)MDP file has changed.*1, 100"):
        matinee.sweep(str(file), out=out, seeds=2, **TINY)
    with pytest.raises(matinee.InputError, match=r"(?s)MDP file has changed.*1, 100"):
        commands.start_run(commands.UserCode(str(file)), TINY, run, or_resume=True)


def test_inputs_whose_file_names_collide_get_directories_of_their_own_in_a_sweep_of_any_parallelism(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for reward, name in enumerate(["迷路.toml", "机器.toml"]):
        (tmp_path / name).write_text(MDP.format(reward=reward))
    settings = TINY | {"algo": "dqn", "warmup": 32}
    matinee.sweep("迷路.toml", out="sweep", seeds=1, parallel=2, **settings)
    matinee.sweep("机器.toml", out="sweep", seeds=1, parallel=2, **settings)
    matinee.sweep("机器.toml", "迷路.toml", out="sweep", seeds=2, parallel=1, **settings)
    scores = {group.env: group.scores for group in group_runs(find_runs([tmp_path / "sweep"])[0])}
    assert scores == {"迷路.toml": [0, 0], "机器.toml": [1, 1]}


def test_copies_of_a_run_count_once_and_damaged_runs_are_named_and_left_out(tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"runs/seed-{seed}", [1, 2 + seed], seed=seed)
    for name in ("copy-1", "copy-2"):
        shutil.copytree(tmp_path / "runs/seed-0", tmp_path / "runs" / name)
    (tmp_path / "runs/seed-1/config.toml").write_text("steps = [")
    with (tmp_path / "runs/seed-2/progress.jsonl").open("a") as log:
        log.write(json.dumps({"seconds": 9, "steps": 900, "score": "high"}) + "\n")
    runs, excluded = find_runs([tmp_path / "runs"])
    assert (len(runs), len(excluded)) == (1, 4)
    page = matinee.report(tmp_path / "runs", out=tmp_path / "report").read_text()
    assert "seed-1 is left out" in page and "seed-2 is left out" in page and "expected a number" in page


def test_a_change_is_recorded_with_its_step_and_counts_only_once_a_step_was_played_under_it(tmp_path):
    for seed in range(2):
        matinee.train("CartPole-v1", out=tmp_path / str(seed), seed=seed, **QUICK)
    matinee.resume(tmp_path / "0", gamma=0.1)
    assert RunDirectory(tmp_path / "0").read_description().changes == [(256, "gamma", 0.99, 0.1)]
    assert list(get_groups(tmp_path).values()) == [2]
    matinee.resume(tmp_path / "0", steps=512)
    matinee.train("CartPole-v1", out=tmp_path / "straight", seed=5, **QUICK | {"steps": 512, "gamma": 0.1})
    assert list(get_groups(tmp_path).values()) == [1, 1, 1]
