import json
import os
import re
import shutil
import subprocess
import sys
import threading
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl._output.video import VideoWriter
from vla_rl.cli import main
from vla_rl.preferences import PreferenceModel, fit, label
from vla_rl.preferences._page import Page
from vla_rl.preferences._store import Clips, Label, Store
from vla_rl.types import Clip

HOSTILE = "push <b>it</b> <script>document.title = 'ran'</script>"


def pictures(places):
    """A block that stands at each place, from 0 (left) to 1 (right)."""
    frames = np.full((len(places), 64, 64, 3), 40, np.uint8)
    for frame, place in zip(frames, places, strict=True):
        frame[24:40, round(48 * place) : round(48 * place) + 16] = 230
    return frames


def block_store(folder, seed):
    """Further right is better."""
    rng = np.random.default_rng(seed)
    truth = np.linspace(*rng.random((2, 24)), 8, axis=1)
    frames = np.array([pictures(places) for places in truth])
    pairs = rng.integers(24, size=(60, 2))
    columns = (np.zeros((24, 8, 3)), truth, np.diff(truth)[..., None], np.full(24, HOSTILE), np.zeros(24))
    Store.create(folder, Clips(frames, *columns, truth.mean(1) == truth.mean(1).max(), pairs))
    return Store(folder)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("store") for _ in range(3)]
    for seed, folder in enumerate(folders):
        store = block_store(folder, seed)
        for first, second in store.clips.pairs.tolist():
            lead = store.clips.truth[first].mean() - store.clips.truth[second].mean()
            comment = "Go right." if abs(lead) > 0.3 else "A little further."
            store.add(Label(first, second, float(lead > 0) if abs(lead) > 0.1 else 0.5, "truth", comment=comment))
    return folders


@pytest.mark.parametrize("method", ["pebble", "ipl", "reed", "prior", "rapl", "primt", "pearl", "language"])
def test_each_method_orders_new_clips(method, stores, tmp_path):
    borrow = stores[2] if method == "pearl" else None
    score = fit(stores[0], tmp_path, method=method, test=stores[1], borrow=borrow, steps=80)["test"]
    assert score["rate"] >= 0.85


def test_a_model_of_the_first_format_gives_the_same_values(tmp_path):
    clip = Clip({"main": pictures(np.linspace(0, 1, 8))})
    model = PreferenceModel("pebble", 0, _format=1)
    model.features.fit(clip.frames)
    model.save(tmp_path)
    loaded = PreferenceModel.load(tmp_path)
    assert loaded.features.centre.shape == (256 * 4 * 4,) and model.progress(clip, "").any()
    np.testing.assert_array_equal(loaded.progress(clip, ""), model.progress(clip, ""))


def test_the_model_is_a_progress_model(stores, tmp_path):
    assert main(["preferences", "fit", f"store={stores[0]}", "steps=80", f"out={tmp_path / 'model'}"]) == 0
    writer = VideoWriter(tmp_path / "push.mp4", 5, 64, 64, exact=True)
    writer.write(pictures(np.linspace(0.1, 0.9, 9)))
    writer.close()
    words = [f"data={tmp_path / 'push.mp4'}", f"model=preferences:{tmp_path / 'model'}", f"out={tmp_path / 'scored'}"]
    assert main(["progress", "score", *words, "instruction=push"]) == 0
    (episode,) = json.loads((tmp_path / "scored/result.json").read_text())["episodes"]
    assert episode["voc"] > 0.85 and episode["progress"][-1] > 0.6


def test_the_truth_labels_the_simulators_episodes(spoiled, tmp_path):
    assert label(spoiled, tmp_path, labeller="truth", labels=30, same_time=1)["labels"] == 30
    store = Store(tmp_path)
    for each in store.labels:
        lead = store.clips.truth[each.first].mean() - store.clips.truth[each.second].mean()
        assert store.clips.starts[each.first] == store.clips.starts[each.second]
        assert each.preference == (0.5 if abs(lead) < 0.02 else lead > 0)
    assert len({each.preference for each in store.labels}) == 3


@pytest.mark.parametrize("line", ["[1]", '{"first": 99, "second": 0, "preference": 1, "source": "x"}', '{"first": 0'])
def test_a_faulty_label_is_told_its_line(line, tmp_path):
    block_store(tmp_path, 0).add(Label(0, 1, 1.0, "person"))
    with (tmp_path / "labels.jsonl").open("a") as file:
        file.write(f"\n{line}\n")
    with pytest.raises(UserError, match="Line 3"):
        Store(tmp_path)


def test_the_page_takes_labels_only_from_itself_and_only_once(tmp_path):
    with Page(block_store(tmp_path, 0), 0) as page:
        threading.Thread(target=page.serve_forever, args=(0.01,), daemon=True).start()

        def post(address=page.address, choice="left", **headers):
            body = json.dumps({"number": 0, "choice": choice, "comment": ""}).encode()
            try:
                return urlopen(Request(f"{address}answer", body, {"Origin": f"http://{page.host}"} | headers)).status
            except HTTPError as error:
                return error.code

        refused = [
            post(Origin="null"),
            post(Host="rebound.invalid"),
            post(f"http://{page.host}/guess/"),
            post(choice=1),
        ]
        assert refused == [403, 403, 403, 400] and not Store(tmp_path).labels
        assert [post(), post(choice="right")] == [200, 200]
        assert [each.preference for each in Store(tmp_path).labels] == [1] and page.server_address[0] == "127.0.0.1"
        page.shutdown()


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver")
def test_a_person_labels_in_a_browser_and_a_kill_loses_nothing(spoiled, tmp_path):
    from selenium import webdriver
    from selenium.webdriver import Keys
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    words = [f"data={spoiled}", f"instruction={HOSTILE}", "labels=3", "resume=true", f"out={tmp_path / 'store'}"]
    processes = []

    def open_page():
        command = [sys.executable, "-m", "vla_rl", "preferences", "label", *words]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        browser.get(next(found for line in processes[-1].stderr for found in re.findall(r"http://\S+", line)))

    def wait_for(status):
        WebDriverWait(browser, 60, 0.05).until(lambda _: status in browser.find_element("id", "status").text)

    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        try:
            open_page()
            wait_for("Pair 1 of 3")
            assert browser.find_element("id", "instruction").text == HOSTILE and browser.title != "ran"
            plays = "return [...document.querySelectorAll('video')].every(video => video.videoWidth === 128)"
            WebDriverWait(browser, 60, 0.05).until(lambda _: browser.execute_script(plays))
            browser.find_element("id", "comment").send_keys("go lower", Keys.ARROW_LEFT, Keys.ENTER)
            webdriver.ActionChains(browser).send_keys(Keys.ARROW_RIGHT).perform()
            wait_for("Pair 2 of 3")
            processes[0].kill()
            processes[0].wait()
            open_page()
            wait_for("Pair 2 of 3")
            browser.find_element("css selector", "[value=skip]").click()
            wait_for("Pair 3 of 3")
            webdriver.ActionChains(browser).send_keys(Keys.ARROW_LEFT).perform()
            wait_for("All done")
            assert processes[1].wait(60) == 0
        finally:
            for process in processes:
                process.kill()
                process.communicate()
    given = [(each.preference, each.comment) for each in Store(tmp_path / "store").labels]
    assert given == [(0, "go lower"), (None, ""), (1, "")]
