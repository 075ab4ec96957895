"""The settings that every run has. An agent's settings are a subclass of `Config`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from matinee.config.fields import TINY, describe_settings, setting
from matinee.config.task import Task

type SettingValues = Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    """A run's resolved settings. The defaults here apply where the agent's preset has no value."""

    env: str = setting("", "A Gymnasium id, module:Id, or an MDP file ending in .toml.", fixed=True)
    env_kwargs: str = setting("{}", "Arguments of the environment, as a JSON object.", fixed=True)
    algo: str = setting("dqn", "The agent: dqn, reinforce, q-learning, or your own as MODULE:CLASS.", fixed=True)
    preset: str = setting("fast", "The agent's defaults: fast, and for dqn also nature, apex or btr.", fixed=True)
    seed: int = setting(0, "The root of all seeds.", 0, 2**32 - 1)

    steps: int = setting(300_000, "The budget of environment steps (total_timesteps). Schedules follow it.", 1, 1e13)
    target_score: float | None = setting(
        None, "Stop when an evaluation shows that the policy's mean score is at least this.", effect="execution"
    )
    max_minutes: float | None = setting(None, "Stop after this many minutes of this command.", TINY, effect="execution")
    past_budget: bool = setting(
        False, "Continue past the budget. On when a score or a time is the only limit given.", effect="execution"
    )

    serial: bool = setting(
        False, "Run in one process, without Ray or Redis. One seed gives one result.", effect="execution"
    )
    actors: int = setting(0, "Actor processes. 0 chooses from the hardware.", 0, 10_000, effect="execution")
    lanes: int = setting(16, "Parallel environments per actor (num_envs).", 1, 1024)
    actor_threads: int = setting(
        0, "Each actor's Atari emulator threads. 0 chooses from the hardware.", 0, 256, effect="execution"
    )
    learner_threads: int = setting(0, "The learner's CPU threads. 0 chooses from the CPUs.", 0, 256, effect="execution")
    parallel_runs: int = setting(
        1, "Runs that share the hardware. Over 1, each has one actor by default.", 1, 100_000, local=True, effect="none"
    )
    redis: str | None = setting(
        None, "URL of your own Redis. MATINEE_REDIS_PASSWORD can hold its password.", local=True, effect="none"
    )
    ray: str | None = setting(
        None, "Address of a Ray cluster, or auto for the one that this machine is in.", local=True, effect="none"
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "The learner's device.", local=True, effect="execution"
    )
    actor_device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "The policy's device in actors and evaluations. auto measures both.", local=True, effect="execution"
    )
    gpu_actors: int = setting(
        0, "Under --actor-device cuda, the actors on a GPU; the rest use CPUs. 0 is all that fit.", 0, 1e4, local=True
    )
    actor_gpu_fraction: float = setting(0.25, "The fraction of a GPU that each GPU actor requests from Ray.", 0.01, 1)
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "Compile the loss. auto does on a GPU, if the run is long enough to gain.", effect="execution"
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "Precision of image torsos and custom ones. auto is bf16 for images, if the hardware has it natively."
    )
    metrics_host: str = setting("127.0.0.1", "The address that /metrics listens on.", local=True, effect="none")
    metrics_port: int = setting(
        0, "The port of /metrics. 0 is 9471, or any free port if that is in use.", 0, 65535, local=True, effect="none"
    )
    checkpoint_seconds: float = setting(30.0, "The interval between checkpoints.", 0.1, effect="none")
    hang_seconds: float = setting(
        30.0, "The timeout after which a silent worker is restarted. In serial mode the run ends.", 1, effect="none"
    )
    eval_seconds: float = setting(
        0.0, "The interval between evaluations, which keep the best checkpoint. 0 is never.", 0, effect="none"
    )
    eval_episodes: int = setting(10, "Episodes in each evaluation during training.", 1, 10_000, effect="none")
    tensorboard: bool = setting(False, "Write TensorBoard files into the run directory.", effect="none")
    trace: bool = setting(False, "Print each update of q-learning with its numbers, in serial mode.", effect="none")

    gamma: float = setting(0.99, "The discount factor.", 0, 1)
    clip_rewards: bool = setting(False, "Learn from rewards clipped to -1..1. Scores stay raw.")
    cut_at_lives: bool = setting(False, "End the return, though not the game, when an Atari life is lost.")
    segment_steps: int = setting(32, "Steps of each environment in a segment (the rollout length).", 1, 4096)
    max_lag: int = setting(
        2, "Unconsumed segments that an actor may have when it starts another. 0 is strictly on-policy.", 0, 1000
    )
    learning_rate: float = setting(1e-3, "The initial step size: α in Q-learning.", TINY, 100)
    learning_rate_decay: float = setting(0.1, "The final learning rate, over the initial one. 1 is constant.", 0, 1)
    learning_rate_span: float = setting(1.0, "The fraction of the budget over which it decays linearly.", TINY, 1)

    @property
    def evaluates(self) -> bool:
        """Whether evaluations run during the training."""
        return self.eval_seconds > 0 or self.target_score is not None

    @property
    def mode(self) -> str:
        return "serial" if self.serial else "cluster" if self.ray else "local"

    @classmethod
    def complete_defaults(cls, defaults: SettingValues, task: Task, given: SettingValues) -> dict[str, Any]:
        """The agent's `defaults`, with the values that follow from the task for any agent."""
        values = {"clip_rewards": task.atari, "cut_at_lives": task.atari, **defaults}
        if task.gamma is not None:
            values.update(gamma=task.gamma)
        if task.one_instance:
            values.update(lanes=1)
        return values

    def find_errors(self, task: Task) -> Iterator[str]:
        """A message for each combination of settings that is invalid, or invalid for the task."""
        if self.serial and (self.redis or self.ray):
            yield "serial mode uses neither --redis nor --ray"
        if self.serial and self.actors > 1:
            yield "serial mode has one actor: leave out --serial or --actors"
        if self.gpu_actors and self.actor_device != "cuda":
            yield "--gpu-actors needs --actor-device cuda"
        if self.trace and not self.serial:
            yield "--trace needs serial mode"
        if task.one_instance and self.lanes > 1:
            yield "this environment allows one instance per process: use --lanes 1"

    def estimate_weight_count(self, input_size: int) -> int:
        """Without importing torch. 0 if the settings do not determine it."""
        return 0


LOCAL_SETTINGS = {name for name, item in describe_settings(Config).items() if item.local}


def overlay_settings(lower: SettingValues, upper: SettingValues) -> dict[str, Any]:
    """`upper` over `lower`, without the values in `lower` that it contradicts."""
    merged = dict(lower)
    if "steps" in upper:
        merged.pop("past_budget", None)
    if upper.get("serial"):
        for name in ("actors", "redis", "ray"):
            merged.pop(name, None)
    if upper.keys() & {"actors", "redis", "ray"}:
        merged.pop("serial", None)
    return merged | dict(upper)
