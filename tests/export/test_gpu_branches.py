"""The branches that only a machine with a GPU takes. Another device, type or simulator stands in for it."""

import json

import numpy as np
import pytest
import torch

import vit_deploy
from tests.artefacts import random_pixels, write_artefact
from tests.runtime.simulator import simulated_gpu
from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.errors import CheckFailed, MachineLacks
from vit_deploy.measure import original
from vit_deploy.pipeline import options
from vit_deploy.pipeline.export.outputs import outputs_for
from vit_deploy.reference import checkpoint as checkpoints
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.runtime.choice import choose_target

RTX = "1.7.1.116"


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 4, 16, 16)
        if scale == "buffer":
            self.register_buffer("scale", torch.ones(16))
        else:
            self.scale = torch.ones(16)

    def forward(self, pixels):
        return self.stem(pixels).flatten(1) * self.scale


def patched():
    module = Scaled("buffer")
    forward = module.forward
    module.forward = lambda pixels: 2 * forward(pixels)  # a copy of the module still runs this one's layers
    return module


def opened(module):
    return load_checkpoint(module.eval(), preprocessing={"size": 32, "mean": 0.5, "std": 0.5})


@pytest.mark.parametrize("make", [lambda: Scaled("attribute"), patched], ids=["tensor attribute", "patched forward"])
def test_a_module_that_cannot_move_is_judged_on_the_cpu_aloud(make, monkeypatch, notes):
    checkpoint = opened(make())
    monkeypatch.setattr(checkpoints, "torch_device", lambda: torch.device("meta"))
    outputs = outputs_for(checkpoint, [], None, None)
    check = AccuracyCheck(checkpoint, options.input_spec(checkpoint.preprocessing, "uint8"), outputs, ImageSet.of(None))
    (answers,) = check.sample()[1].values()
    checkpoint.leave_gpu()
    check.reference(check.pixels([0]))
    assert answers.shape == (4, 16) and sum("judges on the CPU" in note for note in notes) == 1


def test_the_judges_copy_leaves_the_gpu_and_comes_back(monkeypatch, notes):
    checkpoint = opened(Scaled("buffer"))
    monkeypatch.setattr(checkpoints, "torch_device", lambda: torch.device("meta"))
    judge, device = checkpoint.accelerated
    assert next(judge.parameters()).device == device == torch.device("meta")
    checkpoint.leave_gpu()
    assert checkpoint.accelerated[0] is not judge and not next(checkpoint.original.parameters()).is_meta


@pytest.fixture
def narrow_gpu(monkeypatch):
    monkeypatch.setattr(original, "placement", lambda gpu: (torch.device("cpu"), torch.bfloat16))


@pytest.mark.parametrize(("names", "pool", "block"), [(["tokens"], None, 0), (["embedding"], "mean", None)])
def test_bench_times_one_forward_pass_of_the_original_and_nothing_else(
    loaded, names, pool, block, narrow_gpu, monkeypatch
):
    checkpoint, calls = loaded("vit"), []
    contender = original.Original(checkpoint, outputs_for(checkpoint, names, pool, block), gpu=0)
    monkeypatch.setattr(torch.random, "fork_rng", lambda **_: pytest.fail("our own silencing is being timed"))
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: calls.append(type(layer).__name__)):
        (result,) = contender.on(random_pixels(2, (32, 32)))()
    assert result.dtype == torch.bfloat16 and len(result) == 2 and calls.count("Conv2d") == 1


def test_an_original_that_cannot_run_in_the_narrow_type_is_not_timed(narrow_gpu):
    checkpoint = opened(patched())
    with pytest.raises(MachineLacks, match="The original does not run"):
        original.Original(checkpoint, outputs_for(checkpoint, [], None, None), gpu=0)


def test_bench_refuses_to_time_a_wrong_plan(tmp_path):
    with simulated_gpu() as device:
        plan = vit_deploy.build(write_artefact(tmp_path)).plan
        device.distort = lambda outputs: {name: -values for name, values in outputs.items()}
        with pytest.raises(CheckFailed, match="self-check failed"):
            vit_deploy.bench(plan, compare=False)


@pytest.mark.parametrize(
    "layers",
    [[{"LayerType": "kgen"}], [{"Name": "a", "Inputs": [{"Dimensions": ["n", 3]}]}], [{"Name": "a", "Inputs": ["x"]}]],
)
def test_a_surprise_from_the_inspector_costs_only_the_list_of_kernels(layers, tmp_path, notes, cli):
    with simulated_gpu() as device:
        device.inspector_layers = layers
        built = vit_deploy.build(write_artefact(tmp_path))
        assert json.loads(cli("inspect", "--engine", built.plan, "--json").stdout)["layers"] is None
    assert built.info.ran_on and built.layers is None and any("cannot be read" in note for note in notes)


def test_an_error_that_an_enqueue_only_logs_is_raised(tmp_path):
    with simulated_gpu(rtx=RTX) as device, vit_deploy.load(write_artefact(tmp_path), backend="rtx") as model:
        expected = model.run(random_pixels(2))
        device.logged_by_enqueue = "Error Code 1: Myelin (a kernel failed to launch)"
        with pytest.raises(MachineLacks, match="a kernel failed to launch"):
            model.run(random_pixels(2, seed=1))  # or it would get the answers that are still in the buffers
        device.logged_by_enqueue = None
        assert np.array_equal(model.run(random_pixels(2))["logits"], expected["logits"])


@pytest.mark.parametrize(("driver", "target"), [(12080, "cuda"), (12090, "rtx")])
def test_auto_passes_over_tensorrt_rtx_on_a_driver_before_cuda_12_9(driver, target, monkeypatch):
    monkeypatch.setattr("vit_deploy.engine.library.packages", dict)
    with simulated_gpu(tensorrt=None, rtx=RTX, cuda_provider=True) as device:
        device.driver_version, device.runtime_version = driver, 12090
        assert choose_target("auto").name == target
