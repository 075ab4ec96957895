import sys

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from results.toys import QUICK, Bandit, FadeInEnv

import matinee
from matinee.actors.environments import describe_environment, find_environment
from matinee.results.video import VideoRecorder


@pytest.fixture(scope="module")
def fade_in_run(tmp_path_factory):
    return matinee.train(FadeInEnv, out=tmp_path_factory.mktemp("fade"), **QUICK).history.folder


def read_video(path):
    """Return its frames, and its duration in seconds."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            timed_frames = [
                (np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
            ]
        assert min(delay for _, delay in timed_frames) >= 20
        return [frame for frame, _ in timed_frames], sum(delay for _, delay in timed_frames) / 1000
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], file.duration / 1e6


@pytest.mark.parametrize("name", ["a.mp4", "new directory/é:%d.mp4", "a.gif"])
def test_a_video_shows_the_first_episode_to_its_end_at_its_real_speed(fade_in_run, tmp_path, name):
    matinee.evaluate(fade_in_run, env=FadeInEnv, episodes=5, video=tmp_path / name)
    frames, seconds = read_video(tmp_path / name)
    assert [frame.mean() for frame in frames] == pytest.approx(range(0, 120, 10), abs=3)
    assert seconds == pytest.approx(12 / 4)


@pytest.mark.parametrize("fps", [30, 120])
def test_a_gif_keeps_its_duration_at_frame_rates_that_its_delays_cannot_express(fade_in_run, tmp_path, fps):
    def make_env(render_mode=None):
        return FadeInEnv(render_mode, length=23, fps=fps)

    matinee.evaluate(fade_in_run, env=make_env, episodes=1, video=tmp_path / "a.gif")
    assert read_video(tmp_path / "a.gif")[1] == pytest.approx(24 / fps, abs=0.011)


def test_video_seconds_ends_the_video_but_not_the_episode(fade_in_run, tmp_path):
    result = matinee.evaluate(fade_in_run, env=FadeInEnv, episodes=1, video=tmp_path / "a.mp4", video_seconds=1)
    assert (len(read_video(tmp_path / "a.mp4")[0]), result.returns) == (4, [11])


@pytest.mark.parametrize("env", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_an_atari_video_shows_the_same_episode_that_is_scored(env):
    class FrameList(list):
        add_frame = list.append

    environment, frames, random = find_environment(env, {}), FrameList(), np.random.default_rng(0)
    recorder = VideoRecorder(frames, np.inf)
    vector_env = recorder.open_vector_env(
        environment, describe_environment(environment)[0], np.array([2**30 + 5, 7]), 1
    )
    steps = 1
    while 0 not in vector_env.step(random.integers(4, size=2)).finished:
        steps += 1
        # The strip with the paddle and the ball, as the agent sees it.
        recorded = np.array(Image.fromarray(frames[-1]).convert("L").resize((84, 84), Image.Resampling.BOX), int)
        assert abs(recorded - vector_env.current.observations[0, -1])[40:].mean() < 1
        assert recorder.is_recording
    vector_env.close()
    assert not recorder.is_recording and len(frames) in (2 * steps - 1, 2 * steps)
    assert frames[0].shape == (420, 320, 3) and (frames[0][..., 0] != frames[0][..., 2]).any()


def test_a_video_that_cannot_be_recorded_is_refused_and_leaves_no_file(fade_in_run, tmp_path, monkeypatch):
    bandit = matinee.train(Bandit, out=tmp_path / "bandit", **QUICK).history.folder
    monkeypatch.setitem(sys.modules, "av", None)
    for directory, env, name, message in [
        (fade_in_run, FadeInEnv, "a.avi", "must end in .mp4 or .gif"),
        (fade_in_run, FadeInEnv, "a.mp4", r'pip install "\.\[video\]"'),
        (fade_in_run, lambda: FadeInEnv(), "a.gif", "must take render_mode"),
        (fade_in_run, FadeInEnv, "bandit/config.toml/a.gif", "cannot write"),
        (bandit, Bandit, "a.gif", "no render mode rgb_array"),
    ]:
        with pytest.raises(matinee.InputError, match=message):
            matinee.evaluate(directory, env=env, video=tmp_path / name)
    assert list(tmp_path.iterdir()) == [bandit]
