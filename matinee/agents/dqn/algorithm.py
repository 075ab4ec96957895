"""DQN's targets and loss."""

import copy
from concurrent.futures import Executor

import torch
from torch import Tensor

from matinee import losses
from matinee.agents.dqn.network import QNetwork
from matinee.agents.dqn.settings import DQNSettings
from matinee.learner.algorithm import GradientAlgorithm, Loss
from matinee.learner.backward import share_backward
from matinee.networks.heads import ActionValues
from matinee.networks.torsos import set_evaluation_mode
from matinee.replay.batches import Batch


def _get_samples(values: ActionValues) -> Tensor:
    """Equally likely returns [B, actions, N]. A scalar head has one."""
    return values.q[:, :, None] if values.quantiles is None else values.quantiles


class DQN(GradientAlgorithm):
    config: DQNSettings
    optional_state = (*GradientAlgorithm.optional_state, "target.")

    def __init__(self, network: QNetwork, config: DQNSettings) -> None:
        super().__init__(network, config)
        self.target = copy.deepcopy(network).freeze() if config.target_network else None
        has_modes = (config.network == "custom" or config.spectral_norm) and (config.double or self.target is None)
        self._mode_dependent_modules = [module for module in network.modules() if has_modes and module.training]
        # Two threads would draw from torch's generator in an order that does not repeat.
        self.allows_prefetch = not (config.serial and (config.noisy or config.head == "iqn"))

    def prepare(self, batch: Batch) -> ActionValues | None:
        # A subclass's loss may change the batch first.
        return self.target.predict(batch.next_observations) if self.target and type(self) is DQN else None

    def share_work(self, thread: Executor) -> None:
        # With a smaller network, the actors leave no idle CPU time. A subclass may do several forward passes.
        if self.config.network == "nature" and type(self) is DQN:
            share_backward(self.network.torso, thread)

    def compute_targets(self, batch: Batch, q: Tensor) -> Tensor:
        """Samples of the bootstrapped return [B, N], given the online network's Q-values at `batch.observations`."""
        config, scale = self.config, self.network.value_scale
        bootstrap = self.network if self.target is None else self.target
        # Dropout would add noise to the targets, and batch normalization would use the next observations' statistics.
        with set_evaluation_mode(self._mode_dependent_modules):
            next_values = batch.prepared or bootstrap.predict(batch.next_observations)
            is_double = config.double and config.target_network
            choice_q = self.network(batch.next_observations) if is_double else next_values.q
        rewards = batch.rewards[:, None]
        if config.munchausen_alpha:
            temperature = config.munchausen_tau * scale
            log_policy = losses.compute_log_policy(q, batch.masks, temperature)
            bonus = losses.compute_munchausen_bonus(log_policy, batch.actions, config.munchausen_tau)
            rewards = rewards + config.munchausen_alpha * scale * bonus
            next_log_policy = losses.compute_log_policy(choice_q, batch.next_masks, temperature)
            next_returns = losses.compute_soft_value(_get_samples(next_values), next_log_policy, temperature)
        elif is_double or next_values.quantiles is not None:
            next_actions = losses.mask_actions(choice_q, batch.next_masks).argmax(1)
            next_returns = losses.gather_action_values(_get_samples(next_values), next_actions)
        else:
            next_returns = losses.mask_actions(next_values.q, batch.next_masks).amax(1, keepdim=True)
        targets = rewards + batch.discounts[:, None] * next_returns
        if config.action_gap:
            targets -= config.action_gap * losses.compute_action_gaps(q, batch.masks, batch.actions)
        return targets

    def loss(self, batch: Batch) -> Loss:
        values, scale = self.network.predict(batch.observations), self.network.value_scale
        with torch.no_grad():
            targets = self.compute_targets(batch, values.q)
        if values.quantiles is None:
            predictions = values.q.gather(1, batch.actions[:, None])
            errors = ((predictions - targets) / scale).squeeze(1)
            sample_losses = losses.compute_td_loss(errors, huber=self.config.loss == "huber")
        else:
            predictions = losses.gather_action_values(values.quantiles, batch.actions)
            sample_losses = losses.compute_quantile_loss(predictions / scale, values.fractions, targets / scale)
            errors = (predictions.detach()[:, :, None] - targets[:, None, :]).abs().mean((1, 2)) / scale
        if batch.weights is not None:
            sample_losses = sample_losses * batch.weights
        return Loss(sample_losses.mean(), {"q_value": predictions.detach().mean()}, errors)

    def after_update(self, updates: int) -> None:
        if self.target is not None and updates % self.config.target_period == 0:
            self.target.load_state_dict(self.network.state_dict())
