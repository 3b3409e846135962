"""What each output is taken for, and the modules that no graph could match."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.reference.conftest import assert_network_matches
from tests.reference.tiny import LABELS, randomise
from vit_deploy.errors import BadInput
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.opening import open_source
from vit_deploy.sources.request import Request

PLAIN = {"size": 32, "mean": 0.5, "std": 0.5}


class Net(nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.stem, self.head, self.answer = nn.Conv2d(3, 2, 8, 8), nn.Linear(32, 20), answer
        randomise(self)

    def forward(self, images):
        grid = self.stem(images)
        return self.answer(self.head(grid.flatten(1)), grid)


def outputs(module, **options):
    return open_source(Request(model=module, **{"preprocessing": PLAIN} | options)).outputs


def kinds(module, **options):
    return {name: spec.kind for name, spec in outputs(module, **options).items()}


ANSWERS = [
    (lambda logits, _: logits.sigmoid() * 0 + logits * 0.001, {"embedding": "embedding"}),
    (lambda logits, _: logits / 1000 + 0.5, {"logits": "classes"}),  # small enough to pass for probabilities
    (lambda logits, _: logits.log_softmax(1), {"logits": "classes"}),
    (lambda logits, _: (logits.softmax(1) + logits.flip(0).flip(0).softmax(1)) / 2, {"logits": "scores"}),
    (lambda logits, _: F.normalize(logits), {"embedding": "embedding"}),
    (lambda logits, grid: grid, {"output": "raw"}),
    (
        lambda a, _: {"logits": a, "colour": a.sigmoid(), "code": a.tanh()},
        {"logits": "classes", "colour": "scores", "code": "raw"},
    ),
    (
        lambda a, grid: {"logits": grid, "aux": {"x": a}, "aux_x": a},
        {"logits": "raw", "aux_x_2": "classes", "aux_x": "classes"},
    ),
]


@pytest.mark.parametrize(("answer", "expected"), ANSWERS)
def test_a_kind_is_read_from_the_last_operation(answer, expected):
    assert kinds(Net(answer)) == expected


@pytest.mark.parametrize(("answer", "expected"), [ANSWERS[1], ANSWERS[3], ANSWERS[4]])
def test_an_onnx_files_kind_is_read_likewise(answer, expected, tmp_path):
    torch.onnx.export(Net(answer), (torch.zeros(1, 3, 32, 32),), tmp_path / "net.onnx", dynamo=False)
    assert kinds(tmp_path / "net.onnx") == expected


def test_a_kind_that_cannot_be_read_is_asked_for():
    capped, one_number = Net(lambda a, _: {"logits": a.tanh()}), Net(lambda a, _: a[:, 0])
    for module, declared in ((capped, "multi-label"), (one_number, "scores")):
        with pytest.raises(BadInput, match="`kind='logits=multi-label'`"):
            kinds(module)
        assert kinds(module, kind={"logits": declared})["logits"] == declared


def test_a_declared_kind_takes_class_names_and_must_fit():
    module = Net(lambda _, grid: {"mask": grid})
    mask = outputs(module, kind={"mask": "segmentation"}, class_names={"mask": ["road", "sky"]})["mask"]
    assert (mask.labels, mask.covers) == (("road", "sky"), "image")
    for kind, message in [
        ({"mask": "classes"}, "cannot be one class"),
        ({"mask": "map"}, "Choose from"),
        ({"x": "raw"}, "names x"),
    ]:
        with pytest.raises(BadInput, match=message):
            outputs(module, kind=kind)


class Subclassed(hf.ViTForImageClassification):
    pass


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).logits


@pytest.mark.parametrize("change", ["subclassed", "re-headed", "wrapped"])
def test_a_changed_library_model_keeps_its_class_names_and_problem_type(tiny, change):
    model = copy.deepcopy(tiny("vit").model)
    model.config.problem_type = "multi_label_classification"
    if change == "subclassed":
        model.__class__ = Subclassed
    elif change == "re-headed":
        model.classifier = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 5))
    module, given = (Wrapped(model), "backbone") if change == "wrapped" else (model, None)
    logits = outputs(module.eval(), preprocessing=given)["logits"]
    assert (logits.kind, logits.labels) == ("multi-label", LABELS)


def test_a_class_that_is_named_without_weights_does_not_ship_what_is_random(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "forgetful.py").write_text(
        "import torch, transformers\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        f"        self.backbone = transformers.AutoModel.from_pretrained({tiny('vit').load_args['model']!r})\n"
        "        self.head = torch.nn.Linear(32, 20)\n"
        "    def forward(self, images):\n"
        "        return self.head(self.backbone(images).last_hidden_state[:, 0])\n"
        "class Unused(Net):\n"
        "    def forward(self, images):\n"
        "        return self.backbone(images).last_hidden_state[:, 0]\n"
        "net = Net()\n"
    )
    for name in ("Net", "net"):
        with pytest.raises(BadInput, match=r"never trained.*head\.weight"):
            kinds(f"forgetful:{name}", preprocessing="backbone")
    assert kinds("forgetful:Unused", preprocessing="backbone") == {"embedding": "embedding"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda a, _: a / a.abs().max().clamp(min=1e3), "max of shape .* over a whole batch"),
        (lambda a, _: a.cumsum(0), "not one row for each image"),
        (lambda a, _: {"code": ((a > 0) * 4 ** torch.arange(20)).sum(1)}, "32"),
        (lambda a, _: {"code": ((a > 1e3) * 4 ** torch.arange(20)).sum(1)}, "integers of over 32 bits"),
        (lambda a, _: {"found": a[a > 1e3][None]}, "cannot be traced"),
    ],
)
def test_what_only_other_images_would_show_is_refused(answer, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(Net(answer), preprocessing=PLAIN)


def test_an_onnx_file_whose_output_has_no_fixed_length_is_refused(tmp_path):
    module = Net(lambda a, _: a[a > 1e3][None])
    torch.onnx.export(module, (torch.zeros(1, 3, 32, 32),), tmp_path / "net.onnx", dynamo=False)
    with pytest.raises(BadInput, match="longer for some images"):
        kinds(tmp_path / "net.onnx")


class Awkward(Net):
    def __init__(self):
        super().__init__(lambda logits, _: logits)
        self.register_buffer("seen", torch.zeros(()))

    def train(self, mode=True):
        super().train(mode)

    def eval(self):
        super().eval()

    def forward(self, images):
        self.seen += 1
        return super().forward(images)


@pytest.mark.parametrize("training", [True, False])
def test_a_module_that_counts_its_images_is_left_as_it_was(training):
    module = Awkward()
    module.train(training)
    assert_network_matches(load_checkpoint(module, preprocessing=PLAIN), copy.deepcopy(module))
    assert module.seen == 0


@pytest.mark.parametrize(
    ("layer", "depth", "has_ends"),
    [("blocks.1.attn.qkv", 0, False), ("blocks.0.mlp.fc2", 0, False), ("patch_embed", 2, True), ("head", 2, False)],
)
def test_a_clamp_that_no_photograph_reaches_is_kept(tiny, layer, depth, has_ends):
    model = copy.deepcopy(tiny("timm").model)
    model.get_submodule(layer).register_forward_hook(lambda _, __, values: values.clamp(-1e4, 1e4))
    found = load_checkpoint(model).found
    assert (found.model.arch.depth, found.has_ends) == (depth, has_ends)
    assert found.model.arch.traced_patches is not None or layer == "head"
