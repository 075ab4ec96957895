"""DQN's settings and presets."""

from dataclasses import dataclass
from typing import Literal

from matinee.config import EpsilonGreedySettings, NetworkSettings, ReplaySettings, Task, setting
from matinee.config.settings import SettingValues

SHORT_IMAGE_BUDGET, STICKY_BUDGET = 320_000, 1_000_000


@dataclass(frozen=True)
class DQNSettings(ReplaySettings, EpsilonGreedySettings, NetworkSettings):
    target_network: bool = setting(True, "Bootstrap from a delayed copy of the network.")
    target_period: int = setting(100, "Updates between copies to the target network.", 1)
    double: bool = setting(False, "The online network selects the next action, and the target network evaluates it.")
    dueling: bool = setting(False, "Split Q into a value and advantages.", fixed=True)
    head: Literal["scalar", "iqn"] = setting(
        "scalar", "scalar learns the mean return; iqn, its quantile function.", fixed=True
    )
    quantiles: int = setting(8, "Quantile fractions that iqn samples for each observation.", 1, 256)
    noisy: bool = setting(False, "Explore with factorized Gaussian noise on the head's weights.", fixed=True)
    munchausen_alpha: float = setting(
        0.0, "Munchausen DQN: the weight of the log-policy that is added to rewards. 0 is off.", 0, 1
    )
    munchausen_tau: float = setting(0.03, "The temperature of Munchausen's softmax policy.", 1e-6, 100)
    action_gap: float = setting(0.0, "Advantage learning: the weight of the action gap in a target.", 0, 0.99)
    loss: Literal["huber", "squared"] = setting("huber", "The loss on the scalar head's TD error.")


NATURE: SettingValues = dict(
    steps=50_000_000, network="nature", hidden=512, calibrate=False, capacity=1_000_000, warmup=50_000, batch=32,
    samples_per_step=8, target_period=2500, epsilon_end=0.1, epsilon_steps=1_000_000, learning_rate=1e-4,
    learning_rate_decay=1, optimizer_epsilon=1.5e-4,
)  # fmt: skip
APEX: SettingValues = dict(
    NATURE, capacity=2_000_000, batch=512, samples_per_step=0.78, target_period=2500, n_step=3, double=True,
    dueling=True, prioritized=True, priority_alpha=0.6, loss="squared", exploration="ladder", optimizer="rmsprop",
    learning_rate=6.25e-5, optimizer_epsilon=1.5e-7, max_gradient_norm=40, segment_steps=50,
)  # fmt: skip
BTR: SettingValues = dict(
    steps=50_000_000, network="resnet", resnet_width=2, spectral_norm=True, pooled_size=6, hidden=512, calibrate=False,
    head="iqn", quantiles=8, noisy=True, dueling=True, munchausen_alpha=0.9, munchausen_tau=0.03, n_step=3, gamma=0.997,
    cut_at_lives=False, capacity=2**20, warmup=200_000, prioritized=True, priority_alpha=0.2, priority_beta=0.2,
    batch=256, samples_per_step=4, target_period=500, learning_rate=1e-4, learning_rate_decay=1,
    optimizer_epsilon=0.005 / 256, max_gradient_norm=10, exploration="exponential", epsilon_steps=2_000_000,
    epsilon_span=0.5,
)  # fmt: skip
PAPER_PRESETS = {"nature": NATURE, "apex": APEX, "btr": BTR}


def _get_fast_preset(task: Task, steps: int | None) -> SettingValues:
    if not task.images:
        steps = steps or min(max(50_000 * task.size, 400_000), 1_500_000)
        return dict(
            steps=steps, batch=128, samples_per_step=8, n_step=5, double=True, dueling=True, target_period=50,
            loss="squared", epsilon_steps=max(1, steps // 10), max_gradient_norm=10, learning_rate_decay=0.02,
            average_updates=100, longest_repeat=100,
        )  # fmt: skip
    steps = steps or (STICKY_BUDGET if task.sticky_actions else SHORT_IMAGE_BUDGET)
    common = dict(
        steps=steps, hidden=256, dueling=True, prioritized=True, warmup=8000, optimizer_epsilon=3.75e-5,
        average_updates=300, lanes=8, adam_momentum=0.6, learning_rate_span=0.7, epsilon_end=0.004,
    )  # fmt: skip
    if steps <= SHORT_IMAGE_BUDGET:
        # n_step=10, capacity=20,000 and target_period=20 propagate rewards faster but increase variance.
        return dict(
            common, network="small", frame_changes=True, gamma=0.97, n_step=10, capacity=20_000, target_period=20,
            samples_per_step=4, epsilon_start=0.06, epsilon_steps=130_000,
        )  # fmt: skip
    return dict(
        common, network="medium", gamma=0.98, n_step=5, capacity=min(steps // 6, 1_000_000), double=True, batch=48,
        samples_per_step=3, learning_rate=5e-4, action_gap=0.5, longest_repeat=100,
    )  # fmt: skip


def get_preset(name: str, task: Task, steps: int | None) -> SettingValues:
    values = dict(PAPER_PRESETS.get(name) or _get_fast_preset(task, steps))
    if not task.images:
        values.update(network="mlp")
    if task.atari and name == "nature":
        values.update(eval_epsilon=0.05)
    return values
