"""Losses and their parts, as pure functions of tensors. B is the batch size and A the number of actions."""

import torch
from torch import Tensor
from torch.nn import functional

MASKED_LOGIT = -1e9
"""Finite, so that the entropy and its gradient are too."""
MAX_IMPORTANCE_RATIO = 2.0
MIN_MUNCHAUSEN_BONUS = -1


def mask_actions(q: Tensor, masks: Tensor | None) -> Tensor:
    """`q` [B, A] with -inf for the actions that `masks` [B, A] forbids."""
    return q if masks is None else q.masked_fill(~masks, -torch.inf)


def gather_action_values(values: Tensor, actions: Tensor) -> Tensor:
    """From `values` [B, A, N] and `actions` [B]: [B, N]."""
    return values.gather(1, actions[:, None, None].expand(-1, 1, values.shape[2])).squeeze(1)


def compute_log_policy(q: Tensor, masks: Tensor | None, temperature: float | Tensor) -> Tensor:
    """log softmax(q / temperature) [B, A] over the allowed actions; -inf for the others."""
    return (mask_actions(q, masks) / temperature).log_softmax(1)


def compute_soft_value(values: Tensor, log_policy: Tensor, temperature: float | Tensor) -> Tensor:
    """Σ_a π(a) (values(a) - temperature · log π(a)), from `values` [B, A, N] and `log_policy` [B, A]: [B, N]."""
    policy = log_policy.exp()
    entropy = -torch.xlogy(policy, policy).sum(1, keepdim=True)
    return (policy[:, :, None] * values).sum(1) + temperature * entropy


def compute_munchausen_bonus(log_policy: Tensor, actions: Tensor, tau: float) -> Tensor:
    """τ log π(a|s) [B, 1], clipped at -1 (Vieillard et al. 2020), from `log_policy` [B, A] and `actions` [B]."""
    return (tau * log_policy.gather(1, actions[:, None])).clamp(min=MIN_MUNCHAUSEN_BONUS)


def compute_action_gaps(q: Tensor, masks: Tensor | None, actions: Tensor) -> Tensor:
    """max_b Q(s, b) - Q(s, a) [B, 1] (Bellemare et al. 2016), from `q` [B, A] and `actions` [B]."""
    return mask_actions(q, masks).amax(1, keepdim=True) - q.gather(1, actions[:, None])


def compute_td_loss(errors: Tensor, huber: bool) -> Tensor:
    """Half the square of each TD error, or with `huber` the Huber loss with δ = 1."""
    if huber:
        return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return 0.5 * errors.square()


def compute_quantile_loss(quantiles: Tensor, fractions: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss [B] with κ = 1 (Dabney et al. 2018), summed over quantiles and averaged over targets.

    `quantiles` and `fractions` are [B, N], and `targets` are [B, M] samples of the return.
    """
    errors = targets[:, None, :] - quantiles[:, :, None]
    return ((fractions[:, :, None] - (errors < 0).float()).abs() * compute_td_loss(errors, huber=True)).mean(2).sum(1)


def evaluate_categorical(logits: Tensor, masks: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities [B] of `actions` [B], and the entropies [B], under `logits` [B, A]."""
    log_policy = (logits if masks is None else logits.masked_fill(~masks, MASKED_LOGIT)).log_softmax(1)
    entropy = -(log_policy.exp() * log_policy).sum(1)
    return log_policy.gather(1, actions[:, None])[:, 0], entropy


def gather_episode_returns(returns: Tensor, times: Tensor) -> Tensor:
    """For each step [B], the return from its trajectory's first step."""
    return returns[torch.arange(len(times), device=times.device) - times]


def compute_policy_loss(log_probs: Tensor, behaviour_log_probs: Tensor, advantages: Tensor) -> Tensor:
    """-ρ · A · log π(a|s) for each step [B], where ρ = π / μ corrects for older weights μ, and is 1 without lag."""
    ratios = (log_probs.detach() - behaviour_log_probs).exp().clamp(max=MAX_IMPORTANCE_RATIO)
    return -ratios * advantages.detach() * log_probs
