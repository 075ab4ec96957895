"""Termination analysis. With gamma = 1, it determines whether a state's value is defined.

The value is defined if the episode terminates or becomes idle, that is, continues forever with zero reward.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from matinee.planning.mdp import Mdp


def find_recurrent_states(chain: sparse.csr_array, can_terminate: np.ndarray) -> np.ndarray:
    """(S,) mask of the recurrent states of the Markov `chain` (S, S). `can_terminate` (S,) states are transient."""
    component_count, component = connected_components(chain, connection="strong")
    source, target = chain.nonzero()
    transient = np.zeros(component_count, dtype=bool)
    transient[component[can_terminate]] = True
    transient[component[source[component[source] != component[target]]]] = True
    return ~transient[component]


def find_idle_actions(mdp: Mdp, allowed: np.ndarray) -> np.ndarray:
    """(A, S) mask of the `allowed` actions (A, S) that have zero reward and can be followed by such actions forever."""
    zero_reward = allowed & (mdp.rewards == 0)
    worklist = np.flatnonzero(~zero_reward.any(axis=0)).tolist()
    if not worklist or not zero_reward.any():
        return zero_reward
    # The worklist of non-idle states visits each transition once. Vectorized code needs one pass per state of a chain.
    incoming = mdp.transitions.tocsc()
    offsets, pairs = incoming.indptr.tolist(), incoming.indices.tolist()
    idle, idle_counts, state_count = zero_reward.ravel().tolist(), zero_reward.sum(axis=0).tolist(), mdp.state_count
    while worklist:
        target = worklist.pop()
        for pair in pairs[offsets[target] : offsets[target + 1]]:
            if idle[pair]:
                idle[pair] = False
                state = pair % state_count
                idle_counts[state] -= 1
                if not idle_counts[state]:
                    worklist.append(state)
    return np.array(idle).reshape(zero_reward.shape)


def find_proper_policy(mdp: Mdp, allowed: np.ndarray, idle_actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A shortest-path policy (S,) of `allowed` actions (A, S), and a mask (S,) of the states with no path to a goal.

    The goals, by priority: termination with a positive reward, any other termination, one of `idle_actions` (A, S).
    """
    size = mdp.state_count
    terminates = mdp.termination_probability > 0
    # A lower-priority goal costs more than the longest path to a higher-priority one.
    goal_masks = [terminates & (mdp.rewards > 0), terminates, idle_actions]
    goal_cost = np.select(goal_masks, [1, size + 1, 2 * size + 1], np.inf)
    goal_cost[~allowed] = np.inf
    min_cost = goal_cost.min(axis=0)
    goals = np.flatnonzero(np.isfinite(min_cost))
    source, target = mdp.mix_transitions(allowed).nonzero()
    # Search the reversed graph from an extra node, at index `size`, that has an edge to every goal state.
    edges = np.r_[target, np.full(len(goals), size)].astype(np.int32), np.r_[source, goals].astype(np.int32)
    graph = sparse.csr_array((np.r_[np.ones(len(source)), min_cost[goals]], edges), shape=(size + 1, size + 1))
    distance = dijkstra(graph, indices=size)[:size]
    no_path = np.isinf(distance)
    distance[no_path] = 3 * size + 1

    pair, target = mdp.transitions.nonzero()
    reduces_distance = goal_cost == distance
    reduces_distance.ravel()[pair[distance[target] < distance[pair % size]]] = True
    # Minimize the expected distance: an action that only rarely reduces it could take 2^S steps to reach a goal.
    expected = mdp.compute_expectation(distance)
    expected += mdp.termination_probability * np.where(terminates & allowed, goal_cost, 0)
    return np.where(allowed & (reduces_distance | no_path), expected, np.inf).argmin(axis=0), no_path
