"""Ctrl-C at every point of a call where Python can deliver it: on entering a function, and after a built-in one."""

import gc
import inspect
import itertools
import sys
import threading
from concurrent.futures import CancelledError, TimeoutError
from unittest import mock

import numpy as np
import pytest

from tests.artefacts import expected_outputs, random_pixels
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.runtime.backends.ort import CpuBackend
from vit_deploy.runtime.gpu.lanes import LanePool
from vit_deploy.runtime.model import Model
from vit_deploy.system.threads import Future, ThreadPool

PIXELS = random_pixels(6)
EXPECTED = expected_outputs(PIXELS)["embedding"]
CALLS = {
    "one image": lambda model: model.classify(PIXELS[0]),
    "one batch": lambda model: model.embed(PIXELS[:2]),
    "several batches": lambda model: model.embed(iter(PIXELS)),
    "a stream": lambda model: list(model.stream(PIXELS[:5])),
    "a tensor": lambda model: model.run(PIXELS[:2]),
}


def interrupt(call, model, point):
    """Returns the interrupt, which holds every frame as a prompt's last traceback does, or None past the end."""
    points, raised = itertools.count(), []

    def profile(frame, event, argument):
        resumed = frame.f_code.co_flags & inspect.CO_GENERATOR  # it may be being collected, where nothing can be raised
        if (event == "c_return" or (event == "call" and not resumed)) and next(points) == point:
            raised.append(point)
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call(model)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    assert not raised, "The interrupt was swallowed."
    return None


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_anywhere_leaves_the_model_usable_and_able_to_close(_original, call, monkeypatch):
    def use_and_close():
        answers.extend([model.embed(PIXELS[0]), model.embed(PIXELS[1:])])
        model.close()

    manifest = read_manifest(_original)
    backend = CpuBackend(_original, manifest, 0, 1)
    backend.at_once = 1
    monkeypatch.setattr(backend, "close", lambda: closed.append(point))
    for point in itertools.count():
        model, answers, closed = Model(_original, backend, manifest, 1), [], []
        model.embed(PIXELS[:2])  # which starts its threads
        error = interrupt(CALLS[call], model, point)
        (other := threading.Thread(target=use_and_close, daemon=True)).start()
        other.join(20)
        if closed != [point]:
            model.scheduler.guard.abandon()  # or the tests would never exit
            pytest.fail(f"The model hangs after an interrupt at point {point}: {error!r}")
        np.testing.assert_allclose(np.concatenate(answers), EXPECTED, atol=1e-4)
        assert model.scheduler.queued_rows == 0
        if error is None:
            break
    assert point > 50


def test_a_future_keeps_its_first_outcome():
    future, seen = Future(), []
    future.add_done_callback(seen.append)
    with pytest.raises(TimeoutError):
        future.result(0)
    assert future.cancel() and not future.set_running_or_notify_cancel()
    future.set_result(1)
    with pytest.raises(CancelledError):
        future.result()
    assert seen == [future]
    with ThreadPool(2, "test") as pool:
        assert list(pool.map(abs, [-1, -2], timeout=30)) == [1, 2]


def test_an_interrupt_loses_no_lane_of_a_gpu():
    def borrow(pool):
        with pool.borrow() as lane:
            borrowed.append(lane)

    lanes, borrowed = [mock.Mock()], []
    pool = LanePool(lanes.copy().pop)
    for point in itertools.count():
        ended = interrupt(borrow, pool, point) is None
        gc.collect()
        borrowed.clear()
        (other := threading.Thread(target=borrow, args=[pool], daemon=True)).start()
        other.join(5)
        assert borrowed == lanes, point
        if ended:
            break
