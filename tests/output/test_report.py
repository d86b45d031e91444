import base64
import io
import re
import subprocess
import sys

import av
import numpy as np
from PIL import Image

from vla_rl._output.report import Report


def embedded(report, folder):
    report.write(folder)
    return [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)"', (folder / "report.html").read_text())]


def test_stills_and_films_hold_their_frames(tmp_path):
    frames = np.repeat(np.uint8([0, 80, 160, 240]), 33 * 47 * 3).reshape(4, 33, 47, 3)  # with odd sides
    report = Report("Media")
    report.still(frames[2], "A still")
    report.video(frames, 20, "A film")
    report.clip(frames, {"progress": np.array([0, np.nan, 0.5, 1])}, "A clip")
    still, film, clip = embedded(report, tmp_path)
    np.testing.assert_array_equal(Image.open(io.BytesIO(still)), frames[2])
    for data, fps in ((film, 20), (clip, 2)):
        with av.open(io.BytesIO(data)) as video:
            assert (video.streams.video[0].format.name, video.streams.video[0].average_rate) == ("yuv420p", fps)
            shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
        np.testing.assert_allclose(shades, [0, 80, 160, 240], atol=4)
    assert b"subme=2" in film  # x264 notes its options, and this one shows the fast preset


def test_results_and_reports_import_no_media_library():
    code = "import sys, vla_rl._output.runs, vla_rl._output.report, vla_rl._distributed.collective; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"av", "imageio", "h5py", "pyarrow", "msgpack", "scipy", "matplotlib"} & set(loaded)
