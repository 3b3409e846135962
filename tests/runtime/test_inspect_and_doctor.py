import json
import sys

import onnx
import pytest

import vit_deploy
from tests.artefacts import make_graph, write_artefact
from vit_deploy.engine import library
from vit_deploy.engine.kernels import from_inspector
from vit_deploy.engine.layers import slowdowns, summarize
from vit_deploy.pipeline import doctor
from vit_deploy.runtime.backends import ort
from vit_deploy.system import driver


def layer(name, tactic, types, *nodes, key="Format/Datatype"):
    metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)
    return {"Name": name, "TacticName": tactic, "Inputs": [{key: each} for each in types], "Metadata": metadata}


LAYERS = [
    layer("__myl_CastMeanSub_myl0_1", "__myl_CastMeanSub_0x1", ["Row major linear FP32"], "blocks.0.attn.qkv/Quantize"),
    layer("qkv_myl0_2", "sm80_xmma_gemm_i8i8", ["Int8", "Float"], "blocks.0.attn.qkv/MatMul", "blocks.0.attn.qkv/Add"),
    layer("_gemm_mha_v2_myl0_3", "_gemm_mha_v2_0x2", ["Half"] * 3, "blocks.0.attn.scores/MatMul"),
    layer("my/mha/fc1_myl0_4", "sm80_xmma_gemm_f16f16", ["Half"], "blocks.0.mlp.fc1/MatMul", "blocks.0.mlp.fc2/Sub"),
    layer("fc2_myl0_5", "sm89_xmma_gemm_e4m3", ["FP8"], "blocks.0.mlp.fc2/Gemm_1", key="Datatype"),
    layer("unfused_myl0_6", "sm80_xmma_gemm_f16f16", ["Half"] * 2, "blocks.1.attn.scores/MatMul"),
    layer("input", "", ["UInt8"]),
]


def summarize_layers(information):
    return summarize(from_inspector(information))


def test_the_inspectors_layers_are_summarized():
    found = summarize_layers(json.dumps({"Layers": LAYERS}).replace("\\u001f", "\x1f"))
    assert (found.count, found.fused_attention, found.fused_blocks) == (7, 1, (0,))
    assert found.precisions == {"fp16": 3, "fp32": 1, "int8": 1, "fp8": 1}
    linears = {"blocks.0.attn.qkv": "int8", "blocks.0.mlp.fc1": "fp16", "blocks.0.mlp.fc2": "fp8"}
    assert (found.linear_precisions, found.unfused_blocks) == (linears, (1,))
    asked = linears | {"blocks.0.mlp.fc1": "int8", "blocks.1.attn.scores": "fp16"}
    unfused, wider = slowdowns(found, asked)
    assert "did not fuse in block 1" in unfused and wider.endswith(": blocks.0.mlp.fc1 in fp16.")
    bare = summarize_layers(json.dumps({"Layers": ["_gemm_mha_v2_myl0_3", "fc1"]}))
    assert (bare.count, bare.fused_attention, bare.precisions) == (2, 1, {})


def test_inspect_a_plan_on_a_gpu(simulated_gpu, graph, cli):
    with simulated_gpu() as device:
        plan = vit_deploy.build(graph).plan
        device.inspector_layers = LAYERS
        text = cli("inspect", "--engine", plan).stdout
        assert "fused in 1 of 2 blocks; not in 1" in text and "Layers run in int8" in text and "Simulated GPU" in text
        plan.with_name("vit.plan.json").unlink()
        foreign = json.loads(cli("inspect", "--engine", plan, "--json").stdout)
        assert not device.allocations
    assert (foreign["manifest"], foreign["max_batch"], foreign["layers"]["count"]) == (None, 8, 7)


def test_inspect_without_a_gpu_says_what_was_not_seen(no_gpu, graph, cli):
    plan = vit_deploy.build(graph).plan
    write_artefact(graph.parent, seed=1)
    result = cli("inspect", "--engine", plan)
    assert result.exit_code == 0 and "built from another graph" in result.stderr
    assert all(text in result.stdout for text in ("not yet run", "not inspected", "uint8 [batch, 16, 16, 3]"))
    plan.write_bytes(plan.read_bytes()[:-1])
    assert cli("inspect", "--engine", plan).exit_code == 2


def test_inspect_graphs(graph, tmp_path, cli):
    ours = json.loads(cli("inspect", "--engine", graph, "--json").stdout)
    assert ours["manifest"]["labels"][3] == "class 3"
    onnx.save(make_graph(float_input=True, classes=7), tmp_path / "other.onnx")
    text = cli("inspect", "--engine", tmp_path / "other.onnx").stdout
    assert all(part in text for part in ("pixel_values: float32 [batch, 3, 16, 16]", "[batch, 7]", "another tool"))


@pytest.fixture
def diagnose(cli):
    def run():
        result = cli("doctor", "--json")
        report = json.loads(result.stdout)
        findings = {each["subject"]: f"{each['status']}: {each['detail']}" for each in report["findings"]}
        assert result.exit_code == any(finding.startswith("problem") for finding in findings.values())
        return findings | {"auto": report["auto_target"]}

    return run


def test_doctor_on_healthy_machines(no_gpu, simulated_gpu, diagnose, cli):
    findings = diagnose()
    assert findings["auto"] == "rtx" and findings["GPU"].startswith("absent")
    assert "vit-deploy[tensorrt]" in findings["TensorRT"]
    assert findings["serve"].startswith("ok") and "starlette" in findings["serve"]
    with simulated_gpu(cuda_provider=True):
        assert diagnose()["auto"] == "tensorrt"
        assert "starts on Simulated GPU" in cli("doctor").stdout


def test_doctor_asks_for_what_the_packages_own_metadata_lists(no_gpu, diagnose, monkeypatch):
    listed = [
        "always>=1",
        "vit-deploy[fast]; extra == 'serve'",
        "Quick_One; extra == 'fast'",
        "old>=2; extra == 'serve'",
        "gone; extra == 'serve'",
        "elsewhere; python_version < '3' and extra == 'serve'",
    ]
    monkeypatch.setattr("importlib.metadata.requires", lambda name: listed)
    monkeypatch.setattr(doctor, "packages", lambda: {"old": "1.5"})
    assert diagnose()["serve"].startswith("absent: Lacks Quick_One, old>=2 (this is 1.5), gone. Install with")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_doctor_names_a_gpu_that_cannot_be_used(simulated_gpu, diagnose, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with simulated_gpu() as device:
        device.driver_version = 12040
        monkeypatch.setattr(driver, "driver_cuda", lambda: 12)
        findings = diagnose()
        assert "vit-deploy[export-cu12,gpu-cu12]" in findings["GPU"]
        assert "problem: The NVIDIA driver is too old: it supports CUDA 12.4" in findings["GPU"]
        assert "580" in findings["GPU"] and findings["auto"] == "cpu"
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cuda.bindings.runtime", None)
            assert "Cannot use NVIDIA L4: cuda-bindings is not installed" in diagnose()["GPU"]
            assert 'pip install "cuda-bindings==12.*"' in diagnose()["GPU"]  # beside a TensorRT that is there


def test_doctor_finds_clashes(simulated_gpu, diagnose, monkeypatch, graph):
    for module in (ort, doctor):
        monkeypatch.setattr(module, "installed_packages", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    installed = {"tensorrt-cu12-libs": "10", "tensorrt-cu13": "11", "nvidia-cudnn-cu12": "9", "nvidia-cudnn-cu13": "9"}
    for module in (library, doctor):
        monkeypatch.setattr(module, "packages", lambda: installed)
    monkeypatch.setenv("VIT_DEPLOY_CACHE", str(graph / "cache"))
    with simulated_gpu():
        findings = diagnose()
    assert "pip uninstall -y tensorrt-cu12-libs tensorrt-cu13" in findings["TensorRT"]
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in findings["ONNX Runtime"]
    assert findings["cuDNN"].startswith("problem: nvidia-cudnn-cu12 and nvidia-cudnn-cu13")
    assert " torch," in findings["export"] and "not writable" in findings["Cache"]
