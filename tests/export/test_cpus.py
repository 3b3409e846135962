"""The two CPU backends on the same files, and graphs that move between CPUs."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import vit_deploy
from tests.export.helpers import export, needs_rtx
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import backends, proving, steps
from vit_deploy.quantize import formats
from vit_deploy.runtime.backends import openvino, openvino_operators
from vit_deploy.runtime.loading import open_model


@pytest.fixture(scope="module")
def exported(tiny, photos, tmp_path_factory):
    """Merged INT8, as it is made on a CPU with VNNI and on one without."""

    def made(vnni):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(formats, "has_vnni", lambda: vnni)
            options = {"precision": "int8", "target": "cpu", "merge_tokens": 2 * (not vnni), "min_cosine": 0.9}
            return export(tiny("siglip"), tmp_path_factory.mktemp("cpu"), calibration=photos, **options).onnx

    return {vnni: made(vnni) for vnni in (False, True)}


def kernel_types(graph, layer):
    backend = openvino.OpenVinoBackend(graph, read_manifest(graph), 0, 1)
    compiled = backend._session._request_for(1).get_compiled_model()
    kernels = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    return [info["runtimePrecision"].get() for info in kernels if layer in (None, info["layerType"].get())]


@pytest.mark.parametrize(("vnni", "largest"), [(False, 64), (True, 127)])
def test_weights_get_their_eighth_bit_only_with_vnni(exported, vnni, largest):
    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(exported[vnni]).graph.initializer]
    assert max(np.abs(values.astype(int)).max() for values in stored if values.dtype == np.int8) == largest
    assert read_manifest(exported[vnni]).quantization.for_vnni == vnni


@pytest.mark.parametrize(("has_vnni", "kernel"), [(True, "FullyConnected"), (False, "Convolution")])
def test_openvino_runs_our_int8_in_integers(exported, has_vnni, kernel, monkeypatch):
    monkeypatch.setattr(openvino_operators, "saturates_8_bit_sums", lambda: not has_vnni)
    with vit_deploy.load(exported[False], backend="openvino", check=True) as model:
        actual = model.embed(PHOTOS)
    with vit_deploy.load(exported[False]) as model:
        assert model.backend == "cpu" and np.median(relative_errors(actual, model.embed(PHOTOS))) < 0.03
    products = kernel_types(exported[False], kernel)
    assert products.count("u8") >= 8 and set(products) <= {"u8", "f32"}


@pytest.mark.parametrize("name", ["vit.onnx", "int8.onnx", "fp8.onnx"])
def test_openvino_runs_released_graphs(name, tmp_path):
    graph = shutil.copytree(Path(__file__).parents[1] / "formats/1", tmp_path / "old") / name
    if read_manifest(graph).precision == "int8" and openvino.saturates_8_bit_sums():
        pytest.skip("refused here, as the next test shows")
    with vit_deploy.load(graph, backend="openvino", check=True) as model:
        assert model.backend == "openvino"


def test_openvino_refuses_full_weights_where_they_would_overflow(exported, monkeypatch):
    monkeypatch.setattr(openvino, "saturates_8_bit_sums", lambda: True)
    with pytest.raises(MachineLacks, match="no VNNI"):
        vit_deploy.load(exported[True], backend="openvino")
    vit_deploy.load(exported[False], backend="openvino").close()
    vit_deploy.load(exported[True], check=True).close()


NO_TELEMETRY = """
import sys, vit_deploy
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.getaddr")) and sys.exit(event))
vit_deploy.load(sys.argv[1], backend="openvino").close()
import openvino_telemetry
assert openvino_telemetry.Telemetry().consent is False
"""


def test_openvino_reports_nothing(exported, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key not in ("CI", "OPENVINO_TELEMETRY_OPTOUT")}
    command = [sys.executable, "-c", NO_TELEMETRY, exported[False]]
    subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not (tmp_path / "intel").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp32"}, "needs 100 images: 100 that only judge. There are 0"),
        ({"precision": "int8", "calibration": True}, "needs 116 images: 100 that only judge, and 16 more.*are 48"),
        ({"precision": "int8", "calibration": True, "images": True}, "needs 116 images.*are 48"),
        ({"min_agreement": 0.9, "images": True, "outputs": "tokens"}, "Add logits or embedding"),
        ({"min_agreement": 99}, "is a share"),
    ],
)
def test_agreement_that_cannot_be_shown_is_refused(tiny, photos, options, message, tmp_path):
    options = {key: photos if value is True else value for key, value in options.items()}
    with pytest.raises(BadInput, match=message):
        export(tiny("vit"), tmp_path, **{"min_agreement": 0.99} | options)


@pytest.mark.slow
def test_an_export_that_changes_the_neighbours_fails(tiny, photos, tmp_path):
    options = {"precision": "fp32", "target": "cpu", "merge_tokens": 8, "min_cosine": 0.6, "images": photos}
    with pytest.raises(CheckFailed, match=r"embedding keeps \d+\.\d% of its nearest neighbours, under 97.5%"):
        export(tiny("vit-headless"), tmp_path, min_agreement=0.975, **options)


@pytest.mark.parametrize(("serving_cpu", "here"), [("any", True), ("vnni", False)])
@pytest.mark.slow
def test_the_serving_cpu_decides_the_weights_and_not_this_one(tiny, photos, tmp_path, monkeypatch, serving_cpu, here):
    monkeypatch.setattr(formats, "has_vnni", lambda: here)
    options = {"precision": "int8", "target": "cpu", "calibration": photos, "min_cosine": 0.9}
    graph = export(tiny("vit"), tmp_path, serving_cpu=serving_cpu, **options).onnx
    assert read_manifest(graph).has_full_8_bit_weights == (serving_cpu == "vnni")


def test_load_takes_the_backend_that_was_fastest(tiny, tmp_path, monkeypatch, brief_timing, notes):
    def slow_on_onnxruntime(model, inputs):
        return SimpleNamespace(total_ms=2.0 if model.backend == "cpu" else 1.0)

    monkeypatch.setattr(steps, "backends_to_time", backends.backends_to_time)
    monkeypatch.setattr(backends, "timed_run", slow_on_onnxruntime)
    result = export(tiny("vit"), tmp_path, target="cpu")
    assert {parity.backend for parity in read_manifest(result.onnx).parity} == {"cpu", "openvino"}
    with vit_deploy.load(result.onnx) as model:
        assert model.backend == "openvino"
    monkeypatch.setitem(sys.modules, "openvino", None)
    with vit_deploy.load(result.onnx) as model:
        assert model.backend == "cpu"
    assert "though openvino was faster" in notes[-1]


def test_a_faster_backend_that_is_wrong_is_done_without(tiny, tmp_path, monkeypatch, brief_timing):
    run = openvino.OpenVinoBackend.run
    monkeypatch.setattr(openvino.OpenVinoBackend, "run", lambda *given: {name: -y for name, y in run(*given).items()})
    monkeypatch.setattr(steps, "backends_to_time", backends.backends_to_time)
    monkeypatch.setattr(backends, "timed_run", lambda model, _: SimpleNamespace(total_ms=1 + (model.backend == "cpu")))
    result = export(tiny("vit"), tmp_path, target="cpu")
    assert result.fastest_backend == "cpu" and [parity.backend for parity in result.parity] == ["cpu"]
    assert any("The openvino backend was faster, but is not accurate enough" in note for note in result.notes)


@pytest.fixture
def int8_on_openvino(tiny, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "has_bf16", lambda: True)  # the backend itself still asks the CPU
    options = {"precision": "int8", "target": "openvino", "calibration": photos, "min_cosine": 0.9}
    return lambda: export(tiny("vit"), tmp_path, **options)


@pytest.mark.slow
def test_bf16_runs_between_8_bit_layers_only_on_a_cpu_that_has_it(int8_on_openvino, monkeypatch):
    result = int8_on_openvino()
    assert result.quantization.bf16_allowed
    assert ("bf16" in kernel_types(result.onnx, None)) == openvino.has_bf16()
    vit_deploy.load(result.onnx, check=True).close()
    monkeypatch.setattr(openvino, "has_bf16", lambda: False)
    assert "bf16" not in kernel_types(result.onnx, None)
    vit_deploy.load(result.onnx, check=True).close()


@pytest.mark.slow
def test_bf16_is_dropped_if_it_misses_the_budget_on_the_images_that_judge(int8_on_openvino, monkeypatch):
    measure = proving.measure_parity

    def missing_in_bf16(model, *rest):
        parity = measure(model, *rest)
        return replace(parity, failures=("it missed",)) if model.manifest.quantization.bf16_allowed else parity

    monkeypatch.setattr(proving, "measure_parity", missing_in_bf16)
    result = int8_on_openvino()
    assert not result.quantization.bf16_allowed and result.fastest_backend == "openvino"


@pytest.mark.slow
def test_bf16_is_left_out_if_it_would_miss_the_budget(int8_on_openvino, monkeypatch):
    @contextmanager
    def inaccurate(*arguments, **options):
        with open_model(*arguments, **options) as model:
            yield SimpleNamespace(run=lambda batch: {name: -values for name, values in model.run(batch).items()})

    monkeypatch.setattr(backends, "open_model", inaccurate)
    result = int8_on_openvino()
    assert not result.quantization.bf16_allowed and "bf16" not in kernel_types(result.onnx, None)


@needs_rtx
@pytest.mark.parametrize("kind", ["fp16", "int8", "another tool's graph"])
@pytest.mark.slow
def test_a_graph_for_a_gpu_says_once_how_to_export_for_a_cpu(kind, tiny, photos, tmp_path, notes, cli):
    source, options = tiny("vit"), {"precision": "int8", "calibration": photos} if kind == "int8" else {}
    if kind in ("fp16", "int8"):
        graph = export(source, tmp_path, target="rtx", **options).onnx
    else:
        plain = export(source, tmp_path / "plain", target="cpu", input="float").onnx
        preprocessing = {"size": [32, 32], "mean": 0.5, "std": 0.5}
        graph = vit_deploy.export(
            shutil.copy(plain, tmp_path / "other.onnx"), tmp_path / "vit", preprocessing=preprocessing, target="rtx"
        ).onnx
    for _ in range(2):
        with vit_deploy.load(graph) as model:
            if model.backend != "cpu":
                pytest.skip("there is a GPU")
    (note,) = (note for note in notes if "is slow on a CPU" in note)
    before, command = graph.read_bytes(), note.partition("For a CPU, run: ")[2]
    assert cli(*shlex.split(command)[1:]).exit_code == 0 and graph.read_bytes() == before
    assert read_manifest(tmp_path / "vit-cpu.onnx").target == "cpu"
