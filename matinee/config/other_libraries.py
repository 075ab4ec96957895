"""The names that other libraries have for Matinee's settings. They are refused with the name of ours."""

from typing import NamedTuple


class OtherNames(NamedTuple):
    stable_baselines3: str = ""
    cleanrl: str = ""
    rllib: str = ""
    conversion: str = ""
    """Given where the values differ too."""


OTHER_NAMES = {
    "steps": OtherNames("total_timesteps", "total_timesteps"),
    "lanes": OtherNames("n_envs", "num_envs", "num_envs_per_env_runner"),
    "actors": OtherNames(rllib="num_env_runners"),
    "segment_steps": OtherNames(cleanrl="num_steps", rllib="rollout_fragment_length"),
    "learning_rate": OtherNames("learning_rate", "learning_rate", "lr"),
    "learning_rate_decay": OtherNames(cleanrl="anneal_lr", conversion="0 anneals to zero, and 1 is constant"),
    "max_gradient_norm": OtherNames("max_grad_norm", "max_grad_norm", "grad_clip"),
    "capacity": OtherNames("buffer_size", "buffer_size", "capacity"),
    "warmup": OtherNames("learning_starts", "learning_starts", "num_steps_sampled_before_learning_starts"),
    "batch": OtherNames("batch_size", "batch_size", "train_batch_size_per_learner"),
    "samples_per_step": OtherNames(
        "train_freq", "train_frequency", "training_intensity", "the batch size over the steps between updates"
    ),
    "n_step": OtherNames("n_steps", rllib="n_step", conversion="for DQN's n_steps; A2C's and PPO's is segment_steps"),
    "target_period": OtherNames(
        "target_update_interval", "target_network_frequency", "target_network_update_freq", "in updates, not steps"
    ),
    "double": OtherNames(rllib="double_q"),
    "epsilon_start": OtherNames("exploration_initial_eps", "start_e"),
    "epsilon_end": OtherNames("exploration_final_eps", "end_e"),
    "epsilon_steps": OtherNames("exploration_fraction", "exploration_fraction", conversion="that fraction of steps"),
    "entropy_bonus": OtherNames("ent_coef", "ent_coef", "entropy_coeff"),
    "value_weight": OtherNames("vf_coef", "vf_coef", "vf_loss_coeff"),
}


def describe_equivalent(name: str) -> str:
    """A sentence that names our setting for another library's `name`, or an empty string."""
    for ours, others in OTHER_NAMES.items():
        if name and name in others[:3]:
            conversion = f": {others.conversion}" if others.conversion else ""
            return f" Matinee's is {ours} (--{ours.replace('_', '-')}){conversion}."
    return ""
