import os
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import mujoco
import pytest

from vla_rl import UserError
from vla_rl._support.files import cache_dir
from vla_rl.sim._jit import kernel
from vla_rl.sim._official import libero
from vla_rl.sim._scenes import assets, bundle
from vla_rl.sim.tasks import resolve_tasks

(TASK,) = resolve_tasks("libero_object/0")


def test_two_processes_fill_an_empty_cache_at_once_without_opengl_or_stray_files(run_python, make_env, tmp_path):
    expected = make_env().reset(options={"start": 0})[1]["sim_state"][0].sum()
    cache, home, blocked = tmp_path / "cache", tmp_path / "home", tmp_path / "blocked"
    for folder in (cache, home, blocked):
        folder.mkdir()
    (cache / "kernels").symlink_to(cache_dir() / "kernels")
    for module in ("OpenGL", "cv2"):
        (blocked / f"{module}.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    code = """
import gymnasium, vla_rl
env = gymnasium.make_vec("vla_rl/Libero-v0", tasks="libero_object/0", cameras=())
print(float(env.reset(options={"start": 0})[1]["sim_state"][0].sum()))
"""
    env = {"VLA_RL_CACHE": cache, "VLA_RL_ASSETS": assets.ensure_assets(), "HOME": home, "PYTHONPATH": blocked}
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: float(run_python(code, **env)), range(2))) == [expected] * 2
    assert not (home / ".libero").exists()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:9000] + b"x" * 9 + data[9009:], lambda data: b""]
)
def test_a_damaged_bundle_names_itself_and_the_remedy(make_env, tmp_path, monkeypatch, damage):
    make_env()
    intact = bundle.bundle_path(TASK).read_bytes()
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    bundle.bundle_path(TASK).parent.mkdir(parents=True)
    bundle.bundle_path(TASK).write_bytes(damage(intact))
    with pytest.raises(UserError, match=r"0\.npz is damaged.*Delete"):
        make_env()


def test_a_damaged_asset_is_named(tmp_path, monkeypatch):
    copy = shutil.copytree(assets.ensure_assets(), tmp_path / "assets", copy_function=os.symlink)
    victim = copy / "articulated_objects" / "microwave.xml"
    half = victim.read_bytes()[:100]
    victim.unlink()
    victim.write_bytes(half)
    monkeypatch.setenv("VLA_RL_ASSETS", str(copy))
    with pytest.raises(UserError, match=r"1 LIBERO asset files .* articulated_objects/microwave\.xml"):
        assets.ensure_assets()


def test_a_half_finished_download_leaves_nothing(tmp_path, monkeypatch):
    def half(folder):
        (folder / "textures").mkdir(parents=True)

    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    monkeypatch.setattr(assets, "find_assets", lambda: None)
    monkeypatch.setattr(assets, "_from_hub", lambda folder: False)
    monkeypatch.setattr(assets, "_from_wheels", half)
    with pytest.raises(UserError, match="Run again"):
        assets.ensure_assets()
    assert not [entry for entry in tmp_path.iterdir() if entry.is_dir()]


def test_a_start_file_can_build_nothing_but_an_array(tmp_path):
    with zipfile.ZipFile(tmp_path / "starts", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(os.getcwd))
    with pytest.raises(UserError, match=r"asks for \w+\.getcwd"):
        libero.read_starts(tmp_path / "starts")


def test_another_mujoco_is_refused(make_env, monkeypatch):
    monkeypatch.setattr(mujoco, "__version__", "3.3.3")
    with pytest.raises(UserError, match=r"pip install mujoco==3\.3\.2"):
        make_env()


def double(number):
    return 2 * number


def run_kernel():
    """Return whether a kernel that is made anew, as in another process, came from the cache."""
    compiled = kernel("_jit.py")(double)
    assert compiled(21) == 42
    return bool(compiled.stats.cache_hits)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_kernel_file_is_compiled_again_and_mended(tmp_path, monkeypatch, suffix, kept):
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    run_kernel()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(kept * file.stat().st_size))
    assert [run_kernel(), run_kernel()] == [False, True]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()  # permissions would not stop root, but a file in a folder's place does
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path / "file"))
    assert [run_kernel(), run_kernel()] == [False, False]
    assert "".join(capsys.readouterr()).count("VLA_RL_CACHE") == 1
