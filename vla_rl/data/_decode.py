"""Chosen frames of a video, and stills, as upright RGB."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from vla_rl._support.errors import Unusable
from vla_rl.data._recording import stamp

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".gif")
STILL_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
# FFmpeg goes by content, and would follow a playlist that is named .mp4 to other files and hosts.
_ONLY_VIDEOS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,gif,h264", "protocol_whitelist": "file"}
_ONLY_STILLS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF")


@dataclass(frozen=True)
class Timeline:
    """Where a video's frames are. Headers often lack the count or misstate it, so this comes from the packets."""

    count: int
    fps: float | None
    tick: float  # seconds
    times: np.ndarray | None  # in ticks, for each frame; None if the container cannot seek exactly
    keys: np.ndarray  # the frames from which decoding can start

    def frame_at(self, seconds: float) -> int:
        """The frame that is shown `seconds` after the first."""
        if self.times is None:
            return round(seconds * (self.fps or 0))
        return int(np.searchsorted(self.times, self.times[0] + (seconds - 0.5 / (self.fps or 1000)) / self.tick))


def timeline(path: Path) -> Timeline:
    return _timeline(path, stamp(path))


def read_video(path: Path, indices: list[int]) -> Iterator[np.ndarray]:
    """The frames at ascending `indices`. It seeks past what it need not decode."""
    line, converter = timeline(path), VideoReformatter()
    if indices[-1] >= line.count:
        raise Unusable(f"{path.name} ends after {line.count} frames, and frame {indices[-1]} is needed.")
    with _open(path) as video:
        frames, at = video.decode(video=0), -1
        for index in indices:
            key = line.keys[np.searchsorted(line.keys, index, "right") - 1]
            if line.times is not None and key > at + 1:
                video.seek(int(line.times[key]), stream=video.streams.video[0])
                frames = video.decode(video=0)
            for frame in frames:
                at = at + 1 if line.times is None else int(np.searchsorted(line.times, frame.pts or 0))
                if at >= index:
                    break
            if at != index or frame.is_corrupt:
                raise Unusable(f"{path.name} is damaged at frame {index}.")
            yield np.rot90(converter.reformat(frame, format="rgb24").to_ndarray(), round(frame.rotation / 90))


def read_still(file: Path | IO[bytes]) -> np.ndarray:
    with Image.open(file, formats=_ONLY_STILLS) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB"))


def _open(path: Path) -> InputContainer:
    # An absolute path is never taken for a URL.
    video = av.open(str(path.absolute()), container_options=_ONLY_VIDEOS, metadata_errors="ignore")
    if not video.streams.video or video.streams.video[0].codec_context is None:
        video.close()
        raise Unusable(f"{path.name} holds no video that can be decoded.")
    video.streams.video[0].codec_context.thread_count = 1  # callers read several episodes at once
    return video


@functools.lru_cache(32)
def _timeline(path: Path, _: tuple[int, int]) -> Timeline:
    with _open(path) as video:
        stream = video.streams.video[0]
        rate, tick = stream.average_rate or stream.guessed_rate, float(stream.time_base or 1)
        fps = float(rate) if rate else None
        if video.format.name.startswith(("mov", "matroska")):
            packets = [
                (packet.pts or 0, packet.is_keyframe, packet.duration or 0)
                for packet in video.demux(stream)
                if packet.size and not packet.is_discard  # a trimmed video keeps packets that it never shows
            ]
            times, keys, spans = np.array(sorted(packets), np.int64).reshape(-1, 3).T
            if not len(times):
                raise Unusable(f"{path.name} has no frames.")
            if len(times) < stream.frames and times[-1] + 2 * spans[-1] - times[0] < (stream.duration or 0):
                raise Unusable(f"{path.name} ends after {len(times)} of its {stream.frames} frames. Copy it again.")
            if np.diff(times).all():
                return Timeline(len(times), fps, tick, times.copy(), np.union1d(np.flatnonzero(keys), [0]))
    with _open(path) as video:
        return Timeline(sum(1 for _ in video.decode(video=0)), fps, tick, None, np.zeros(1, np.int64))
