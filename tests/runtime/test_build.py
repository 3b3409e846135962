import json
from contextlib import nullcontext
from importlib.util import find_spec

import onnx
import pytest

import vit_deploy
from tests.artefacts import make_graph, write_artefact
from vit_deploy import progress
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.spec import BatchProfile
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine import builder, library
from vit_deploy.engine.builder import batch_profile, check_target
from vit_deploy.engine.cache import hash_foreign_graph
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks, VitDeployError
from vit_deploy.runtime.choice import choose_target

real_compiler = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")
RTX = "1.7.1.116"


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@real_compiler
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "fp8"])
def test_the_real_compiler_builds(precision, tmp_path, monkeypatch):
    graph = write_artefact(tmp_path / "graph", precision=precision, target="rtx", external_data=precision == "fp32")
    monkeypatch.chdir(tmp_path)
    built = vit_deploy.build("graph/vit.onnx", out="new/engine", max_batch=16, compute_capability="sm_120, 8.9")
    manifest = read_manifest(tmp_path / "new/engine.plan")
    assert sorted(files_in(tmp_path / "new")) == ["engine.plan", "engine.plan.json"]
    assert manifest.plan == built.info and manifest.graph_hash == read_manifest(graph).graph_hash
    assert (manifest.batch, built.info.compute_capabilities) == (BatchProfile(4, 16), ("8.9", "12.0"))
    assert built.size > 16 * 16 * 3 * 24  # it holds the weights


@real_compiler
def test_the_real_parser_is_quoted_in_full(tmp_path):
    model = make_graph()
    model.graph.node[-2].op_type, model.graph.node[-2].name = "NoSuchOperator", "blocks.3.mlp.fc2/MatMul"
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(BadInput, match=r"(?s)NoSuchOperator 'blocks.3.mlp.fc2/MatMul'.*[Pp]lugin"):
        vit_deploy.build(tmp_path / "bad.onnx", target="rtx")
    for content in (b"", b"not a graph", make_graph().SerializeToString()[:-4000]):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(BadInput, match=r"bad\.onnx"):
            vit_deploy.build(tmp_path / "bad.onnx", target="rtx")
    assert list(files_in(tmp_path)) == ["bad.onnx"]


@real_compiler
@pytest.mark.parametrize("batch", ["batch", 2])
def test_the_real_compiler_builds_a_graph_from_another_tool(graph, batch, notes, cli):
    vit_deploy.build(graph, target="rtx")
    graph.with_name("vit.onnx.json").unlink()
    onnx.save(make_graph(batch=batch, float_input=True), graph)
    result = cli("build", "--onnx", graph, "--target", "rtx", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["manifest"] is None
    assert ("fixed batch of 2" in result.stderr) == (batch == 2)
    assert sorted(files_in(graph.parent)) == ["vit.onnx", "vit.plan"]


def test_an_open_image_size_is_filled_in_aloud(simulated_gpu, tmp_path, notes):
    model = make_graph(size=(224, 224), float_input=True)
    for size, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "nchw", strict=True):
        size.dim_param = name
    onnx.save(model, tmp_path / "open.onnx")
    with simulated_gpu() as device:
        vit_deploy.build(tmp_path / "open.onnx", max_batch=2)
    assert device.builds[0]["profile"] == [[rows, 3, 224, 224] for rows in (1, 2, 2)]
    assert any("taking [3, 224, 224]" in note for note in notes)


def test_a_plan_is_proved_where_a_gpu_can_run_it(simulated_gpu, graph):
    with simulated_gpu(rtx=RTX) as device:
        assert vit_deploy.build(graph).info.ran_on == "Simulated GPU"
        assert vit_deploy.build(graph, compute_capability=["12.0"]).info.ran_on is None
        earlier = files_in(graph.parent)
        device.distort = lambda outputs: {name: values[::-1] for name, values in outputs.items()}
        with pytest.raises(CheckFailed, match="of a batch of 5"):
            vit_deploy.build(graph)
    assert files_in(graph.parent) == earlier


def test_tf32_is_off_for_our_graphs_alone(simulated_gpu, tmp_path):
    onnx.save(make_graph(), tmp_path / "other.onnx")
    with simulated_gpu() as device:
        for precision in ("fp32", "fp16", "int8"):
            vit_deploy.build(write_artefact(tmp_path, precision=precision, target="tensorrt"))
        vit_deploy.build(tmp_path / "other.onnx")
    assert [build["tf32"] for build in device.builds] == [False, False, False, True]


@pytest.mark.parametrize(
    ("machine", "installed", "precision", "message"),
    [
        ({"tensorrt": "10.3.0"}, {}, "fp8", r"FP8 needs TensorRT 10\.6"),
        ({"gpus": [("V100", "7.0")]}, {}, "fp16", r"needs compute capability 7\.5 or later, not V100"),
        ({}, {"tensorrt-cu14-libs": "12"}, "fp16", "built for CUDA 14, and the driver supports 13"),
    ],
)
def test_an_unfit_library_is_named_before_any_download(
    simulated_gpu, machine, installed, precision, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(library, "packages", lambda: installed)
    calibration = "unread" if precision == "fp8" else None
    with simulated_gpu(**machine), pytest.raises(MachineLacks, match=message):
        vit_deploy.export("unread", tmp_path / "vit", target="tensorrt", precision=precision, calibration=calibration)


def test_kernel_timings_are_kept_and_damage_to_them_is_harmless(simulated_gpu, graph, cache):
    with simulated_gpu() as device:
        for opt_batch in (1, 2, 3):
            vit_deploy.build(graph, opt_batch=opt_batch)
        (stored,) = cache.glob("timings/*.cache")
        stored.write_bytes(stored.read_bytes()[:-2])
        vit_deploy.build(graph)
        device.fail("set_timing_cache")
        vit_deploy.build(graph)
    assert [build["known_timings"] for build in device.builds] == [0, 1, 2, 0, 0]


@pytest.mark.parametrize(
    "call",
    [
        "create_network",
        "create_builder_config",
        "set_compute_capability",
        "add_optimization_profile",
        "build_serialized_network",
    ],
)
def test_a_failed_builder_call_is_reported(simulated_gpu, graph, call):
    with simulated_gpu(rtx=RTX) as device, pytest.raises(VitDeployError, match=f"{call}: simulated failure"):
        device.fail(call)
        vit_deploy.build(graph, target="rtx")
    assert sorted(files_in(graph.parent)) == ["vit.onnx", "vit.onnx.json"]


def test_progress_reaches_the_end(simulated_gpu, graph):
    class Recorder(progress.Listener):
        def task(self, description, total):
            return nullcontext(steps.append)

    steps = []
    with simulated_gpu(), progress.listening(Recorder()):
        vit_deploy.build(graph)
    assert sum(steps) == 100 and len(steps) == 6


def test_an_interrupt_cancels_the_build_and_leaves_nothing(simulated_gpu, graph, monkeypatch):
    def interrupted(futures, timeout):
        raise KeyboardInterrupt

    def monitor_after_the_interrupt(trt, advance, cancelled):
        assert cancelled.wait(30)
        return monitor(trt, advance, cancelled)

    monitor = builder.progress_monitor
    monkeypatch.setattr(builder, "wait", interrupted)
    monkeypatch.setattr(builder, "progress_monitor", monitor_after_the_interrupt)
    with simulated_gpu() as device, pytest.raises(KeyboardInterrupt):
        vit_deploy.build(graph)
    assert (device.calls["build_serialized_network"], device.builds) == (1, [])
    assert sorted(files_in(graph.parent)) == ["vit.onnx", "vit.onnx.json"]


def test_what_cannot_be_built_is_refused(graph, tmp_path, cli, no_gpu):
    for arguments, status, message in [
        (["--onnx", write_artefact(tmp_path / "cpu", precision="int8", target="cpu")], 2, "quantized for the CPU"),
        (["--onnx", tmp_path / "missing.onnx"], 2, "There is no file"),
        (["--onnx", graph.with_name("vit.onnx.json")], 2, "not an .onnx file"),
        (["--onnx", graph, "--out", graph], 2, "ends in .plan"),
        (["--onnx", graph, "--out", graph / "vit.plan"], 2, "Cannot write"),
        (["--onnx", graph, "--target", "cpu"], 2, "not one of 'auto', 'tensorrt', 'rtx'"),
        (["--onnx", graph, "--target", "tensorrt"], 3, "No NVIDIA GPU"),
        (["--onnx", graph, "--max-batch", 2, "--opt-batch", 4], 2, "above --max-batch"),
        (["--onnx", graph, "--compute-capability", "9.0"], 2, "it knows 7.5, 8.0, 8.6, 8.9, 12.0, 12.1"),
        (["--onnx", graph, "--compute-capability", "8,9"], 2, "such as 8.9"),
    ]:
        result = cli("build", *arguments)
        assert (result.exit_code, message in result.stderr) == (status, True), result.stderr
    assert not no_gpu.builds


@pytest.mark.parametrize(
    ("gpu", "target", "precision", "capabilities", "kind", "message"),
    [
        ("8.6", "tensorrt", "fp8", (), MachineLacks, r"Some GPU \(compute capability 8.6\) has no FP8"),
        ("8.6", "rtx", "fp8", (), MachineLacks, "has no FP8"),
        ("8.9", "rtx", "fp8", ("8.9", "8.6"), BadInput, "8.6 has no FP8"),
        ("8.9", "cpu", "fp8", (), BadInput, "cpu target has no FP8"),
        ("8.9", "cuda", "fp8", (), BadInput, "cuda target has no FP8"),
        ("8.9", "cuda", "int8", (), BadInput, "cuda target has no INT8"),
        ("7.5", "rtx", "int8", (), MachineLacks, "no INT8"),
        ("8.9", "tensorrt", "fp16", ("8.6",), BadInput, "only for the GPU that it runs on"),
        ("8.9", "cpu", "fp32", ("8.9",), BadInput, "is for plans"),
    ],
)
def test_a_precision_that_cannot_run_is_refused(simulated_gpu, gpu, target, precision, capabilities, kind, message):
    with simulated_gpu(rtx=RTX, gpus=[("Some GPU", gpu)]):
        check_target(TARGETS[target], PRECISIONS["fp16"], ())
        with pytest.raises(kind, match=message):
            check_target(TARGETS[target], PRECISIONS[precision], capabilities)


def test_fp8_with_no_gpu_is_built_for_those_that_have_it(no_gpu, tmp_path):
    built = vit_deploy.build(write_artefact(tmp_path, precision="fp8", target="rtx"))
    assert (built.info.compute_capabilities, built.info.ran_on) == (("8.9", "12.0", "12.1"), None)


@pytest.mark.parametrize(
    ("machine", "target", "said"),
    [
        ({"rtx": RTX}, "tensorrt", "for Simulated GPU"),
        ({"tensorrt": None, "rtx": RTX, "cuda_provider": True}, "rtx", "for Simulated GPU"),
        ({"rtx": RTX, "gpus": ()}, "rtx", "cannot be run here"),
        ({"tensorrt": None, "rtx": RTX, "cuda_provider": True, "gpus": [("H100", "9.0")]}, "cuda", "H100"),
        ({"gpus": ()}, "cpu", "No NVIDIA GPU"),
    ],
)
def test_the_automatic_target(simulated_gpu, notes, no_gpu, machine, target, said):
    with simulated_gpu(**machine):
        assert choose_target("auto").name == target
    assert said in notes[0]


def test_the_automatic_target_names_a_gpu_that_it_cannot_use(simulated_gpu, notes):
    with simulated_gpu(tensorrt=None, cuda_provider=True) as device:
        device.cuda_libraries_load = False
        assert choose_target("auto").name == "cpu"
        with pytest.raises(MachineLacks, match="Nothing here can build a plan"):
            choose_target("auto", plan_only=True)
    assert "Simulated GPU" in notes[0] and "pip install" in notes[0]


def test_batch_defaults_yield_to_what_was_given():
    assert batch_profile(None, None) == BatchProfile(8, 32)
    assert batch_profile(4, None) == BatchProfile(4, 4)
    assert batch_profile(None, 64) == BatchProfile(64, 64)
    for size in (0, -1, 2.0, True, 2**31):
        with pytest.raises(BadInput, match="max_batch"):
            batch_profile(size, None)


@pytest.mark.parametrize("location", ["weights.bin", "w" * 200])
def test_a_foreign_graphs_hash_covers_its_external_weights(tmp_path, location):
    hashes = []
    for seed in range(2):
        (tmp_path / location).unlink(missing_ok=True)
        onnx.save(make_graph(seed=seed), tmp_path / "a.onnx", save_as_external_data=True, location=location)
        hashes.append(hash_foreign_graph(tmp_path / "a.onnx").split("+"))
    assert hashes[0][0] == hashes[1][0] and hashes[0][1] != hashes[1][1]
