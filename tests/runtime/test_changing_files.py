"""What `load` has checked is what answers, whatever happens to the files."""

import json
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.runtime.rigs import assert_right
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.runtime import loading
from vit_deploy.runtime.backends import ort
from vit_deploy.system.files import publishing_lock

PIXELS = random_pixels(3)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Another model under the same name, whose files have the same sizes."""
    return write_artefact(tmp_path_factory.mktemp("release"), seed=1, labels="abcdefghijklmnopqrst").parent


def assert_is_the_release(model):
    assert model.manifest.labels[0] == "a"
    np.testing.assert_allclose(model.run(PIXELS)["logits"], expected_outputs(PIXELS, seed=1)["logits"], atol=1e-3)


@pytest.mark.parametrize("check", [None, False])
def test_files_that_are_replaced_after_their_checksums_are_loaded_again(graph, release, check, monkeypatch):
    open_session, copies = ort.open_session, [release]

    def after_a_copy(*arguments):
        if copies:
            shutil.copytree(copies.pop(), graph.parent, dirs_exist_ok=True)
        return open_session(*arguments)

    monkeypatch.setattr(ort, "open_session", after_a_copy)
    with vit_deploy.load(graph, backend="cpu", check=check) as model:
        assert_is_the_release(model)


def test_files_that_never_stop_changing_are_refused(graph, monkeypatch):
    open_session = ort.open_session

    def after_a_rename(*arguments):
        shutil.copy(graph, graph.with_name("incoming")).replace(graph)
        return open_session(*arguments)

    monkeypatch.setattr(ort, "open_session", after_a_rename)
    with pytest.raises(BadInput, match="kept changing"):
        vit_deploy.load(graph, backend="cpu")


def test_load_waits_for_an_export_that_is_between_two_renames(graph, release, monkeypatch):
    halfway, waiting = threading.Event(), threading.Event()

    def export():
        with publishing_lock(graph.parent):
            shutil.copy(release / "vit.onnx", graph.parent)
            halfway.set()
            waiting.wait(30)
            shutil.copy(release / "vit.onnx.json", graph.parent)

    monkeypatch.setattr(loading, "publishing_lock", lambda folder: waiting.set() or publishing_lock(folder))
    threading.Thread(target=export).start()
    halfway.wait()
    with vit_deploy.load(graph, backend="cpu") as model:
        assert_is_the_release(model)


def test_a_plan_of_a_replaced_graph_is_not_cached_for_the_old_one(simulated_gpu, graph, release, cache, monkeypatch):
    build_plan = loading.build_plan

    def after_a_copy(*arguments, **options):
        monkeypatch.setattr(loading, "build_plan", build_plan)
        shutil.copytree(release, graph.parent, dirs_exist_ok=True)
        return build_plan(*arguments, **options)

    monkeypatch.setattr(loading, "build_plan", after_a_copy)
    with simulated_gpu(), vit_deploy.load(graph, backend="tensorrt", check=False) as model:
        assert_is_the_release(model)
    assert len(list(cache.glob("engines/*.plan"))) == 1


@pytest.mark.parametrize("backend", ["cpu", "cpu with a read-only disk", "openvino"])
def test_overwriting_external_weights_changes_no_answer(tmp_path, backend, monkeypatch):
    graph, session_options = write_artefact(tmp_path, external_data=True), ort.session_options

    def unpacked(**settings):
        options = session_options(**settings)
        options.add_session_config_entry("session.disable_prepacking", "1")  # which copies a matrix, but no bias
        return options

    monkeypatch.setattr(ort, "session_options", unpacked)
    if "read-only" in backend:
        if not hasattr(session_options(threads=1), "add_external_initializers_from_files_in_memory"):
            pytest.skip("needs a later ONNX Runtime")
        monkeypatch.setattr("tempfile.tempdir", str(graph))
    with vit_deploy.load(graph, backend=backend.split()[0], check=False) as model:
        weights = graph.with_name("vit.onnx.data")
        weights.write_bytes(bytes(weights.stat().st_size))
        assert_right(model.run(PIXELS), PIXELS)
        if sys.platform == "linux":
            assert str(weights) not in Path("/proc/self/maps").read_text()


def test_every_backend_runs_the_self_check(rig):
    manifest = rig.load().path.with_suffix(".plan.json" if rig.backend in ("tensorrt", "rtx") else ".onnx.json")
    fields = json.loads(manifest.read_text())
    fields["preprocessing"]["resize_to"] = [32, 32]
    manifest.write_text(json.dumps(fields))
    with pytest.raises(CheckFailed, match="self-check failed"):
        rig.load()


@pytest.mark.parametrize(("check", "batches"), [(None, [1]), (True, [1, 5, 8]), (False, [])])
def test_a_cpu_checks_one_photograph_unless_asked(graph, check, batches, monkeypatch):
    seen, run = [], ort.CpuBackend.run
    monkeypatch.setattr(ort.CpuBackend, "run", lambda self, batch: seen.append(len(batch)) or run(self, batch))
    vit_deploy.load(graph, backend="cpu", check=check).close()
    assert seen == batches


@pytest.mark.parametrize("kind", ["array", "picture", "nested bytes"])
def test_a_generator_may_reuse_a_buffer_inside_a_row(graph, kind):
    frames = random_pixels(12)

    def rows():
        array, picture, content = np.empty_like(frames[0]), Image.new("RGB", (16, 16)), bytearray()
        row = {"image": {"array": array, "picture": picture, "nested bytes": {"bytes": content}}[kind]}
        for frame in frames:
            array[:], content[:] = frame, b"P6 16 16 255 " + frame.tobytes()
            picture.frombytes(frame.tobytes())
            yield row

    with vit_deploy.load(graph, backend="cpu") as model:
        np.testing.assert_allclose(model.embed(rows()), expected_outputs(frames)["embedding"], atol=1e-3)
