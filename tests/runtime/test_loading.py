import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import onnx
import pytest

import vit_deploy
from tests.artefacts import make_graph, random_pixels, write_artefact
from tests.runtime.rigs import assert_right, simulator
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.backends import ort
from vit_deploy.runtime.gpu.backend import GpuBackend

RTX = "1.7.1.116"
LIBRARIES = {"tensorrt": {}, "rtx": {"tensorrt": None, "rtx": RTX}}


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}  # as a user's
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes)


def test_the_runtime_needs_neither_torch_nor_onnx_and_prints_nothing(graph):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "cuda", "tensorrt", "tensorrt_rtx"]))
import vit_deploy
from vit_deploy.photos import PHOTOS
model = vit_deploy.load(sys.argv[1], check=True)
assert model.backend == "cpu" and len(model.classify(PHOTOS)) == 6
"""
    process = python(code, graph)
    assert (*process.communicate(timeout=120), process.returncode) == (b"", b"", 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_can_load_again_and_exits_normally(graph):
    code = """
import os, signal, sys, numpy, vit_deploy
model = vit_deploy.load(sys.argv[1], backend="cpu", threads=3)
pixels = numpy.zeros((8, 16, 16, 3), numpy.uint8)
before = model.run(pixels)["logits"]
if os.fork() == 0:
    signal.alarm(60)
    model = vit_deploy.load(sys.argv[1], backend="cpu", threads=3)  # drops the parent's, whose threads are gone
    sys.exit(int((model.run(pixels)["logits"] != before).any()))
sys.exit(os.wait()[1] != 0)
"""
    process = python(code, graph)
    assert process.communicate(timeout=120) and process.returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "Choose from tensorrt, rtx, cuda, cpu"),
        ({"threads": 0}, "threads must be"),
        ({"device": "cuda:0"}, "`device` takes a whole"),
        ({"device": 1, "backend": "cpu"}, "names a GPU"),
    ],
)
def test_bad_arguments(graph, options, message):
    with pytest.raises(BadInput, match=message):
        vit_deploy.load(graph, **options)


def test_damaged_and_foreign_files(graph):
    graph.write_bytes(graph.read_bytes()[:-100])
    with pytest.raises(BadInput, match="does not match its manifest"):
        vit_deploy.load(graph, check=False)
    graph.with_name("vit.onnx.json").unlink()
    with pytest.raises(BadInput, match=r"vit\.onnx\.json is missing"):
        vit_deploy.load(graph)
    with pytest.raises(BadInput, match="ONNX Runtime cannot load"):
        vit_deploy.load(graph, backend="cpu", check=False)
    model = make_graph()
    model.graph.input.append(onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", 77]))
    onnx.save(model, graph)
    with pytest.raises(BadInput, match=r"2 inputs \(pixels, input_ids\)"):
        vit_deploy.load(graph, backend="cpu", check=False)


def test_a_plan_with_no_gpu_points_to_the_graph(graph, no_gpu):
    plan = vit_deploy.build(graph).plan
    with pytest.raises(MachineLacks, match=r"(?s)needs an NVIDIA GPU.*vit\.onnx") as caught:
        vit_deploy.load(plan)
    assert caught.value.exit_status == 3
    for backend in ("cpu", "tensorrt"):
        with pytest.raises(BadInput, match=r"runs only on TensorRT-RTX.*vit\.onnx"):
            vit_deploy.load(plan, backend=backend)


@pytest.mark.parametrize("options", [{"backend": "cuda"}, {"backend": "rtx"}, {"backend": "tensorrt"}, {"device": 1}])
def test_a_named_gpu_backend_never_falls_back(graph, no_gpu, options):
    with pytest.raises(MachineLacks, match="No NVIDIA GPU"):
        vit_deploy.load(graph, **options)


def test_the_default_backend_is_cuda_only_where_it_works(simulated_gpu, graph, tmp_path, notes):
    with simulated_gpu(cuda_provider=True) as device:
        assert vit_deploy.load(graph).backend == "cuda"
        quantized = write_artefact(tmp_path, precision="int8", target="cpu")
        assert vit_deploy.load(quantized).backend == "cpu"
        with pytest.raises(BadInput, match="quantized for the CPU"):
            vit_deploy.load(quantized, backend="cuda")
        device.operators_without_kernel = {"MatMul"}
        with pytest.raises(BadInput, match="no CUDA kernel for MatMul"):
            vit_deploy.load(graph, backend="cuda")
        device.cuda_libraries_load = False
        with pytest.raises(MachineLacks, match="cuDNN"):
            vit_deploy.load(graph, backend="cuda")
        with pytest.warns(UserWarning, match="Running on the CPU"):
            assert vit_deploy.load(graph).backend == "cpu"


def test_clashing_onnx_runtimes(graph, monkeypatch):
    monkeypatch.setattr(ort, "installed_packages", lambda: {"onnxruntime": "1.22", "onnxruntime-gpu": "1.22"})
    with pytest.raises(MachineLacks, match="pip uninstall -y onnxruntime onnxruntime-gpu"):
        vit_deploy.load(graph)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_plan_for_another_version_or_gpu_shows_both_sides(simulated_gpu, graph, library):
    with simulated_gpu(**LIBRARIES[library]):
        built = vit_deploy.build(graph)
    with simulated_gpu(**{library: "12.0.0.1"}), pytest.raises(MachineLacks) as version:
        vit_deploy.load(built.plan)
    assert all(text in str(version.value) for text in (built.info.version, "12.0.0.1", f"build --onnx {graph}"))
    with simulated_gpu(**LIBRARIES[library], gpus=[("Other", "12.0")]):
        with pytest.raises(MachineLacks, match=r"capability 8\.9.*Other \(compute capability 12\.0\)"):
            vit_deploy.load(built.plan)
        built.manifest.unlink()
        with pytest.raises(vit_deploy.VitDeployError, match=r"(?s)Other.*GPU"):
            vit_deploy.load(built.plan, check=False)
        built.plan.write_bytes(b"rubbish")
        with pytest.raises(BadInput, match="damaged"):
            vit_deploy.load(built.plan, check=False)


def test_a_plan_beside_a_newer_graph_warns(simulated_gpu, graph):
    with simulated_gpu():
        plan = vit_deploy.build(graph).plan
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            vit_deploy.load(plan).close()
        write_artefact(graph.parent, seed=1)
        with pytest.warns(UserWarning, match="built from another graph") as caught, vit_deploy.load(plan) as model:
            assert_right(model.run(random_pixels(1)), random_pixels(1))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "fault",
    [
        lambda values: values * 1.05,
        lambda values: values[:1].repeat(len(values), axis=0),
        lambda values: values if len(values) < 8 else values * (1 - (values == values[-1])),
        lambda values: values * float("nan"),
    ],
    ids=["scaled", "only the first row", "only wrong at the maximum", "NaN"],
)
def test_the_self_check_refuses_a_wrong_engine(simulated_gpu, graph, fault):
    with simulated_gpu() as device:
        plan = vit_deploy.build(graph).plan
        device.distort = lambda outputs: outputs | {"embedding": fault(outputs["embedding"]).astype("float32")}
        with pytest.raises(CheckFailed, match="'embedding'"):
            vit_deploy.load(plan)
        assert not device.allocations
        vit_deploy.load(plan, check=False).close()


@pytest.mark.parametrize("fault", [2, float("inf")])
def test_a_released_plan_still_loads_and_a_wrong_one_is_to_be_built_again(simulated_gpu, fault, tmp_path, cli):
    def released(precision):
        built = vit_deploy.build(write_artefact(tmp_path / precision, precision=precision, target="tensorrt"))
        fields = json.loads(built.manifest.read_text())
        del fields["plan"]["builder_revision"], fields["plan"]["kernels"]
        built.manifest.write_text(json.dumps(fields))
        return built.plan

    with simulated_gpu() as device:
        with pytest.raises(BadInput, match=r"8-bit sums overflow FP16\. Build it again with: vit-deploy build"):
            vit_deploy.load(released("int8"))
        vit_deploy.load(plan := released("fp16")).close()
        assert "earlier vit-deploy" in cli("inspect", "--engine", plan).stderr
        device.distort = lambda outputs: {name: values * fault for name, values in outputs.items()}
        with pytest.raises(CheckFailed, match=r"in TF32\. Build it again with: vit-deploy build"):
            vit_deploy.load(plan)


def test_an_onnxruntime_gpu_with_no_pad_kernel_is_named(simulated_gpu, graph, monkeypatch):
    monkeypatch.setattr(ort.require_onnxruntime(), "__version__", "1.23.2")
    with simulated_gpu(cuda_provider=True), pytest.warns(UserWarning, match="Pad on the CPU") as caught:
        vit_deploy.load(graph, backend="cuda").close()
    assert caught[0].filename == __file__


def test_only_our_graphs_for_tensorrt_run_with_qdq_fusions_off(tmp_path):
    def entry(model):
        with model.scheduler.guard as backend:
            return backend._session.get_session_options().get_session_config_entry("session.disable_quant_qdq")

    graph = write_artefact(tmp_path, precision="int8", target="tensorrt")
    assert entry(vit_deploy.load(graph, backend="cpu")) == "1"
    graph.with_name("vit.onnx.json").unlink()
    with pytest.raises(RuntimeError, match="disable_quant_qdq"):
        entry(vit_deploy.load(graph, backend="cpu", check=False))


@pytest.mark.parametrize(("backend", "sizes"), [("tensorrt", [4, 4, 2]), ("cuda", [8, 2])])
def test_many_images_run_at_the_batch_that_the_kernels_are_tuned_for(simulated_gpu, graph, backend, sizes, monkeypatch):
    seen, run = [], GpuBackend.run
    with simulated_gpu(cuda_provider=True), vit_deploy.load(graph, backend=backend) as model:
        monkeypatch.setattr(GpuBackend, "run", lambda self, batch: seen.append(len(batch)) or run(self, batch))
        model.embed(list(random_pixels(10)))
    assert seen == sizes


def test_the_self_check_allows_rounding_and_samples_wide_outputs(simulated_gpu, tmp_path):
    graph = write_artefact(tmp_path, classes=5000, max_batch=2)
    with simulated_gpu() as device, vit_deploy.load(graph, backend="tensorrt") as model:
        assert len(model.manifest.self_check.outputs["logits"]) == 6 * 1024 * 4
        device.distort = lambda outputs: {name: values * 1.01 for name, values in outputs.items()}
        assert selfcheck.check(model) == pytest.approx(0.01, rel=0.01)


def test_a_damaged_self_check_is_named(graph):
    manifest = graph.with_name("vit.onnx.json")
    fields = json.loads(manifest.read_text())
    fields["self_check"]["outputs"]["logits"] = "AAAA"
    manifest.write_text(json.dumps(fields))
    with pytest.raises(BadInput, match="no usable self-check for 'logits'"):
        vit_deploy.load(graph, check=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_graph_is_built_once_for_each_key(simulated_gpu, graph, tmp_path, cache, library, monkeypatch):
    def builds(path=graph, **machine):
        with simulated_gpu(**LIBRARIES[library] | machine) as device, vit_deploy.load(path, backend=library) as model:
            assert model.backend == library
        return len(device.builds)

    assert [builds(), builds(), builds(write_artefact(tmp_path / "copy"))] == [1, 0, 0]
    (plan,) = cache.glob("engines/*.plan")
    plan.write_bytes(plan.read_bytes()[:-1] + b"!")
    assert [builds(), builds()] == [1, 0]
    assert builds(write_artefact(tmp_path / "weights", seed=1)) == 1
    assert builds(write_artefact(tmp_path / "profile", max_batch=6)) == 1
    assert builds(gpus=[("Another model", "8.9")]) == 1
    assert builds(**{library: "12.0.0.1"}) == 1
    monkeypatch.setattr("vit_deploy.engine.builder.REVISION", 99)
    assert builds() == 1
    graph.with_name("vit.onnx.json").unlink()  # the same bytes, now built with TF32
    with simulated_gpu(**LIBRARIES[library]) as device:
        vit_deploy.load(graph, backend=library, check=False).close()
    assert [build["tf32"] for build in device.builds] == [True]


def test_the_cache_holds_only_plans_that_load_and_pass(simulated_gpu, graph, cache):
    with simulated_gpu() as device:
        device.distort = lambda outputs: {name: -values for name, values in outputs.items()}
        with pytest.raises(CheckFailed):
            vit_deploy.load(graph, backend="tensorrt", check=False)
        assert not list(cache.glob("engines/**/*.plan"))
        device.distort = None
        vit_deploy.load(graph, backend="tensorrt").close()
        device.fail("deserialize_cuda_engine", times=2)
        vit_deploy.load(graph, backend="tensorrt").close()
        assert len(device.builds) == 3


def test_processes_that_start_together_build_once(graph, tmp_path):
    simulator()
    code = """
import pathlib, sys, time, vit_deploy
from tests.runtime.simulator import simulated_gpu, tensorrt
load, build, gate = vit_deploy.load, tensorrt.Builder.build_serialized_network, pathlib.Path(sys.argv[2])
tensorrt.Builder.build_serialized_network = lambda *arguments: time.sleep(0.5) or build(*arguments)
gate.with_suffix(f".{sys.argv[3]}").touch()
while len(list(gate.parent.glob("gate.*"))) < 3:
    time.sleep(0.01)
with simulated_gpu() as device, load(sys.argv[1], backend="tensorrt"):
    print(len(device.builds))
"""
    processes = [python(code, graph, tmp_path / "gate", index) for index in range(3)]
    assert sorted(process.communicate(timeout=120)[0].strip() for process in processes) == [b"0", b"0", b"1"]


def test_compiled_kernels_persist_without_a_close(simulated_gpu, graph):
    with simulated_gpu(**LIBRARIES["rtx"]) as device, vit_deploy.load(graph, backend="rtx") as first:
        first.run(random_pixels(2))
        assert device.calls["kernel compilation"] == 4
        with vit_deploy.load(graph, backend="rtx") as second:
            second.run(random_pixels(2))
        assert device.calls["kernel compilation"] == 4


def test_an_unwritable_cache(simulated_gpu, graph, monkeypatch, notes):
    monkeypatch.setenv("VIT_DEPLOY_CACHE", str(graph / "cache"))
    with simulated_gpu(**LIBRARIES["rtx"]):
        vit_deploy.load(vit_deploy.build(graph).plan).close()  # which needs none
        assert any("was not saved" in note for note in notes)
        with pytest.raises(MachineLacks, match="VIT_DEPLOY_CACHE"):
            vit_deploy.load(graph, backend="rtx")
