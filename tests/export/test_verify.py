import json
import shutil
import sys

import pytest

import vit_deploy
from tests.export.helpers import answers, needs_rtx
from tests.reference.tiny import LABELS
from vit_deploy.errors import BadInput, MachineLacks


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def edit_manifest(graph, change):
    path = graph.with_name(f"{graph.name}.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_both_accuracies_with_labels(tiny, fp16, other_photos, tmp_path, cli):
    files = sorted(other_photos.iterdir())
    _, expected = answers(fp16.onnx, tiny("vit"), files)
    best = expected["logits"].argmax(1)
    best[:6] = (best[:6] + 1) % len(LABELS)
    (tmp_path / "labels.csv").write_text(
        "file,label\n" + "".join(f"{f.name},{c}\n" for f, c in zip(files, best, strict=True))
    )
    arguments = "verify", "--engine", fp16.onnx, "--images", other_photos, "--labels", tmp_path / "labels.csv"
    report = json.loads(cli(*arguments, "--backend", "cpu", "--json").stdout)
    parity = report["parity"][0]
    assert report["passed"] and (parity["images"], parity["batch_sizes"]) == (24, [1, 2, 3, 4])  # 2 are left over
    assert (parity["accuracy"], parity["reference_accuracy"], parity["outputs"]["logits"]["top1_agreement"]) == (
        0.75,
        0.75,
        1,
    )
    assert "Top-1 accuracy: 75.0%" in cli(*arguments).stdout


def test_per_block_shows_fp16s_rounding(fp16, cli):
    blocks = vit_deploy.verify(fp16.onnx, per_block=True).blocks
    assert [block.block for block in blocks] == ["blocks.0", "blocks.1"]
    assert all(1e-4 < block.relative_error < 5e-3 for block in blocks)
    assert "blocks.1" in cli("verify", "--engine", fp16.onnx, "--per-block").stdout


def test_a_miss_exits_1(earlier, cli):
    edit_manifest(earlier / "vit.onnx", lambda manifest: manifest.update(min_cosine=1 - 1e-10))
    assert not vit_deploy.verify(earlier / "vit.onnx")
    result = cli("verify", "--engine", earlier / "vit.onnx", "--json")
    assert result.exit_code == 1 and not json.loads(result.stdout)["passed"] and "mean cosine" in result.stderr


def test_without_pytorch_plain_verify_is_the_self_check(fp16, photos, without_torch, cli):
    result = vit_deploy.verify(fp16.onnx)
    assert result and result.self_check_error < 0.01 and not result.parity and "[export]" in result.parity_not_measured
    assert cli("verify", "--engine", fp16.onnx, "--images", photos).exit_code == 3


def test_a_model_that_has_moved_is_found_with_model(tiny, earlier, photos, tmp_path):
    graph = earlier / "vit.onnx"
    edit_manifest(graph, lambda manifest: manifest["source"].update(model=str(tmp_path / "gone")))
    with pytest.raises(MachineLacks, match="`model`"):
        vit_deploy.verify(graph, images=photos)
    moved = shutil.copytree(tiny("vit").load_args["model"], tmp_path / "moved")
    assert vit_deploy.verify(graph, model=moved).parity


def test_another_models_weights_are_refused(tiny, fp16):
    with pytest.raises(BadInput, match="hash"):
        vit_deploy.verify(fp16.onnx, **tiny("deit").load_args)


def test_labels_need_images(fp16, tmp_path):
    with pytest.raises(BadInput, match="Add `images`"):
        vit_deploy.verify(fp16.onnx, labels=tmp_path / "labels.csv")


@needs_rtx
@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_plan_with_no_gpu_exits_3_and_points_to_the_graph(fp16, command, cli):
    if fp16.plan_info.gpu:
        pytest.skip("this machine has a GPU")
    result = cli(command, "--engine", fp16.plan)
    assert result.exit_code == 3 and str(fp16.onnx) in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["verify", "bench", "inspect"])
def test_a_truncated_graph_exits_2(earlier, command, cli):
    graph = earlier / "vit.onnx"
    graph.write_bytes(graph.read_bytes()[:-10])
    result = cli(command, "--engine", graph, "--json")
    assert result.exit_code == 2 and "truncated" in json.loads(result.stdout)["error"]
