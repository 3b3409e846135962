"""Runs each guide's `bash` and `python` blocks as they are written, with tiny models in the real ones' places.

A folder wins over a Hugging Face id of the same name, so no command has to be changed. Only the server's port is.
"""

import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import vit_deploy
from tests.docs.test_pages import ROOT, tokens
from tests.export.helpers import write_photos
from tests.export.test_any_model import KINDS, depth_anything, saved, segformer
from tests.reference.tiny import FAMILIES
from tests.runtime.rigs import simulator
from tests.text.conftest import with_text
from vit_deploy.photos import PHOTOS

# Each guide, with what its commands must have printed.
GUIDES = {
    "tensorrt": ["classifier.plan", "tuned.html", "rebuilt.plan"],
    "int8-cpu": ["top-1", '{"predictions":'],
    "checkpoint": ["stretch", '{"predictions":', "passed"],
    "photo-search": ["photos/photo", '"object":"embedding"'],
    "own-module": ["<Segmentation of ", "masks.parquet"],
    "serving": ['{"predictions":', "vit_deploy_workers 2"],
    "retraining": ["under the floor of 80%", "passed, without the original [[Prediction("],
    "a-million-images": ["rows.parquet", "photos/photo000.png"],
    "when-a-check-fails": ["trial.onnx", "blocks.1"],
    "detection": ["coffee.jpg.jpg", "boxes.csv", "2 <Detections"],
    "maps": ["cat.jpg.png", "depths.csv", "(256, 385) int32 (256, 385) float32"],
}
SLOW = ("tensorrt", "checkpoint", "photo-search", "own-module", "retraining", "when-a-check-fails", "detection", "maps")
# The models that only one guide needs.
MODELS = {
    "detection": {"facebook/detr-resnet-50": KINDS["YOLOS"][0]},
    "maps": {
        "nvidia/segformer-b0-finetuned-ade-512-512": segformer,
        "depth-anything/Depth-Anything-V2-Small-hf": depth_anything,
    },
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the guides ask their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    FAMILIES["vit"](folder / "my-model")
    FAMILIES["dinov2"](folder / "facebook/dinov2-small")
    (folder / "google/siglip-base-patch16-224").mkdir(parents=True)
    with_text("siglip", folder / "google/siglip-base-patch16-224")
    write_photos(folder / "photos", 48)
    Image.open(PHOTOS[0]).save(folder / "cat.jpg")
    Image.open(PHOTOS[1]).save(folder / "coffee.jpg")
    graph = vit_deploy.export(folder / "my-model", folder / "classifier", target="cpu").onnx
    with vit_deploy.load(graph) as model:
        for photo in sorted(write_photos(folder / "validation", 24, seed=1).iterdir()):
            best, second = model.classify(photo, top_k=2)[0]
            if best.score > 1.3 * second.score:  # a random model's close calls would change by luck
                (photo.parent / best.label).mkdir(exist_ok=True)
                shutil.copy(photo, photo.parent / best.label)
            photo.unlink()
    return folder


def three_frames(source):
    """Stands in for OpenCV's reader, which the tests do not install."""
    reads = iter([*[(True, np.array(Image.open(PHOTOS[0]))[..., ::-1])] * 3, (False, None)])
    return SimpleNamespace(read=reads.__next__, release=lambda: None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(words, port):
    with subprocess.Popen([sys.executable, "-m", "vit_deploy", *words, "--port", str(port)]) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready(port, workers=2 if "--workers" in words else 1):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def is_ready(port, workers):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
            return f"vit_deploy_workers {workers}" in reply.read().decode()
    except OSError:
        return False


def run_command(line, cli, port, stack):
    program, *words = shlex.split(line.replace(":8000/", f":{port}/"))
    if program == "curl":
        options = ["--fail-with-body", "--silent", "--show-error", "--noproxy", "*"]
        print(subprocess.run([program, *options, *words], check=True, stdout=subprocess.PIPE, text=True).stdout)
        return
    assert program == "vit-deploy"
    if words[0] == "serve":
        stack.enter_context(serving(words, port))
        return
    result = cli(*words)
    assert result.exit_code == 0, f"{line}\n{result.output}{result.exception!r}"
    print(result.output)


def test_no_guide_is_left_out():
    assert {page.stem for page in (ROOT / "docs/guides").iterdir()} == set(GUIDES)


@pytest.mark.parametrize(
    "guide", [pytest.param(each, marks=pytest.mark.slow) if each in SLOW else each for each in GUIDES]
)
def test_the_commands_run(guide, files, cli, tmp_path, monkeypatch, capsys, brief_timing):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, make in MODELS.get(guide, {}).items():
        saved(Path(name), *make())
    blocks = [token for token in tokens(ROOT / f"docs/guides/{guide}.md") if token.type == "fence"]
    assert {block.info for block in blocks} <= {"bash", "python", "sh", "text"}
    names, port = {}, free_port()
    with ExitStack() as stack:
        if guide == "tensorrt":
            stack.enter_context(simulator().simulated_gpu())
        for block in blocks:
            if block.info == "bash":
                for line in block.content.splitlines():
                    run_command(line, cli, port, stack)
            elif block.info == "python" and (file := re.match(r"# (\w+\.py)\n", block.content)):
                Path(file[1]).write_text(block.content, encoding="utf-8")
            elif block.info == "python":
                with monkeypatch.context() as patch:
                    if "import cv2" in block.content:
                        patch.setitem(sys.modules, "cv2", SimpleNamespace(VideoCapture=three_frames))
                    exec(block.content, names)
    printed = capsys.readouterr().out
    assert [text for text in GUIDES[guide] if text not in printed] == [], printed
