"""Streams from cameras and from files. The clock is the test's own, so nothing here depends on timing."""

import threading

import numpy as np
import pytest

import vit_deploy
from tests.artefacts import random_pixels
from vit_deploy.errors import BadInput
from vit_deploy.runtime import pace


@pytest.fixture
def model(_original):
    with vit_deploy.load(_original, backend="cpu", check=False) as loaded:
        yield loaded


@pytest.fixture
def follow(model, monkeypatch):
    """Streams a source that waits so long before each image. Returns how many were unanswered then, and the batches."""

    def follow(waits, *, busy=False, **options):
        clocks, answered, behind, batches = {"perf_counter": 0, "thread_time": 0}, [], [], []
        for name in clocks:
            monkeypatch.setattr(pace, name, lambda name=name: clocks[name])

        def source():
            for index, (wait, pixels) in enumerate(zip(waits, random_pixels(len(waits)), strict=True)):
                assert threading.current_thread() is threading.main_thread()
                behind.append(index - len(answered))
                clocks["perf_counter"] += wait
                clocks["thread_time"] += wait * busy
                yield pixels

        model.scheduler.on_batch = batches.append
        for vector in model.stream(source(), method="embed", **options):
            answered.append(vector)
        model.scheduler.on_batch = lambda rows: None
        np.testing.assert_allclose(answered, model.embed(random_pixels(len(waits))), atol=1e-5)
        return behind, batches

    return follow


@pytest.mark.parametrize("waits", [[0] + [0.5] * 19, [1 / 120] * 40, [2, 0, 0, 0, 0] * 6], ids=["2", "120", "bursts"])
def test_a_live_source_has_each_image_answered_before_it_is_asked_for_the_next(follow, waits):
    assert not any(follow(waits)[0])


@pytest.mark.parametrize(("wait", "busy"), [(0.001, False), (0.05, True)], ids=["disk", "video decoder"])
def test_a_source_that_has_its_images_ready_fills_batches(follow, wait, busy):
    assert follow([wait] * 24, busy=busy)[1] == [1] * 8 + [4] * 4


def test_a_source_that_slows_down_is_caught_up_with(follow):
    behind, _ = follow([0] * 22 + [0.5] * 4)
    assert behind[22] and not any(behind[23:])


def test_the_caller_may_say_which_it_is(follow):
    assert not any(follow([0] * 20, live=True)[0])
    assert follow([0.5] * 8, live=False)[1] == [4, 4]


def test_a_stream_takes_its_methods_options_and_no_others(model):
    pixels = random_pixels(3)
    ranked = [[each.index for each in row] for row in model.stream(pixels, method="classify", top_k=2)]
    assert ranked == [[each.index for each in row] for row in model.classify(pixels, 2)]
    vectors = list(model.stream(pixels, method="embed", normalize=True))
    np.testing.assert_allclose(vectors, model.embed(pixels, normalize=True), atol=1e-5)
    for options, message in [
        ({"method": "boxes"}, "one of run, classify"),
        ({"threshold": 0.5}, "method='detect'"),
        ({"method": "embed", "top_k": 1}, "It takes normalize"),
        ({"method": "detect"}, "Use classify or embed"),
    ]:
        with pytest.raises(BadInput, match=message):
            model.stream(pixels, **options)


def test_a_stream_keeps_its_model_open(_original):
    stream = vit_deploy.load(_original, backend="cpu", check=False).stream(random_pixels(9))
    assert len(list(stream)) == 9
