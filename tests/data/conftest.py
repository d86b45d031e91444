"""Frames that show their own number, as eight black or white bars."""

import av
import numpy as np
import pytest


def _numbered(number, height=64, width=64):
    bars = 255 * (number >> (np.arange(width) * 8 // width) & 1)
    return np.broadcast_to(bars[None, :, None], (height, width, 3)).astype(np.uint8)


@pytest.fixture(scope="session")
def numbered():
    return _numbered


@pytest.fixture(scope="session")
def numbers():
    def read(frames):
        middles = ((np.arange(8) + 0.5) * frames.shape[2] / 8).astype(int)
        return ((frames[:, :, middles].mean((1, 3)) > 127) @ (1 << np.arange(8))).tolist()

    return read


@pytest.fixture(scope="session")
def film():
    def write(path, shown=range(3), codec="h264", shape=(64, 64), times=None, muxer=None, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w", container_options=muxer) as video:
            stream = video.add_stream(codec, 25 if codec == "mpeg2video" else 10, options)
            stream.height, stream.width = shape
            stream.pix_fmt = "yuv444p" if shape[1] % 2 else "yuv420p"
            for index, number in enumerate(shown):
                frame = av.VideoFrame.from_ndarray(_numbered(number, *shape), format="rgb24")
                frame.pts = index if times is None else times[index]
                video.mux(stream.encode(frame))
            video.mux(stream.encode())
        return path

    return write
