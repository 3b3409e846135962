"""Maps, integers and several heads: how each is judged, and that each can be reached."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vit_deploy
from tests.export.helpers import COMPILED
from tests.export.test_own_modules import Wrapped, own_answers
from tests.reference.tiny import WIDTH
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.artefact.metrics import cosines
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import steps
from vit_deploy.runtime import selfcheck


def dense(backbone, parts, images):
    tokens = backbone(images).last_hidden_state
    maps = F.interpolate(parts["dense"](tokens[:, 1:].mT.unflatten(2, (4, 4))), scale_factor=4, mode="bilinear")
    return {"depth": maps[:, 0] + 300, "classes": maps.argmax(1)}


MAPS = {"preprocessing": "backbone", "kind": {"depth": "depth", "classes": "segmentation"}}


@pytest.fixture(scope="module")
def mapper(tiny):
    return Wrapped(tiny("dinov2"), dense, dense=nn.Conv2d(WIDTH, 5, 1))


@pytest.mark.slow
def test_maps_cover_the_whole_image_and_an_argmax_is_exported(mapper, tmp_path):
    result = vit_deploy.export(mapper, tmp_path / "vit", target=COMPILED, precision="fp32", max_batch=4, **MAPS)
    with vit_deploy.load(result.onnx, backend="cpu", check=True) as model:
        actual, manifest = model.run(model.preprocess(PHOTOS)), model.manifest
    expected = own_answers(mapper, manifest.preprocessing)
    assert manifest.outputs.maps == {"depth": "image", "classes": "image"} and not manifest.preprocessing.crops
    assert actual["classes"].dtype == np.int32 and (actual["classes"] == expected["classes"].numpy()).mean() > 0.999
    np.testing.assert_allclose(actual["depth"], expected["depth"], atol=1e-4)
    assert result.parity[0].outputs["classes"].pixel_agreement > 0.999


@pytest.mark.slow
def test_a_map_with_the_right_mean_and_wrong_edges_fails(mapper, tmp_path, monkeypatch):
    def rewrite(job):
        network = usual(job)
        network.register_forward_hook(lambda _, __, outputs: (outputs[0].flip(2), *outputs[1:]))
        return network

    usual = steps.rewrite
    monkeypatch.setattr(steps, "rewrite", rewrite)
    depth = own_answers(mapper, vit_deploy.artefact.spec.Preprocessing(**STRETCH))["depth"].numpy()
    assert cosines(depth[..., ::-1], depth).min() > 0.9999  # which the usual budget would pass
    spec = OutputSpec(name="depth", shape=depth.shape[1:], kind="depth", covers="image")
    assert selfcheck.errors(spec, depth[..., ::-1], depth).mean() > 0.1
    with pytest.raises(CheckFailed, match="depth has"):
        vit_deploy.export(mapper, tmp_path / "vit", target="cpu", max_batch=2, min_cosine=0.999, **MAPS)


STRETCH = {"size": (32, 32), "resize_to": (32, 32), "mean": (0.5,) * 3, "std": (0.25,) * 3}


@pytest.mark.parametrize(("changed", "passes"), [(0, True), (10, True), (20, False)])
def test_integers_are_judged_by_the_share_that_agree(changed, passes):
    expected = np.random.default_rng(0).integers(100, 150, (4, 1000))
    actual = expected + (np.arange(1000) < changed)  # a neighbouring class is as wrong as any
    (comparison := Comparison(OutputSpec(name="classes", shape=(1000,), kind="raw", is_integer=True))).add(
        actual, expected
    )
    assert (not comparison.misses(0.999)) == passes and comparison.agreement == pytest.approx(1 - changed / 1000)


PROJECT = """
import torch, transformers

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = transformers.AutoModel.from_pretrained({folder!r})
        self.species, self.age = torch.nn.Linear(32, 3), torch.nn.Linear(32, 2)

    def forward(self, x):
        features = self.encoder(x).pooler_output
        return dict(species=self.species(features), age=self.age(features))
"""


@pytest.mark.slow
def test_each_head_has_its_own_class_names(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two_heads.py").write_text(PROJECT.format(folder=tiny("dinov2").load_args["model"]))
    (tmp_path / "species.txt").write_text("cat\ndog\nfox\n")
    (tmp_path / "ages.txt").write_text("young\nold\n")
    export = "export", "--model", "two_heads:Net", "--preprocessing", "backbone", "--target", "cpu", "--max-batch", 2
    assert "as in species=FILE" in cli(*export, "--class-names", "species.txt").stderr
    assert "names twice" in cli(*export, *["--class-names", "age=ages.txt"] * 2).stderr
    done = cli(*export, "--class-names", "species=species.txt", "--class-names", "age=ages.txt")
    assert done.exit_code == 0, done.stderr
    with vit_deploy.load("vit.onnx") as model:
        logits = model.run(model.preprocess(PHOTOS[0]))
        assert model.classify(PHOTOS[0], output="age")[0][0].label == ["young", "old"][logits["age"].argmax()]
        assert {each.label for each in model.classify(PHOTOS[0], output="species")[0]} == {"cat", "dog", "fox"}
    (row,) = json.loads(cli("predict", "--engine", "vit.onnx", PHOTOS[0], "--outputs", "age", "--json").stdout)["rows"]
    assert "age" in json.dumps(row)


@pytest.mark.slow
def test_verify_fails_on_lost_accuracy_and_lists_the_changed_answers(tiny, photos, cli, tmp_path):
    options = {"target": "cpu", "merge_tokens": 8, "min_cosine": 0.6, "images": photos, "max_batch": 4}
    graph = vit_deploy.export(**tiny("vit").load_args, out=tmp_path / "vit", **options).onnx
    files = sorted(photos.iterdir())
    with vit_deploy.load(graph) as model, torch.no_grad():
        ours = [best[0].index for best in model.classify(files)]
        theirs = own_answers(tiny("vit").model, model.manifest.preprocessing, files).logits.argmax(1).tolist()
    (table := tmp_path / "labels.csv").write_text(
        "file,class_index\n" + "".join(f"{file.name},{index}\n" for file, index in zip(files, theirs, strict=True))
    )
    changed = [str(file) for file, a, b in zip(files, ours, theirs, strict=True) if a != b]
    drop = 100 * len(changed) / len(files)
    assert changed and vit_deploy.verify(graph, images=photos, labels=table, max_top1_drop=drop)
    failed = cli("verify", "--engine", graph, "--images", photos, "--labels", table, "--max-top1-drop", drop - 0.5)
    assert failed.exit_code == 1 and "points under the original's" in failed.stderr
    assert [str(file) for file in files if str(file) in failed.stdout] == changed
    with pytest.raises(BadInput, match="needs `labels`"):
        vit_deploy.verify(graph, max_top1_drop=1)
