"""Write RGB frames to an MP4 or a GIF at a given frame rate."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from matinee.errors import import_extra


class Mp4:
    default_seconds = np.inf

    def __init__(self, path: Path, fps: float) -> None:
        self._av = import_extra("av", "video")
        self._file = self._av.open(f"file:{path}", "w", "mp4")  # The prefix keeps a name from being read as a URL.
        self._stream = self._file.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"preset": "veryfast"})

    def add_frame(self, frame: np.ndarray) -> None:
        # Players need the format yuv420p, which needs an even width and height.
        padded = np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")
        if not (codec := self._stream.codec_context).is_open:
            codec.height, codec.width, codec.pix_fmt = *padded.shape[:2], "yuv420p"
        self._file.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(padded, "rgb24")))

    def close(self) -> None:
        self._file.mux(self._stream.encode())
        self._file.close()


class Gif:
    default_seconds = 30
    """Bounded, because Pillow holds all frames in memory."""
    MIN_DELAY_CENTISECONDS = 2
    """Browsers replace a shorter frame delay with a longer default."""

    def __init__(self, path: Path, fps: float) -> None:
        self._pillow = import_extra("PIL.Image", "video")
        self._path, self._fps, self._frame_count = path, fps, 0
        self._frames: list[Any] = []
        self._start_times: list[int] = []

    @property
    def _elapsed_centiseconds(self) -> int:
        return round(100 * self._frame_count / self._fps)

    def add_frame(self, frame: np.ndarray) -> None:
        if not self._start_times or self._elapsed_centiseconds - self._start_times[-1] >= self.MIN_DELAY_CENTISECONDS:
            self._frames.append(self._pillow.fromarray(frame).quantize(method=self._pillow.Quantize.FASTOCTREE))
            self._start_times.append(self._elapsed_centiseconds)
        self._frame_count += 1

    def close(self) -> None:
        delays = np.diff([*self._start_times, self._elapsed_centiseconds]).clip(self.MIN_DELAY_CENTISECONDS) * 10
        first, *others = self._frames
        first.save(self._path, "GIF", save_all=True, append_images=others, duration=delays.tolist(), loop=0)


FORMATS: dict[str, type[Mp4] | type[Gif]] = {".mp4": Mp4, ".gif": Gif}
