"""What saves an export time or memory gives the answers of the long way round."""

import errno
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vit_deploy
from tests.export.helpers import needs_rtx
from vit_deploy.accuracy import merge_search
from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.parity import measure_parity
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.engine import callbacks
from vit_deploy.errors import MachineLacks
from vit_deploy.network.vit import Network
from vit_deploy.quantize.statistics import Statistics
from vit_deploy.reference import checkpoint
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.reference.vit import ViT


@pytest.fixture
def check(tiny, fp16):
    manifest = read_manifest(fp16.onnx)
    return AccuracyCheck(load_checkpoint(**tiny("vit").load_args), manifest.input, manifest.outputs, ImageSet.of(None))


@pytest.mark.parametrize("distance", [0, 1, 2, 3, 4, 8, 16])
@pytest.mark.slow
def test_a_batch_filled_with_repeats_shows_rows_that_are_out_of_place(fp16, check, distance, monkeypatch):
    def shifted(batch):
        return {name: np.roll(rows, distance * (len(batch) == 32), axis=0) for name, rows in run(batch).items()}

    with vit_deploy.load(fp16.onnx, backend="cpu") as model:
        run, model.max_batch = model.run, 32
        monkeypatch.setattr(model, "run", shifted)
        assert bool(measure_parity(model, check, 0.999).failures) == bool(distance)


def test_probes_that_share_their_first_blocks_find_the_same_errors(check):
    torch.manual_seed(0)
    model = ViT(replace(check.checkpoint.model.arch, depth=4)).requires_grad_(False)
    deeper = replace(check.checkpoint, model=model, source=None, found=None)
    check = AccuracyCheck(deeper, check.input, check.outputs, check.images)
    network, blocks = Network(deeper, check.input, check.outputs), range(3)
    for block, shared in zip(blocks, merge_search._probe(network, check, blocks, 2), strict=True):
        alone = check.compare(in_torch(network.merged((*[0] * block, 2))), "")
        np.testing.assert_array_equal(check.errors(shared), check.errors(alone))


@pytest.mark.parametrize("explained", [True, False])
@pytest.mark.parametrize("power", [0.6, 1, 1.5])
@pytest.mark.parametrize("limit", [0.005, 0.08, 2.0])
def test_the_price_search_ends_just_inside_the_budget(limit, power, explained):
    def trial(price):
        budget_used = (price / limit) ** power
        tried.append(price)
        return merge_search.Trial((), 1e9 * price**-0.15, 1, None, budget_used if explained else 0, budget_used <= 1)

    tried, search = [], merge_search.ScheduleSearch(None, None, 0.99, exact=True)
    search.trial = trial
    price = search.highest_price(SimpleNamespace(schedule=lambda price: price))
    assert 0.85 * limit < price <= limit and price == pytest.approx(max(p for p in tried if p <= limit))
    assert len(tried) <= (3 if explained and power == 1 else 7)


def test_half_the_products_give_the_whole_covariance():
    x = torch.randn(1, 40, 900, generator=torch.Generator().manual_seed(0)) + 3
    gradient = torch.zeros(1, 40, 2)
    gradient[:, :20] = 1
    seen = Statistics(900, 2, x.device)
    seen.add(x, gradient)
    torch.testing.assert_close(seen.covariance(), x[0, :20].T.cov(correction=0))


def test_weights_that_were_paged_out_give_the_same_answers(check, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LARGE_BYTES", 0)
    model = check.checkpoint.model
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for _ in range(2):
        check.checkpoint.page_out(tmp_path)
    assert not any(weight.untyped_storage().resizable() for weight in model.parameters())  # so they are mapped
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


@needs_rtx
def test_a_disk_that_fills_as_the_plan_is_written_loses_nothing(earlier, monkeypatch):
    class FullDisk(SimpleNamespace):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    before, full = (earlier / "vit.plan").read_bytes(), SimpleNamespace(open=lambda mode: FullDisk())
    monkeypatch.setattr("vit_deploy.engine.builder.plan_writer", lambda trt, _: callbacks.plan_writer(trt, full))
    with pytest.raises(MachineLacks, match="No space left"):
        vit_deploy.build(earlier / "vit.onnx", target="rtx")
    assert (earlier / "vit.plan").read_bytes() == before
