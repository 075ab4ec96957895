"""Everything from which any process can build a run's actors and learner."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from matinee import hardware
from matinee.actors.environments import Environment
from matinee.agents import BUILT_IN_AGENTS, Agent
from matinee.config import Config, Task
from matinee.learner.snapshot import Snapshot
from matinee.replay.segment import Layout
from matinee.replay.spec import ArraySpec, DataSpec, Transitions
from matinee.replay.store import Store
from matinee.run.preflight import sizing
from matinee.spaces import Spaces

if TYPE_CHECKING:
    from matinee.actors.actor import Actor
    from matinee.learner.algorithm import Algorithm
    from matinee.learner.learner import Learner
    from matinee.policy.networks import Network

MIN_COSTLY_WEIGHTS = 250_000
MIN_PIPELINED_ENVS = 64
"""On a CPU, narrower actors lose more by halving the inference batch than they gain by the overlap."""


@dataclass(frozen=True)
class Job:
    """Torch is imported only by the processes that build something, so the driver starts faster."""

    agent: Agent
    config: Config
    environment: Environment
    spaces: Spaces
    task: Task = field(default_factory=Task)
    torso: Any = None
    """The user's `network=`, for `Agent.build_network`."""
    algorithm: Any = None
    """The user's `algorithm=`, which replaces `Agent.build_algorithm`."""

    @cached_property
    def data_spec(self) -> DataSpec:
        return self.agent.get_data_spec(self.config, self.task)

    @cached_property
    def layout(self) -> Layout:
        config, spaces, data_spec = self.config, self.spaces, self.data_spec
        return Layout(
            spaces.frame_shape,
            spaces.dtype,
            spaces.stack,
            spaces.actions,
            capacity=data_spec.replay.capacity if data_spec.replay else 1,
            gamma=config.gamma,
            n_step=data_spec.item.n_step if isinstance(data_spec.item, Transitions) else 1,
            clip_rewards=config.clip_rewards,
            cut_at_lives=config.cut_at_lives,
            masked=spaces.masked,
            action=ArraySpec(spaces.action_space.shape, spaces.action_space.dtype),
            extras=dict(data_spec.extras),
        )

    @property
    def has_user_code(self) -> bool:
        return self.torso is not None or self.algorithm is not None or self.config.algo not in BUILT_IN_AGENTS

    @cached_property
    def is_costly(self) -> bool:
        """Whether the network may gain from a GPU, or from several CPU threads."""
        if self.spaces.images:
            return True
        if self.has_user_code:
            return sum(parameter.numel() for parameter in self.build_network().parameters()) >= MIN_COSTLY_WEIGHTS
        return self.config.estimate_weight_count(self.spaces.shape[0]) >= MIN_COSTLY_WEIGHTS

    def count_learner_threads(self, cores: int) -> int:
        return sizing.count_learner_threads(self.config, bool(self.data_spec.replay), cores, self.is_costly)

    def override(self, **settings: Any) -> "Job":
        return replace(self, config=replace(self.config, **settings))

    def build_network(self, device: Any = "cpu") -> "Network":
        return self.agent.create_network(self.spaces, self.config, self.torso, device)

    def build_actor(self, store: Store, index: int, generation: int) -> "Actor":
        import torch

        from matinee.actors.actor import Actor
        from matinee.actors.vector_envs import create_env_seeds, open_vector_env
        from matinee.learner.devices import choose_device

        config, data_spec, on_gpu = self.config, self.data_spec, self.config.actor_device == "cuda"
        seed = np.random.SeedSequence([config.seed, generation]).generate_state(1)[0].item()
        torch.manual_seed(seed)
        network = self.build_network(choose_device("cuda", flag="--actor-device") if on_gpu else "cpu")
        policy = self.agent.create_policy(network, config, seed, evaluation=False)
        is_wide = config.lanes >= (2 if on_gpu else MIN_PIPELINED_ENVS)
        shard_count = 2 if is_wide and data_spec.replay and self.environment.vector_arguments else 1
        threads = sizing.count_emulator_threads(config, bool(data_spec.replay), hardware.count_cores())
        vector_envs = [
            open_vector_env(self.environment, self.spaces, seeds, threads, pausable=data_spec.whole_episodes)
            for seeds in np.array_split(create_env_seeds(config.seed, generation, config.lanes), shard_count)
        ]
        return Actor(config, data_spec, self.layout, vector_envs, policy, store, index)

    def build_algorithm(self, snapshot: Snapshot | None = None) -> "tuple[Algorithm, dict[str, np.ndarray]]":
        """The algorithm on its device and in the snapshot's state, and the snapshot's priorities."""
        import torch

        from matinee.learner.devices import choose_device
        from matinee.learner.learner import restore_algorithm

        config, device = self.config, choose_device(self.config.device, self.is_costly)
        if device.type == "cuda":
            # Like compilation, the search for the fastest convolutions gains only in a long run.
            torch.backends.cudnn.benchmark = config.compile == "on" and not config.serial
            torch.backends.cudnn.deterministic = config.serial
        network = self.build_network(device)
        if snapshot:
            network.load_bytes(snapshot.network)  # First, because the algorithm may copy the network.
        torch.manual_seed(config.seed + (snapshot.samples if snapshot else 0))
        algorithm = (self.algorithm or self.agent.build_algorithm)(network, config)
        return algorithm, restore_algorithm(algorithm, snapshot) if snapshot else {}

    def build_learner(self, store: Store, snapshot: Snapshot | None) -> "Learner":
        from matinee.learner.learner import Learner, open_dataset

        algorithm, priorities = self.build_algorithm(snapshot)
        updates, samples = (snapshot.updates, snapshot.samples) if snapshot else (0, 0)
        return Learner(algorithm, open_dataset(algorithm, self.data_spec, store, samples, priorities), store, updates)
