"""An environment whose observation identifies its origin, so that any transition can be checked on its own.

An observation encodes (env_id, episode, step, the episode's actions so far). Lengths, endings, rewards and masks are
plain functions of those. `python -m matinee train counting_env:Counting-v0` trains on it.
"""

from typing import NamedTuple

import gymnasium
import numpy as np

ACTIONS, STACK, SIDE = 4, 4, 64
SMALL_BTR = dict(
    network="resnet", spectral_norm=True, pooled_size=3, head="iqn", quantiles=4, noisy=True, dueling=True,
    munchausen_alpha=0.9, prioritized=True, max_gradient_norm=10.0,
)  # fmt: skip


class State(NamedTuple):
    env_id: int
    episode: int
    step: int
    history: int
    """The actions so far, as the digits of a number in base 4."""

    @property
    def length(self):
        return 1 + (7 * self.env_id + 5 * self.episode) % 11

    @property
    def is_terminal(self):
        return self.step == self.length and (self.env_id + self.episode) % 3 != 0

    @property
    def mask(self):
        return np.arange(ACTIONS) != (self.episode + self.step) % ACTIONS

    @property
    def reward(self):
        """For the step that led here."""
        return self.step + self.history % ACTIONS / 4

    def advance(self, action):
        return self._replace(step=self.step + 1, history=self.history * ACTIONS + int(action))

    def rewind(self, steps):
        return self._replace(step=self.step - steps, history=self.history // ACTIONS**steps)

    def encode(self, stacked):
        if not stacked:
            return np.array(self, np.float32)
        frames = np.zeros((STACK, SIDE, SIDE), np.uint8)
        for age in range(min(STACK, self.step + 1)):
            frames[-1 - age] = np.tile(np.array(self.rewind(age), np.int32).view(np.uint8), SIDE // 16)
        return frames

    @staticmethod
    def decode(observation):
        numbers = observation if observation.ndim == 1 else observation[-1, 0, :16].view(np.int32)
        return State(*map(int, numbers))


class CountingEnv(gymnasium.Env):
    """Writes every observation, and every mask, into the same array."""

    action_space = gymnasium.spaces.Discrete(ACTIONS)

    def __init__(self, stacked=False, masked=False):
        self._stacked, self._masked = stacked, masked
        self._observation, self._mask = State(0, 0, 0, 0).encode(stacked), np.ones(ACTIONS, np.int8)
        self.observation_space = gymnasium.spaces.Box(
            0, 255 if stacked else 2**24, self._observation.shape, self._observation.dtype.type
        )

    def _enter_state(self, state):
        self._state, self._observation[:], self._mask[:] = state, state.encode(self._stacked), state.mask
        return self._observation, {"action_mask": self._mask} if self._masked else {}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            return self._enter_state(State(seed % 2**20, 0, 0, 0))
        return self._enter_state(State(self._state.env_id, self._state.episode + 1, 0, 0))

    def step(self, action):
        assert not self._masked or self._state.mask[action], "a forbidden action was taken"
        state = self._state.advance(action)
        observation, info = self._enter_state(state)
        return observation, state.reward, state.is_terminal, state.step == state.length and not state.is_terminal, info


gymnasium.register("Counting-v0", CountingEnv)


def assert_true_transitions(batch, gamma, n_step):
    """Assert that every row is a transition that occurred, and return the states that the rows start from."""
    rows = type(batch)(*(column.cpu().numpy() if hasattr(column, "cpu") else column for column in batch))
    states = []
    for index, (observation, next_observation) in enumerate(
        zip(rows.observations, rows.next_observations, strict=True)
    ):
        state, last = State.decode(observation), State.decode(next_observation)
        reward_count = min(n_step, state.length - state.step)
        assert reward_count > 0 and last.rewind(reward_count) == state, (state, last)
        path = [last.rewind(age) for age in reversed(range(reward_count))]
        assert path[0] == state.advance(rows.actions[index])
        assert abs(rows.rewards[index] - sum(gamma**k * later.reward for k, later in enumerate(path))) < 1e-4
        assert abs(rows.discounts[index] - (0 if last.is_terminal else gamma**reward_count)) < 1e-6
        assert observation.tobytes() == state.encode(observation.ndim > 1).tobytes()
        assert next_observation.tobytes() == last.encode(observation.ndim > 1).tobytes()
        if rows.masks is not None:
            assert (rows.masks[index] == state.mask).all() and (rows.next_masks[index] == last.mask).all()
        states.append(state)
    return states


def assert_complete_and_ordered(states):
    """Assert that each environment's states are its first steps, in order, each once."""
    expected = {}
    for state in states:
        assert (state.episode, state.step) == expected.get(state.env_id, (0, 0))
        is_over = state.step + 1 == state.length
        expected[state.env_id] = (state.episode + 1, 0) if is_over else (state.episode, state.step + 1)


def create_counting_job(stacked=False, masked=False, **settings):
    """A small job on this environment. Stacked observations are stored frame by frame, as Atari's are."""
    from matinee.actors.environments import Environment
    from matinee.agents import get_known_settings, load_agent
    from matinee.run.job import Job
    from matinee.spaces import Part, Spaces

    example = State(0, 0, 0, 0).encode(stacked)
    spaces = Spaces(
        (Part((), example.shape, str(example.dtype)),), ACTIONS, stack=STACK if stacked else 1, masked=masked
    )
    defaults = dict(
        serial=True, actors=1, lanes=3, segment_steps=5, gamma=0.5, n_step=3, capacity=100, warmup=30, batch=8,
        samples_per_step=2, network="small" if stacked else "mlp", hidden=8, device="cpu", precision="fp32",
    )  # fmt: skip
    environment = Environment("Counting", {"stacked": stacked, "masked": masked}, factory=CountingEnv)
    agent = load_agent(settings.get("algo", "dqn"))
    unknown = settings.keys() - get_known_settings(agent).keys()
    assert not unknown, unknown
    return Job(agent, agent.create_config(defaults | settings), environment, spaces)


def open_store(job, store=None, **status):
    """The store, in memory by default, holding the job's run and nothing else."""
    from matinee.replay.memory_store import MemoryStore
    from matinee.replay.store import Status

    store = store or MemoryStore()
    store.create(job.layout, Status(**status), [])
    return store


def play_segments(actor, segments):
    final_count = actor.segments_sent + segments
    while actor.segments_sent < final_count:
        assert actor.step(), "the actor is waiting"
