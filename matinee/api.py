"""Matinee from Python."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from matinee import hardware
from matinee.actors.vector_envs import open_vector_env
from matinee.agents.loading import AgentLike
from matinee.config.parsing import read_toml
from matinee.config.settings import overlay_settings
from matinee.errors import InputError
from matinee.results.video import record_video
from matinee.run import commands
from matinee.run.backends.worker_group import configure_torch
from matinee.run.commands import EnvLike, UserCode
from matinee.run.evaluation.episodes import Evaluation, evaluate_weights
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.telemetry.display import enable_console_logging

if TYPE_CHECKING:
    from torch import nn

    from matinee.learner.algorithm import Algorithm
    from matinee.policy.batch_policy import BatchPolicy
    from matinee.policy.policy import Policy


class History(list[dict[str, Any]]):
    """The lines of progress.jsonl."""

    folder: Path
    summary: dict[str, Any]


class Result(NamedTuple):
    policy: "Policy"
    history: History


def _create_result(outcome: commands.Outcome, code: UserCode) -> Result:
    directory, summary = outcome
    history = History(directory.read_records())
    history.folder, history.summary = directory.path, summary
    return Result(load(directory.path, network=code.torso, algo=code.algo, trust=True), history)


def _check_user_code(code: UserCode) -> None:
    torso, algorithm = code.torso, code.algorithm
    if torso is None and algorithm is None:
        return  # Without importing torch, which would delay Ray's start.
    from torch import nn

    from matinee.learner.algorithm import Algorithm

    if torso is not None and not isinstance(torso, nn.Module):
        raise InputError(f"network must be a name or an instance of torch.nn.Module, not {torso!r}")
    if algorithm is not None and not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise InputError(f"algorithm must be a subclass of Algorithm, not {algorithm!r}. Give an agent as algo=")


def train(
    env: EnvLike,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    algo: AgentLike | None = None,
    network: "str | nn.Module | None" = None,
    algorithm: "type[Algorithm] | None" = None,
    **settings: Any,
) -> Result:
    """Train on a Gymnasium id, or on what a function makes. Every flag of `matinee train` is a keyword.

    `algo` is an agent's name or class. `network` is a built-in torso's name, or a module from a batch of float
    observations to features, to which the agent adds its head. `algorithm` replaces the agent's update.
    """
    code = UserCode(env, algo, None if isinstance(network, str) else network, algorithm)
    _check_user_code(code)
    settings |= {"network": network} if code.torso is None else {}
    return _create_result(commands.start_run(code, settings, out, config), code)


def resume(
    folder: str | Path,
    *,
    env: EnvLike | None = None,
    algo: AgentLike | None = None,
    network: "nn.Module | None" = None,
    algorithm: "type[Algorithm] | None" = None,
    trust: bool = False,
    accept_changes: bool = False,
    **settings: Any,
) -> Result:
    """Continue a run. Python objects that `train` was given must be given again; changed ones need `accept_changes`."""
    code = UserCode(env, algo, network, algorithm, trust, accept_changes)
    _check_user_code(code)
    return _create_result(commands.resume_run(folder, code, settings), code)


def _load_policy(
    directory: RunDirectory, checkpoint: Checkpoint, code: UserCode, seed: int | None = None, **overrides: Any
) -> "BatchPolicy":
    agent = commands.load_saved_agent(directory, code)
    config = replace(directory.read_config(agent), **overrides)
    network = agent.create_network(checkpoint.spaces, config, code.torso)
    network.load_bytes(checkpoint.weights)
    return agent.create_policy(network, config, seed, evaluation=True)


def load(
    folder: str | Path,
    *,
    best: bool = False,
    algo: AgentLike | None = None,
    network: "nn.Module | None" = None,
    seed: int | None = None,
    trust: bool = False,
) -> "Policy":
    """The policy in a run's latest, or best, checkpoint. Needs neither its environment, Ray nor Redis."""
    directory = RunDirectory(folder)
    policy = _load_policy(directory, directory.read_checkpoint(best), UserCode(None, algo, network, None, trust), seed)
    from matinee.policy.policy import Policy

    return Policy(policy)


def evaluate(
    folder: str | Path,
    *,
    episodes: int = 10,
    seed: int = 0,
    best: bool = False,
    video: str | Path | None = None,
    video_seconds: float | None = None,
    env: EnvLike | None = None,
    algo: AgentLike | None = None,
    network: "nn.Module | None" = None,
    trust: bool = False,
) -> Evaluation:
    """Play a run's latest, or best, checkpoint on seeds that training did not use. `video` shows the first episode."""
    if not 1 <= episodes <= 1_000_000:
        raise InputError(f"episodes must be from 1 to 1,000,000, not {episodes}")
    if seed < 0:
        raise InputError(f"seed must be at least 0, not {seed}")
    if video is None and video_seconds is not None:
        raise InputError("--video-seconds needs --video")
    job, checkpoint = commands.reopen_run(folder, UserCode(env, algo, network, None, trust), best)
    recording = record_video(job.environment, Path(video), video_seconds) if video else nullcontext()
    with configure_torch(1), recording as recorder:
        name, threads = _describe_checkpoint(checkpoint, best), hardware.count_cores()
        open_envs = recorder.open_vector_env if recorder else open_vector_env
        return evaluate_weights(job, checkpoint.weights, name, episodes, seed, threads, open_first_vector_env=open_envs)


def _describe_checkpoint(checkpoint: Checkpoint, best: bool) -> str:
    return f"{'best' if best else 'latest'} at {checkpoint.steps} steps"


def export(
    folder: str | Path,
    onnx: str | Path,
    *,
    best: bool = False,
    algo: AgentLike | None = None,
    network: "nn.Module | None" = None,
    trust: bool = False,
) -> Path:
    """Write a run's latest, or best, network as ONNX, in fp32."""
    directory = RunDirectory(folder)
    checkpoint = directory.read_checkpoint(best)
    policy = _load_policy(directory, checkpoint, UserCode(None, algo, network, None, trust), precision="fp32")
    from matinee.results.export import write_onnx

    metadata = {"env": directory.read_settings()["env"], "checkpoint": _describe_checkpoint(checkpoint, best)}
    write_onnx(policy, Path(onnx), metadata)
    return Path(onnx)


def report(*folders: str | Path, out: str | Path = "report") -> Path:
    """Compare the runs in or under these directories. Returns the page, which is in `out` with its figures."""
    from matinee.results.report import write_report

    return write_report(map(Path, folders), Path(out))


def sweep(
    *envs: str,
    out: str | Path = "runs/sweep",
    seeds: int = 3,
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: Sequence[Mapping[str, Any]] = (),
    parallel: int = 1,
    config: str | Path | None = None,
    algo: AgentLike | None = None,
    **settings: Any,
) -> Path:
    """Train every seed, environment, variant and combination of `vary` that `out` lacks. Returns the report."""
    from matinee.results import trials
    from matinee.results.report import require_packages
    from matinee.results.sweep import run_sweep

    if parallel < 1:
        raise InputError(f"parallel must be at least 1, not {parallel}")
    file_values = read_toml(Path(config)) if config else {}
    agents = trials.Agents(algo, file_values)
    crossed = trials.cross_variants(vary or {}, variants, agents)
    named = agents.parse_settings(settings | ({} if algo is None else {"algo": agents.default_name}))
    shared = {"parallel_runs": parallel} | overlay_settings(agents.parse_settings(file_values, config), named)
    planned = trials.plan_trials(envs, agents, shared, crossed, seeds, Path(out))
    require_packages()
    enable_console_logging()
    return run_sweep(planned, shared, Path(out), parallel)
