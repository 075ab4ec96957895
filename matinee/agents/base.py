"""An agent owns all that differs between algorithms. The rest of Matinee only calls these methods."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from matinee.config import Config, Task
from matinee.config.fields import Setting, describe_settings
from matinee.config.parsing import parse_settings
from matinee.config.settings import SettingValues
from matinee.replay.spec import DataSpec
from matinee.spaces import Spaces

if TYPE_CHECKING:
    from torch import nn

    from matinee.learner.algorithm import Algorithm
    from matinee.policy.batch_policy import BatchPolicy
    from matinee.policy.networks import Network


class Agent[Settings: Config]:
    """Has no state: the driver, each actor and the learner call their own copy."""

    settings_type: type[Settings]
    """A frozen dataclass that inherits from `Config`. Its fields become flags, TOML keys and keywords."""
    presets: ClassVar[tuple[str, ...]] = ("fast",)
    action_spaces: ClassVar[tuple[str, ...]] = ("Discrete",)
    """Any of Discrete, MultiDiscrete, MultiBinary and Box."""
    supports_gpu: ClassVar[bool] = True
    supports_trace: ClassVar[bool] = False

    def get_defaults(self, task: Task, given: SettingValues) -> SettingValues:
        """Values that replace the defaults of `settings_type`. `given` holds the user's, such as `preset`."""
        return {}

    def get_data_spec(self, settings: Settings, task: Task) -> DataSpec:
        """What actors record, and how the learner's batches are formed from it."""
        raise NotImplementedError

    def build_network(self, spaces: Spaces, settings: Settings, torso: "nn.Module | None") -> "Network":
        """`torso` is the module that the user gave as `network=`. Torch's generator is already seeded."""
        raise NotImplementedError

    def build_policy(self, network: Any, settings: Settings, *, evaluation: bool) -> "BatchPolicy":
        """An actor's policy, or with `evaluation` that of `eval`, `load` and `export`."""
        raise NotImplementedError

    def build_algorithm(self, network: Any, settings: Settings) -> "Algorithm":
        """The learner's update. `network` is already on the learner's device."""
        raise NotImplementedError

    def describe_settings(self) -> dict[str, Setting]:
        return describe_settings(self.settings_type)  # type: ignore[arg-type]

    def create_config(self, values: SettingValues) -> Settings:
        """From checked `values`. Those that are not this agent's settings are dropped."""
        own = self.describe_settings()
        return self.settings_type(**parse_settings({name: values[name] for name in own if name in values}, own))

    def create_network(self, spaces: Spaces, settings: Settings, torso: Any = None, device: Any = "cpu") -> "Network":
        """`build_network` on `device`, with initial weights that depend only on the seed."""
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            network = self.build_network(spaces, settings, torso)
        return network.move_to_device(torch.device(device), settings.precision)

    def create_policy(
        self, network: "Network", settings: Settings, seed: int | None, evaluation: bool
    ) -> "BatchPolicy":
        """`build_policy` with a seeded generator. Weight noise is enabled only outside evaluation."""
        network = network.prepare_inference().set_noise(not evaluation)
        policy = self.build_policy(network, settings, evaluation=evaluation)
        policy.random = np.random.default_rng(seed)
        return policy
