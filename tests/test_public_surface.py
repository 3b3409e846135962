"""What programs are written against. Names may be added here, and never removed."""

import inspect
import json
import subprocess
import sys

import pytest

import vit_deploy
from vit_deploy.cli import common, main

BUILD, RUN, REFERENCE = "max-batch opt-batch compute-capability", "backend device", "model weights"
MODEL = "model weights head-input class-names size"
OPTIONS = {
    "export": f"{MODEL} out precision target calibration images labels min-cosine keep-float keep-fp32 input "
    f"outputs pool token-block merge-tokens {BUILD}",
    "build": f"onnx out target {BUILD}",
    "verify": f"engine images labels per-block {REFERENCE} {RUN}",
    "bench": f"engine batch images baseline compare {REFERENCE} {RUN}",
    "predict": f"engine top-k out skip-bad ray {RUN}",
    "tune": f"{MODEL} images labels min-cosine batch out target",
    "triton": "engine out",
    "inspect": "engine",
    "models": "",
    "doctor": "",
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_command_has_its_options_and_each_function_the_same(name):
    expected = OPTIONS[name].split()
    flags = {flag for option in main.get_command(None, name).params for flag in option.opts}
    assert {f"--{option}" for option in (*expected, "json", "debug")} <= flags
    if name in vit_deploy.__all__:
        assert set(inspect.signature(getattr(vit_deploy, name)).parameters) == {o.replace("-", "_") for o in expected}


def test_the_python_names():
    assert vit_deploy.__all__ == [
        "Model",
        "Prediction",
        "VitDeployError",
        "bench",
        "build",
        "export",
        "load",
        "tune",
        "verify",
    ]


def modules_after(code):
    printed = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return set(printed.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    loaded = modules_after("from vit_deploy.cli import main; main(['--help'], standalone_mode=False)")
    assert "vit_deploy.cli.export" in loaded and not {"numpy", "PIL", "torch", "onnxruntime", "rich"} & loaded


def test_every_public_name_imports_without_torch_onnx_or_cuda():
    loaded = modules_after("from vit_deploy import *")
    assert "vit_deploy.pipeline.export" in loaded and not {"torch", "onnx", "onnx_ir", "cuda", "tensorrt_rtx"} & loaded


@pytest.mark.parametrize(("missing", "extra"), [("onnxruntime", "cpu"), ("torch", "export"), ("onnxscript", "export")])
def test_a_missing_extra_is_named_before_anything_is_fetched(missing, extra, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    result = cli("export", "--model", "no-such-preset", "--target", "cpu", "--out", tmp_path / "vit")
    assert result.exit_code == 3 and f'pip install "vit-deploy[{extra}]' in result.stderr


def test_an_error_is_a_few_lines_unless_debug_is_given(cli, tmp_path):
    arguments = "export", "--model", "b61", "--target", "cpu", "--out", tmp_path / "vit"
    result = cli(*arguments)
    assert result.exit_code == 2 and "b16" in result.stderr and "siglip-b16" in result.stderr and not result.stdout
    for debugged in (cli(*arguments, "--debug"), cli("--debug", *arguments)):
        assert isinstance(debugged.exception, vit_deploy.VitDeployError)


def test_pytorch_running_out_of_memory_is_our_error(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(
        "vit_deploy.reference.loading.load_checkpoint", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(vit_deploy.VitDeployError, match="too little memory") as caught:
        vit_deploy.export("b16", tmp_path / "vit", target="cpu")
    assert caught.value.exit_status == 3


def test_json_stays_json(cli, capsys):
    result = cli("export", "--model", "b16", "--precision", "int4", "--json")
    assert result.exit_code == json.loads(result.stdout)["exit_status"] == 2
    common._print_json({"relative_error": float("inf")})
    assert json.loads(capsys.readouterr().out) == {"relative_error": None}
