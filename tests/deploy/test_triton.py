import importlib.metadata
import importlib.util
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.deploy.painter import painted, write_painter
from tests.deploy.support import run, run_json
from vit_deploy.artefact.manifest import PlanInfo, read_manifest, write_manifest
from vit_deploy.artefact.spec import TensorSpec


@pytest.fixture(scope="module")
def schema():
    """Triton's own. Loaded by path, as its package imports gRPC, which the schema does not need."""
    path = importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def deploy(schema, tmp_path):
    def deploy(engine):
        folder = (
            tmp_path / "repository" / run_json("triton", "--engine", engine, "--out", tmp_path / "repository")["name"]
        )
        config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
        assert config.name == folder.name
        return folder, config

    return deploy


def as_plan(graph, library):
    """The command copies a plan and never opens it, so any bytes with a plan's manifest will do."""
    manifest = read_manifest(graph)
    info = PlanInfo(
        library=library, version="10.9.0", compute_capabilities=(), gpu=None, graph_file=graph.name, graph_hash="0"
    )
    plan = graph.rename(graph.with_suffix(".plan"))
    write_manifest(plan, replace(manifest, plan=info, target=library))
    return plan


@pytest.mark.parametrize("options", [{}, {"float_input": True}, {"classes": None}, {"size": (16, 24)}])
def test_the_config_describes_the_graph(options, deploy, schema, tmp_path):
    folder, config = deploy(write_artefact(tmp_path, max_batch=6, **options))
    session = onnxruntime.InferenceSession(folder / "1" / "model.onnx", providers=["CPUExecutionProvider"])
    types = {schema.TYPE_UINT8: "tensor(uint8)", schema.TYPE_FP32: "tensor(float)"}
    for declared, real in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        assert [(t.name, types[t.data_type], list(t.dims)) for t in declared] == [
            (t.name, t.type, t.shape[1:]) for t in real
        ]
    assert (config.platform, config.max_batch_size) == ("onnxruntime_onnx", 6)
    assert config.HasField("dynamic_batching")
    assert [group.kind for group in config.instance_group] == [schema.ModelInstanceGroup.KIND_CPU]
    assert all((folder / output.label_filename).exists() for output in config.output)


def test_odd_names_and_labels(deploy, tmp_path):
    folder, config = deploy(write_artefact(tmp_path, name='my "best" vit', classes=3, labels=["a\r\nb", "", "猫"]))
    assert config.name == "my_best_vit"
    assert {output.name: output.label_filename for output in config.output} == {"logits": "labels.txt", "embedding": ""}
    assert (folder / "labels.txt").read_bytes().decode().split("\n") == ["a b", "", "猫", ""]


def test_external_weights_go_in_a_folder(deploy, tmp_path):
    folder, _ = deploy(write_artefact(tmp_path, external_data=True))
    session = onnxruntime.InferenceSession(folder / "1/model.onnx/model.onnx", providers=["CPUExecutionProvider"])
    [logits] = session.run(["logits"], {"pixels": random_pixels(2)})
    np.testing.assert_allclose(logits, expected_outputs(random_pixels(2))["logits"], atol=1e-4)


def test_a_plan(deploy, schema, tmp_path):
    plan = as_plan(write_artefact(tmp_path), "tensorrt")
    folder, config = deploy(plan)
    assert config.platform == "tensorrt_plan" and config.optimization.cuda.graphs
    specs = config.optimization.cuda.graph_spec
    assert [(spec.batch_size, list(spec.input["pixels"].dim)) for spec in specs] == [
        (n, [16, 16, 3]) for n in range(1, 9)
    ]
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_GPU
    assert (folder / "1/model.plan").read_bytes() == plan.read_bytes()
    assert read_manifest(folder / "1/model.plan") == read_manifest(plan)


def test_a_range_has_free_sides_and_no_cuda_graphs(deploy, tmp_path):
    folder, config = deploy(graph := write_painter(tmp_path, "logits", "boxes", "depth"))
    dims = {tensor.name: list(tensor.dims) for tensor in (*config.input, *config.output)}
    assert dims == {"pixels": [-1, -1, 3], "logits": [3, 3], "boxes": [3, 4], "depth": [-1, -1]}
    assert not any(output.label_filename for output in config.output)
    assert "sizes from 8x8 to 64x64" in run("triton", "--engine", graph, "--out", folder.parent).stdout
    session = onnxruntime.InferenceSession(folder / "1/model.onnx", providers=["CPUExecutionProvider"])
    with vit_deploy.load(folder / "1/model.onnx") as model:
        batch = model.preprocess(painted(20, 40))
    np.testing.assert_array_equal(session.run(["depth"], {"pixels": batch})[0][0], painted(20, 40)[..., 0])
    assert not deploy(as_plan(graph, "tensorrt"))[1].optimization.cuda.graphs


def test_a_graph_quantized_for_tensorrt_is_not_rewritten(deploy, tmp_path):
    _, config = deploy(write_artefact(tmp_path, precision="int8", target="tensorrt"))
    assert config.optimization.graph.level == 2


def test_outputs_of_every_type_and_shape(deploy, schema, tmp_path):
    manifest = read_manifest(graph := write_artefact(tmp_path, classes=None))
    types = {"int64": "INT64", "int32": "INT32", "uint8": "UINT8", "bool": "BOOL", "float16": "FP16", "float64": "FP64"}
    tensors = (*(TensorSpec(dtype, dtype, (4, 6)) for dtype in types), TensorSpec('one "猫" each', "float32", ()))
    outputs = replace(manifest.outputs, names=tuple(tensor.name for tensor in tensors))
    write_manifest(graph, replace(manifest, output_tensors=tensors, outputs=outputs))
    *maps, number = deploy(graph)[1].output
    assert {each.name: schema.DataType.Name(each.data_type).removeprefix("TYPE_") for each in maps} == types
    assert (number.name, list(number.dims), list(number.reshape.shape)) == ('one "猫" each', [1], [])
    assert number.HasField("reshape")


def test_weights_that_can_overflow_need_a_word_on_the_servers_cpu(deploy, tmp_path):
    deploy(graph := write_artefact(tmp_path, precision="int8"))
    manifest = read_manifest(graph)
    write_manifest(graph, replace(manifest, quantization=replace(manifest.quantization, for_vnni=True)))
    arguments = "triton", "--engine", graph, "--out", tmp_path / "other"
    refused = run(*arguments)
    assert refused.exit_code == 2 and "--serving-cpu any" in refused.stderr and not (tmp_path / "other").exists()
    assert run(*arguments, "--serving-cpu", "vnni").exit_code == 0


@pytest.mark.parametrize(
    ("file", "edit", "change"),
    [("config.pbtxt", ("count: 1", "count: 3"), {"max_batch": 2}), ("labels.txt", ("class 3", "cat"), {"classes": 5})],
)
def test_an_edit_is_kept_or_the_command_stops(file, edit, change, deploy, tmp_path):
    folder, _ = deploy(write_artefact(tmp_path))
    (folder / file).write_text(edited := (folder / file).read_text().replace(*edit))
    deploy(graph := write_artefact(tmp_path, seed=1))
    assert (folder / file).read_text() == edited and (folder / "1/model.onnx").read_bytes() == graph.read_bytes()
    refused = run("triton", "--engine", write_artefact(tmp_path, **change), "--out", folder.parent)
    assert refused.exit_code == 2 and f"{file} was edited" in refused.stderr and (folder / file).read_text() == edited


def test_writing_again_keeps_a_link_and_permissions(deploy, tmp_path):
    folder, _ = deploy(write_artefact(tmp_path))
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    (folder / "1/model.onnx").chmod(0o640)
    assert deploy(write_artefact(tmp_path, max_batch=2))[1].max_batch_size == 2
    assert folder.is_symlink() and (folder / "1/model.onnx").stat().st_mode & 0o777 == 0o640


def test_an_rtx_plan_is_refused(tmp_path):
    result = run("triton", "--engine", as_plan(write_artefact(tmp_path), "rtx"), "--out", tmp_path / "repository")
    assert result.exit_code == 2
    assert "Triton cannot load" in result.stderr
    assert "vit.onnx" in result.stderr
    assert not (tmp_path / "repository").exists()


def test_bf16_is_served_only_as_a_plan(deploy, tmp_path):
    graph = write_artefact(tmp_path, target="tensorrt")
    write_manifest(graph, replace(read_manifest(graph), precision="bf16"))
    result = run("triton", "--engine", graph, "--out", tmp_path / "repository")
    assert result.exit_code == 2 and "BF16" in result.stderr and "--target tensorrt" in result.stderr
    assert not (tmp_path / "repository").exists()
    assert deploy(as_plan(graph, "tensorrt"))[1].platform == "tensorrt_plan"


def test_writing_again_replaces_that_model_alone(deploy, tmp_path):
    deploy(write_artefact(tmp_path, name="other"))
    deploy(write_artefact(tmp_path))
    folder, _ = deploy(as_plan(write_artefact(tmp_path), "tensorrt"))
    assert sorted(path.name for path in folder.parent.iterdir()) == ["other", "vit"]
    assert sorted(path.name for path in (folder / "1").iterdir()) == ["model.plan", "model.plan.json"]


@pytest.mark.parametrize("theirs", ["config.pbtxt", "2", "1/notes.txt"])
def test_the_users_own_files_are_never_replaced(theirs, deploy, engine):
    folder, _ = deploy(engine)
    (folder / theirs).write_text("mine")
    assert run("triton", "--engine", engine, "--out", folder.parent).exit_code == 2
    assert (folder / theirs).read_text() == "mine"
