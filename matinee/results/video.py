"""Record a video of the first episode of an evaluation."""

import inspect
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from matinee.actors.environments import Environment, wrap_environment_errors
from matinee.actors.vector_envs import GymVectorEnv, PausableAleVectorEnv, StepResult, VectorEnv
from matinee.errors import InputError, create_missing_extra_error
from matinee.results.output import write_atomically
from matinee.results.video_files import FORMATS, Gif, Mp4
from matinee.spaces import Spaces

RGB_OPTIONS: dict[str, Any] = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
ATARI_FPS = 60
DEFAULT_FPS = 30
MIN_SIDE_PIXELS = 256
"""A frame whose longer side is smaller is upscaled by an integer factor, because video players would blur it."""


class VideoRecorder:
    """`open_vector_env` returns a VectorEnv that writes the first episode of env index 0 to `file`."""

    def __init__(self, file: Mp4 | Gif, max_frames: float) -> None:
        self._file, self._remaining_frames = file, max_frames
        self.is_recording = True

    def add_frame(self, frame: Any, is_last: bool = False) -> None:
        if np.ndim(frame) != 3 or np.shape(frame)[2] != 3:
            raise InputError(f"render() must return an RGB image, of shape (height, width, 3), not {np.shape(frame)}")
        scale = math.ceil(MIN_SIDE_PIXELS / max(frame.shape[:2]))
        self._file.add_frame(frame.astype(np.uint8).repeat(scale, 0).repeat(scale, 1))
        self._remaining_frames -= 1
        self.is_recording = self._remaining_frames > 0 and not is_last

    def open_vector_env(self, environment: Environment, spaces: Spaces, seeds: np.ndarray, threads: int) -> VectorEnv:
        if options := environment.vector_arguments:
            return RecordedAleVectorEnv(self, options, seeds, threads)
        vector_env = GymVectorEnv(_enable_rendering(environment), spaces, seeds)
        vector_env.envs[0] = RecordedEnv(vector_env.envs[0], self)
        return vector_env


class RecordedEnv(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, recorder: VideoRecorder) -> None:
        super().__init__(env)
        self._recorder = recorder
        with wrap_environment_errors():
            try:
                recorder.add_frame(env.render())
            except gymnasium.error.DependencyNotInstalled as error:
                raise create_missing_extra_error("pygame", "video") from error

    def step(self, action: Any) -> Any:
        result = _, _, terminated, truncated, _ = self.env.step(action)
        if self._recorder.is_recording:
            self._recorder.add_frame(self.env.render(), is_last=terminated or truncated)
        return result


def _get_video_frame_skip(options: dict[str, Any]) -> int:
    """Return 2 if `frameskip` is even, to max-pool two frames: many games draw a sprite only on every other frame."""
    return options["frameskip"] if options["frameskip"] % 2 else 2


class RecordedAleVectorEnv(PausableAleVectorEnv):
    """ALE's vector environment cannot render, so an RGB copy of env index 0 gets the same seed and actions."""

    def __init__(self, recorder: VideoRecorder, options: dict[str, Any], seeds: np.ndarray, threads: int) -> None:
        super().__init__(options, seeds, threads)
        self._recorder = recorder
        frame_skip = _get_video_frame_skip(options)
        self._frames_per_step = options["frameskip"] // frame_skip
        rgb_options: dict[str, Any] = options | RGB_OPTIONS | {"frameskip": frame_skip}
        rgb_options["autoreset_mode"] = AutoresetMode.NEXT_STEP
        self._rgb_env = ale_py.AtariVectorEnv(num_envs=1, num_threads=1, **rgb_options)
        self._rgb_env.reset(seed=seeds[:1])

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> StepResult:
        for _ in range(self._frames_per_step):
            if self._recorder.is_recording:
                screens, _, terminated, truncated, _ = self._rgb_env.step(actions[:1])
                self._recorder.add_frame(screens[0, 0], is_last=terminated[0] or truncated[0])
        return super().step(actions, active)

    def close(self) -> None:
        self._rgb_env.close()
        super().close()


def _enable_rendering(environment: Environment) -> Environment:
    if environment.factory and "render_mode" not in inspect.signature(environment.factory).parameters:
        return environment
    return replace(environment, kwargs=environment.kwargs | {"render_mode": "rgb_array"})


def _get_frame_rate(environment: Environment) -> float:
    if options := environment.vector_arguments:
        return ATARI_FPS / _get_video_frame_skip(options)
    with wrap_environment_errors(), closing(environment.make()) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError(f"{environment.name} cannot be recorded: it has no render mode rgb_array")
        if _enable_rendering(environment) is environment and env.render_mode != "rgb_array":
            raise InputError(f"{environment.name} must take render_mode, or make its environment with rgb_array")
        return env.metadata.get("render_fps") or DEFAULT_FPS


@contextmanager
def record_video(environment: Environment, path: Path, seconds: float | None = None) -> Iterator[VideoRecorder]:
    if (file_class := FORMATS.get(path.suffix.lower())) is None:
        raise InputError(f"the video's file name must end in {' or '.join(FORMATS)}, not {path}")
    if seconds is not None and not seconds > 0:
        raise InputError(f"video_seconds must be above 0, not {seconds}")
    fps = _get_frame_rate(environment)
    with write_atomically(path) as temporary_path:
        file = file_class(temporary_path, fps)
        yield VideoRecorder(file, fps * (seconds or file_class.default_seconds))
        file.close()
