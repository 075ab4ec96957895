"""REINFORCE's loss."""

import torch
from torch import Tensor

from matinee import losses
from matinee.agents.reinforce.settings import ReinforceSettings
from matinee.learner.algorithm import GradientAlgorithm, Loss
from matinee.policy.networks import PolicyNetwork
from matinee.replay.batches import Trajectories

MEAN_RETURN_STEP_SIZE = 0.05


class Reinforce(GradientAlgorithm):
    config: ReinforceSettings
    mean_return: Tensor

    def __init__(self, network: PolicyNetwork, config: ReinforceSettings) -> None:
        super().__init__(network, config)
        self.register_buffer("mean_return", torch.zeros((), device=self.device))

    def loss(self, batch: Trajectories) -> Loss:
        config, scale = self.config, self.network.value_scale
        logits, values = self.network.predict(batch.observations)
        log_probs, entropy = losses.evaluate_categorical(logits, batch.masks, batch.actions)

        returns = batch.returns
        if config.returns == "episode":
            returns = losses.gather_episode_returns(returns, batch.times)
        advantages, value_loss = returns, torch.zeros_like(returns)
        if config.baseline == "mean":
            advantages = returns - self.mean_return
            self.mean_return.lerp_(returns.mean(), MEAN_RETURN_STEP_SIZE)
        elif config.baseline == "value":
            advantages = returns - values * scale
            value_loss = (advantages / scale).square()
        if config.standardize and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        if config.discount_gradient:
            advantages = advantages * config.gamma**batch.times

        step_losses = losses.compute_policy_loss(log_probs, batch.log_probs, advantages)
        step_losses = step_losses + config.value_weight * value_loss - config.entropy_bonus * entropy
        # The theorem sums over each episode: dividing by its length would bias the gradient.
        count = len(step_losses) if config.horizon else (batch.times == 0).sum()
        return Loss(step_losses.sum() / count, {"entropy": entropy.mean()})
