"""Chosen frames of a video, and stills, as upright RGB."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from vla_rl._support.errors import Unusable
from vla_rl.data._recording import FileVersion

_SEEKABLE_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm")
_STREAM_SUFFIXES = (".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".flv", ".wmv", ".h264", ".gif")
VIDEO_SUFFIXES = _SEEKABLE_SUFFIXES + _STREAM_SUFFIXES
STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
# FFmpeg goes by content, and would follow a playlist that is named .mp4 to other files and hosts.
_ONLY_VIDEOS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,gif,h264",
    "protocol_whitelist": "file",
}
_ONLY_STILLS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF")
_SEEKABLE = ("mov", "matroska")  # containers whose packets have exact times
# From version 17 on, PyAV would start a pool of threads to convert each frame, which takes longer than the work.
_NO_THREADS: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
_PACKET = np.dtype([("time", np.int64), ("is_key", bool), ("duration", np.int64)])


@dataclass(frozen=True)
class Timeline:
    """Where a video's frames are. Headers often lack the count or misstate it, so this comes from the packets."""

    count: int
    fps: float | None
    tick: float  # seconds
    times: np.ndarray | None  # in ticks, for each frame; None if the container cannot seek exactly
    keyframes: np.ndarray  # the frames from which decoding can start

    def frame_at(self, seconds: float) -> int:
        """Return the frame that is shown `seconds` after the first."""
        if self.times is None:
            return round(seconds * (self.fps or 0))
        half_a_frame = 0.5 / (self.fps or 1000)
        return int(np.searchsorted(self.times, self.times[0] + (seconds - half_a_frame) / self.tick))

    def keyframe_for(self, index: int) -> int:
        """Return the last frame up to `index` from which decoding can start."""
        return int(self.keyframes[np.searchsorted(self.keyframes, index, "right") - 1])


def read_timeline(path: Path) -> Timeline:
    """Return a video's timeline. The last few are remembered."""
    return _read_timeline(FileVersion.of(path))


def read_video(path: Path, indices: list[int]) -> Iterator[np.ndarray]:
    """Yield the frames at ascending `indices`, seeking past those that need not be decoded."""
    timeline = read_timeline(path)
    if indices[-1] >= timeline.count:
        raise Unusable(f"{path.name} ends after {timeline.count} frames, and frame {indices[-1]} is needed.")
    converter = VideoReformatter()
    with _open(path) as video:
        frames = video.decode(video=0)
        position = -1  # of the frame that was decoded last
        matrix = None
        for index in indices:
            keyframe = timeline.keyframe_for(index)
            if timeline.times is not None and keyframe > position + 1:
                video.seek(int(timeline.times[keyframe]), stream=video.streams.video[0])
                frames = video.decode(video=0)
            for frame in frames:
                if timeline.times is None:
                    position += 1
                else:
                    position = int(np.searchsorted(timeline.times, frame.pts or 0))
                if position >= index:
                    break
            if position != index or frame.is_corrupt:
                raise Unusable(f"{path.name} is damaged at frame {index}.")
            if matrix is None:
                matrix = _display_matrix(frame)
            yield _as_displayed(converter.reformat(frame, format="rgb24", **_NO_THREADS).to_ndarray(), matrix)


def read_still(file: Path | IO[bytes]) -> np.ndarray:
    """Return a picture as uint8 [h, w, 3], turned as its metadata say."""
    with Image.open(file, formats=_ONLY_STILLS) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB"))


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return M [2, 2], in any unit, such that the stored pixel (x, y) is shown at (x, y) @ M."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return np.eye(2)
    return np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].astype(float)


def _as_displayed(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return a frame turned and mirrored as the matrix says, to the nearest quarter turn."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):  # x becomes y, and y becomes x
        pixels = pixels.swapaxes(0, 1)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels


def _open(path: Path) -> InputContainer:
    # An absolute path is never taken for a URL.
    video = av.open(str(path.absolute()), container_options=_ONLY_VIDEOS, metadata_errors="ignore")
    if not video.streams.video or video.streams.video[0].codec_context is None:
        video.close()
        raise Unusable(f"{path.name} holds no video that can be decoded.")
    video.streams.video[0].codec_context.thread_count = 1  # callers read several episodes at once
    return video


@functools.lru_cache(32)
def _read_timeline(file: FileVersion) -> Timeline:
    with _open(file.path) as video:
        stream = video.streams.video[0]
        rate = stream.average_rate or stream.guessed_rate
        fps = float(rate) if rate else None
        tick = float(stream.time_base or 1)
        if video.format.name.startswith(_SEEKABLE):
            packets = _read_packets(video, file.path.name)
            if np.diff(packets["time"]).all():  # each frame has a time of its own
                keyframes = np.union1d(np.flatnonzero(packets["is_key"]), [0])
                return Timeline(len(packets), fps, tick, packets["time"].copy(), keyframes)
    with _open(file.path) as video:
        count = sum(1 for _ in video.decode(video=0))
    return Timeline(count, fps, tick, times=None, keyframes=np.zeros(1, np.int64))


def _read_packets(video: InputContainer, name: str) -> np.ndarray:
    """Return a `_PACKET` for each frame, in the order in which they are shown."""
    stream = video.streams.video[0]
    stored = [
        (packet.is_discard, (packet.pts or 0, packet.is_keyframe, packet.duration or 0))
        for packet in video.demux(stream)
        if packet.size
    ]
    shown = [packet for is_hidden, packet in stored if not is_hidden]  # a trimmed video keeps some that it never shows
    if not shown:
        raise Unusable(f"{name} has no frames.")
    packets = np.array(sorted(shown), _PACKET)
    span = packets["time"][-1] - packets["time"][0] + 2 * packets["duration"][-1]  # with one frame of slack
    if len(stored) < stream.frames and span < (stream.duration or 0):
        raise Unusable(f"{name} ends after {len(packets)} of its {stream.frames} frames. Copy it again.")
    return packets
