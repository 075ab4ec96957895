"""The Atari protocol: its options, and its preprocessing for games that ALE's vector environment cannot run."""

import statistics
from collections import deque
from dataclasses import asdict, dataclass, fields
from typing import Any

import ale_py
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from matinee.errors import InputError, format_suggestion
from matinee.spaces import MIN_IMAGE_SIDE

ENTRY_POINTS = ("ale_py.env:AtariEnv", "ale_py:AtariEnv", ale_py.AtariEnv)
STANDARD_FRAME_SKIP = 4
MAX_FRAME_LIMIT = 2**31 - 2
"""ALE counts frames in 32 bits."""
INTEGER_RANGES = {
    "max_num_frames_per_episode": (0, MAX_FRAME_LIMIT), "noop_max": (0, 10_000), "stack_num": (1, 64),
    "img_height": (MIN_IMAGE_SIDE, 1024), "img_width": (MIN_IMAGE_SIDE, 1024), "mode": (0, 255), "difficulty": (0, 3),
    "frameskip": (1, 1000),
}  # fmt: skip
REPLACED_BY_SETTINGS = {
    "reward_clipping": "--clip-rewards", "episodic_life": "--cut-at-lives", "life_loss_info": "--cut-at-lives",
    "num_envs": "--lanes", "num_threads": "--actor-threads",
}  # fmt: skip
EMULATOR_FIELDS = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode", "mode", "difficulty")

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


@dataclass(frozen=True)
class AtariOptions:
    """Named as in ALE. Emulator defaults are those of `AtariEnv`, preprocessing defaults those of `AtariVectorEnv`."""

    repeat_action_probability: float = 0.25
    full_action_space: bool = False
    max_num_frames_per_episode: int = 0
    """0 is no limit."""
    mode: int | None = None
    difficulty: int | None = None
    frameskip: int | tuple[int, int] = STANDARD_FRAME_SKIP
    """A pair (low, high) samples the frame count uniformly from [low, high)."""
    maxpool: bool = True
    img_height: int = 84
    img_width: int = 84
    grayscale: bool = True
    stack_num: int = 4
    noop_max: int = 30
    use_fire_reset: bool = True

    @property
    def mean_frame_skip(self) -> int:
        return self.frameskip if isinstance(self.frameskip, int) else round(statistics.fmean(range(*self.frameskip)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack_num, self.img_height, self.img_width, *(() if self.grayscale else (3,))

    def get_vector_arguments(self) -> dict[str, Any] | None:
        """Return the arguments for `AtariVectorEnv`, or None if it does not support one of these options."""
        arguments = asdict(self)
        if (arguments.pop("mode"), arguments.pop("difficulty")) != (None, None) or not isinstance(self.frameskip, int):
            return None
        return arguments | {"max_num_frames_per_episode": self.max_num_frames_per_episode or MAX_FRAME_LIMIT}

    def describe_protocol(self) -> dict[str, Any]:
        sticky_probability = self.repeat_action_probability
        fire = f"1 frame, ignored with probability {sticky_probability:g}" if sticky_probability else "1 frame"
        variant = {name: getattr(self, name) for name in ("mode", "difficulty") if getattr(self, name) is not None}
        return {
            "sticky_actions": sticky_probability, "frame_skip": self.frameskip, "noop_max": self.noop_max,
            "start_frames": f"0 to {max(self.noop_max - 1, 0)}", "fire_at_reset": fire if self.use_fire_reset else "no",
            "frame_cap": self.max_num_frames_per_episode or None,
        } | variant  # fmt: skip


OPTION_NAMES = tuple(field.name for field in fields(AtariOptions))


def _check_option(name: str, value: Any) -> Any:
    if name == "frameskip" and isinstance(value, list | tuple):
        bounds = tuple(_check_option(name, bound) for bound in value)
        if len(bounds) != 2 or not all(isinstance(bound, int) for bound in bounds) or bounds[0] >= bounds[1]:
            raise InputError(f"frameskip must be a number or an increasing pair, not {value!r}")
        return bounds
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if name in INTEGER_RANGES:
        low, high = INTEGER_RANGES[name]
        if not (is_number and low <= value <= high and value == int(value)):
            raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
        return int(value)
    if name == "repeat_action_probability":
        if not (is_number and 0 <= value <= 1):
            raise InputError(f"{name} must be a number from 0 to 1, not {value!r}")
        return value
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def read_options(spec: EnvSpec, kwargs: dict[str, Any]) -> AtariOptions | None:
    """Return the validated options, or None unless `spec` is an Atari game with screen observations."""
    values = spec.kwargs | kwargs
    if spec.entry_point not in ENTRY_POINTS or values.get("obs_type") == "ram":
        return None
    if values.get("continuous") or values.get("sound_obs"):
        return None
    for name in kwargs.keys() - {*OPTION_NAMES, "render_mode"}:
        flag = REPLACED_BY_SETTINGS.get(name)
        advice = f" Use {flag}." if flag else format_suggestion(name, OPTION_NAMES)
        raise InputError(f"Atari games take {', '.join(OPTION_NAMES)} or obs_type=ram, not {name}.{advice}")
    if "frameskip" not in kwargs and values.get("frameskip") == 1:
        del values["frameskip"]  # An id without a frame skip leaves it to the preprocessing.
    checked = {name: _check_option(name, values[name]) for name in OPTION_NAMES if values.get(name) is not None}
    return AtariOptions(**checked)


def has_wrappers(spec: EnvSpec) -> bool:
    return bool(spec.additional_wrappers or spec.max_episode_steps)


def make_game(spec: EnvSpec, options: AtariOptions, **extra_kwargs: Any) -> gymnasium.Env:
    """Call `gymnasium.make`, and add preprocessing unless the spec's wrappers already change the observation shape."""
    kwargs = {name: getattr(options, name) for name in EMULATOR_FIELDS}
    if not has_wrappers(spec):
        kwargs |= {"frameskip": 1, "obs_type": "grayscale" if options.grayscale else "rgb"}
    elif spec.kwargs.get("frameskip") != 1:
        kwargs["frameskip"] = options.frameskip  # The wrappers expect steps of several frames.
    env = gymnasium.make(spec, disable_env_checker=True, **kwargs, **extra_kwargs)
    if env.observation_space.shape != env.unwrapped.observation_space.shape:
        return env
    return AtariPreprocessing(env, options, skips_frames=kwargs.get("frameskip", 1) == 1)


class AtariPreprocessing(gymnasium.Wrapper):
    """The preprocessing of `AtariVectorEnv`. Gymnasium's wrapper reads the emulator, and so bypasses other wrappers."""

    def __init__(self, env: gymnasium.Env, options: AtariOptions, skips_frames: bool) -> None:
        super().__init__(env)
        self._options, self._skips_frames = options, skips_frames
        self._game: Any = env.unwrapped
        self._stack: deque[np.ndarray] = deque(maxlen=options.stack_num)
        self._screen_count = 2 if options.maxpool else 1
        self.observation_space = gymnasium.spaces.Box(0, 255, options.shape, np.uint8)
        self.metadata = env.metadata | {"render_fps": 60 / options.mean_frame_skip}

    def _push_frame(self, screens: list[np.ndarray]) -> np.ndarray:
        import cv2

        options, screen = self._options, np.maximum.reduce(screens[-self._screen_count :]).astype(np.uint8)
        if options.grayscale == (screen.ndim == 3):
            screen = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY if options.grayscale else cv2.COLOR_GRAY2RGB)
        self._stack.append(cv2.resize(screen, (options.img_width, options.img_height), interpolation=cv2.INTER_AREA))
        return np.array(self._stack)

    def _play_frames(self, action: int, frame_count: int) -> tuple[list[np.ndarray], float, bool, bool, dict[str, Any]]:
        """Step at least once, until the emulator has run `frame_count` frames. A wrapper's step may run several."""
        screens: list[np.ndarray] = []
        last_frame, total_reward = self._game.ale.getEpisodeFrameNumber() + frame_count, 0.0
        while True:
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens, total_reward = [*screens[-1:], screen], total_reward + float(reward)
            if terminated or truncated or self._game.ale.getEpisodeFrameNumber() >= last_frame:
                return screens, total_reward, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        meanings = self._game.get_action_meanings()
        presses_fire = self._options.use_fire_reset and "FIRE" in meanings
        noop_frames = int(self.np_random.integers(max(self._options.noop_max, 1))) - presses_fire
        fire_action = meanings.index("FIRE") if presses_fire else 0
        for action, frame_count in ((fire_action, int(presses_fire)), (0, noop_frames)):
            if frame_count > 0:
                (*_, screen), _, terminated, truncated, info = self._play_frames(action, frame_count)
                if terminated or truncated:
                    screen, info = self.env.reset(options=options)
        self._stack.extend(np.zeros(self._options.shape, np.uint8))
        return self._push_frame([screen]), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        skip = self._options.frameskip if self._skips_frames else 1
        frame_count = skip if isinstance(skip, int) else int(self.np_random.integers(*skip))
        screens, reward, terminated, truncated, info = self._play_frames(action, frame_count)
        return self._push_frame(screens), reward, terminated, truncated, info
