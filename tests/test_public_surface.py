"""What programs are written against. A name that is changed or removed needs its upgrade step in CHANGELOG.md."""

import ast
import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import vit_deploy
from tests.artefacts import write_artefact
from vit_deploy.cli import common, main
from vit_deploy.cli.flags import prose_with_flags, with_flags
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.doctor import doctor
from vit_deploy.pipeline.inspect import inspect as inspect_artefact
from vit_deploy.pipeline.serve import serve
from vit_deploy.runtime.backends.ort import translated
from vit_deploy.serving.triton import write_repository

BUILD, RUN, REFERENCE = "max-batch opt-batch compute-capability", "backend device", "model weights"
MODEL = "model weights head-input class-names size preprocessing zero-shot template min-agreement kind weights-key"
OPTIONS = {
    "export": f"{MODEL} out precision target calibration images labels min-cosine keep-float keep-fp32 input "
    f"outputs pool token-block merge-tokens attention projector text serving-cpu {BUILD}",
    "build": f"onnx out target {BUILD}",
    "verify": f"engine images labels per-block max-top1-drop min-top1 baseline preprocessing {REFERENCE} {RUN}",
    "bench": f"engine batch images baseline compare decode size {REFERENCE} {RUN}",
    "predict": f"engine images top-k out skip-bad ray decode column outputs normalize update "
    f"size threshold maps plot {RUN}",
    "serve": f"engine host port max-queue decode workers no-api-key {RUN}",
    "tune": f"{MODEL} images labels min-cosine batch out target compute-capability text serving-cpu outputs",
    "triton": "engine out serving-cpu",
    "inspect": "engine",
    "models": "",
    "doctor": "",
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_command_has_its_options_and_each_function_the_same(name):
    expected = OPTIONS[name].split()
    flags = {flag for option in main.get_command(None, name).params for flag in option.opts}
    assert {f"--{option}" for option in (*expected, "json", "debug")} <= flags | (
        {"--images"} if name == "predict" else set()
    )
    if name in vit_deploy.__all__:
        assert set(inspect.signature(getattr(vit_deploy, name)).parameters) == {o.replace("-", "_") for o in expected}


def test_the_python_names():
    errors = [vit_deploy.CheckFailed, vit_deploy.BadInput, vit_deploy.MachineLacks]
    assert [error.exit_status for error in errors if issubclass(error, vit_deploy.VitDeployError)] == [1, 2, 3]
    classes = "BadInput CheckFailed MachineLacks VitDeployError Detections Model Prediction Segmentation"
    assert " ".join(vit_deploy.__all__) == f"{classes} bench build export load plot predict tune verify"


def test_python_is_told_the_option_and_the_command_line_the_flag(cli, tmp_path):
    with pytest.raises(vit_deploy.BadInput, match="`opt_batch=9` is above `max_batch=2`"):
        vit_deploy.export("b16", opt_batch=9, max_batch=2)
    result = cli("export", "--model", "b16", "--opt-batch", 9, "--max-batch", 2, "--json")
    assert "--opt-batch 9 is above --max-batch 2" in json.loads(result.stdout)["error"] in result.stderr
    assert with_flags("`target='rtx'`, `skip_bad=True` and `cat`.png") == "--target rtx, --skip-bad and `cat`.png"
    assert prose_with_flags({"notes": ["`size`"], "label": "`size`"}) == {"notes": ["--size"], "label": "`size`"}


def test_every_option_that_a_message_names_exists():
    """Docstrings name other things too, so they are left out."""
    for path in Path(vit_deploy.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                assert not re.search(r"`[a-z0-9_]+(=[^`]+)?`", with_flags(node.value)), path


def test_notes_reach_python_callers_through_logging(tmp_path, log_records):
    graph = write_artefact(tmp_path, precision="int8", target="rtx")
    write_repository(graph, tmp_path / "models")
    assert [(record.name, record.levelname) for record in log_records] == [("vit_deploy", "WARNING")]


def test_predict_takes_one_path_and_tells_a_bad_image_from_the_rest(tmp_path):
    graph = write_artefact(tmp_path)
    assert len(vit_deploy.predict(graph, str(PHOTOS[0]), top_k=2, backend="cpu").rows[0]["predictions"]) == 2
    (tmp_path / "bad.png").write_bytes(b"<html>")
    with pytest.raises(vit_deploy.BadInput, match=r"(?s)bad\.png.*skip_bad=True"):
        vit_deploy.predict(graph, [tmp_path / "bad.png"], backend="cpu")
    assert isinstance(
        translated(RuntimeError("CUDA failure 700: an illegal memory access"), "run"), vit_deploy.MachineLacks
    )


RESULTS = {verb: getattr(vit_deploy, verb) for verb in ("export", "build", "verify", "bench", "tune", "predict")} | {
    "serve": serve,
    "triton": write_repository,
    "inspect": inspect_artefact,
    "doctor": doctor,
}
PINNED = json.loads(Path(__file__).with_name("public_surface.json").read_text())


def fields_of(kind, prefix=""):
    """Dotted names, through lists, mappings and optional values."""
    if not dataclasses.is_dataclass(kind):
        return {name for part in typing.get_args(kind) for name in fields_of(part, prefix)}
    fields = typing.get_type_hints(kind).items()
    return {path for name, inner in fields for path in (prefix + name, *fields_of(inner, f"{prefix}{name}."))}


def call_of(function):
    """Names, order, kinds and defaults, without the annotations."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


@pytest.mark.parametrize("name", RESULTS)
def test_results_and_their_json_keep_every_field(name):
    assert set(PINNED["fields"][name].split()) <= fields_of(typing.get_type_hints(RESULTS[name])["return"])


@pytest.mark.parametrize("name", PINNED["calls"])
def test_calls_keep_their_order_and_defaults(name):
    """New parameters come last."""
    function = vit_deploy
    for part in name.split("."):
        function = getattr(function, part)
    assert call_of(function).startswith(PINNED["calls"][name].removesuffix(")"))


def test_a_model_and_the_json_that_has_no_class(cli, tmp_path):
    graph = write_artefact(tmp_path)
    with vit_deploy.load(graph, backend="cpu") as model:
        assert {"backend", "device_name", "input", "manifest", "max_batch", "outputs"} <= set(vars(model))
        assert set(vars(model.classify(PHOTOS[0])[0][0])) == {"index", "label", "score"}
    (row,) = json.loads(cli("predict", "--engine", graph, "--backend", "cpu", PHOTOS[0], "--json").stdout)["rows"]
    assert set(row) == {"path", "error", "predictions", "embedding"}
    assert set(row["predictions"][0]) == {"index", "label", "score"}
    preset = json.loads(cli("models", "--json").stdout)["models"][0]
    assert {"name", "description", "parameters", "size", "outputs", "source", "licence"} <= set(preset)


def modules_after(code):
    printed = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return set(printed.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    loaded = modules_after("from vit_deploy.cli import main; main(['--help'], standalone_mode=False)")
    assert "vit_deploy.cli.export" in loaded and not {"numpy", "PIL", "torch", "onnxruntime", "rich"} & loaded


def test_every_public_name_imports_without_torch_onnx_or_cuda():
    loaded = modules_after("from vit_deploy import *")
    assert (
        "vit_deploy.pipeline.export.command" in loaded
        and not {"torch", "onnx", "onnx_ir", "cuda", "tensorrt_rtx"} & loaded
    )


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
