"""From what the user gave to a job that can run, or to an error before any process starts."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from matinee import hardware
from matinee.actors.environments import Environment, describe_environment
from matinee.agents import Agent
from matinee.config import Config, Task
from matinee.config.fields import get_effects
from matinee.config.settings import SettingValues
from matinee.errors import InputError, import_extra
from matinee.metrics import check_metric_names
from matinee.run.backends import redis_server
from matinee.run.job import Job
from matinee.run.preflight.memory import check_memory
from matinee.run.preflight.probe import measure_costs
from matinee.run.preflight.resolution import Machine, derive_changes, get_fixed_settings, infer_given, resolve_config
from matinee.run.preflight.sizing import MEASURED_SETTINGS, Costs, describe_sizing
from matinee.run.storage.description import Description, find_components

GPU_SIZED_SETTINGS = ("lanes", "segment_steps", "max_lag")

log = logging.getLogger(__name__)


class Resumed(NamedTuple):
    settings: SettingValues
    description: Description


@dataclass(frozen=True)
class Plan:
    """A job that is sized by default rules, and what is needed to size it again from measurements."""

    job: Job
    settings: SettingValues
    description: Description

    def fit_to_hardware(
        self, has_gpu: bool, run_probe: Callable[[Callable[[], Costs | None], bool], Costs | None]
    ) -> "Plan":
        """`run_probe` is given the probe and whether it needs the GPU. It is called only where there is a choice."""
        job, config, fixed, cores = self.job, self.job.config, get_fixed_settings(self.settings), hardware.count_cores()
        is_requested = "cuda" in (config.device, config.actor_device)
        tries_gpu = has_gpu and (is_requested or (config.device == "auto" and job.is_costly))
        chooses_actors = "actors" not in fixed and config.parallel_runs == 1 and not job.task.one_instance
        splits_cores = config.mode == "local" and job.data_spec.replay and chooses_actors and cores > 2
        costs = run_probe(partial(measure_costs, job, tries_gpu), tries_gpu) if tries_gpu or splits_cores else None
        if costs is None:
            return self
        job = replace(job, config=resolve_config(self.settings, job.task, Machine(cores, costs), job.agent))
        check_memory(job)
        log.info("%s", describe_sizing(job.config, costs))
        measured = set(MEASURED_SETTINGS) - fixed - set(() if tries_gpu else GPU_SIZED_SETTINGS)
        automatic = sorted(measured.union(self.description.automatic))
        return Plan(job, self.settings, replace(self.description, automatic=automatic))


def _check_devices(config: Config) -> None:
    """Without an NVIDIA driver, the probe would not try the GPU."""
    for flag, device in (("--device", config.device), ("--actor-device", config.actor_device)):
        if not config.ray and (device == "mps" or (device == "cuda" and not hardware.has_nvidia_driver())):
            from matinee.learner.devices import choose_device

            choose_device(device, flag=flag)


def _choose_mode(settings: dict[str, Any], named: SettingValues) -> None:
    if settings.get("serial") or settings.get("trace") or "redis" in settings or redis_server.is_installed():
        return
    if named.get("actors") or "ray" in settings:
        raise InputError(
            f"actors need Redis, and no redis-server is on PATH: {redis_server.INSTALL_HINT}, or give --redis URL"
        )
    log.warning(
        "No redis-server is on PATH, so this runs in serial mode; to use actors, %s.", redis_server.INSTALL_HINT
    )
    settings.update(serial=True, actors=0)


def _update_derived_settings(
    agent: Agent, settings: dict[str, Any], named: SettingValues, resumed: Resumed, task: Task
) -> set[str]:
    """Update the `settings` that the preset derives from those that `named` changes. Returns all that were given."""
    saved, description = resumed
    old_names = infer_given(agent, saved, task) if description.given is None else set(description.given)
    names = (old_names | named.keys()) & settings.keys()
    old_given = {name: value for name, value in saved.items() if name in old_names}
    settings |= derive_changes(agent, old_given, {name: settings[name] for name in names}, task)
    return names


def _describe_job(job: Job, settings: SettingValues, given: Iterable[str]) -> Description:
    objects = {"env": job.environment.factory, "network": job.torso, "algorithm": job.algorithm}
    sized = ("actors", "learner_threads") if job.config.parallel_runs > 1 else ("actors",)
    return Description(
        given_in_python=[role for role, value in objects.items() if value is not None],
        mdp=job.environment.mdp_text,
        given=sorted(given),
        automatic=[name for name in sized if not settings.get(name)],
        components=find_components(job.environment, job.agent, job.torso, job.algorithm),
        effects=get_effects(job.agent.describe_settings()),
        has_replay=bool(job.data_spec.replay),
    )


def create_plan(
    agent: Agent,
    environment: Environment,
    settings: SettingValues,
    named: SettingValues,
    torso: Any = None,
    algorithm: Any = None,
    resumed: Resumed | None = None,
) -> Plan:
    """`named` is the part of `settings` that the user gave in this command, rather than in a file."""
    settings = dict(settings) | ({} if torso is None else {"network": "custom"})
    spaces, task = describe_environment(environment)
    given = _update_derived_settings(agent, settings, named, resumed, task) if resumed else set(settings)
    _choose_mode(settings, named)
    config = resolve_config(settings, task, Machine(hardware.count_cores()), agent)
    _check_devices(config)
    job = Job(agent, config, environment, spaces, task, torso, algorithm)
    check_memory(job)
    if job.has_user_code or settings.get("network") == "custom":
        job.build_network()
    if algorithm is not None:
        check_metric_names([algorithm.gauge])
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard")
    for name in sorted(named.keys() - agent.describe_settings().keys()):
        log.warning("--%s has no effect under %s.", name.replace("_", "-"), config.algo)
    if (replay := job.data_spec.replay) and not config.past_budget and config.steps <= replay.warmup:
        log.warning("Nothing will be learned: the budget ends within the warm-up of %s steps.", f"{replay.warmup:,}")
    return Plan(job, settings, _describe_job(job, settings, given))
