"""Calls that overlap. The backend is held shut while they arrive, so nothing here depends on timing."""

import asyncio
import gc
import io
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import vit_deploy
from tests.artefacts import expected_outputs, make_graph, random_pixels
from tests.gate import BLACK, WHITE, Gate, wait_until
from tests.runtime.rigs import assert_right
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.images import decode
from vit_deploy.runtime.scheduler import QUEUED_BATCHES


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)


@pytest.fixture
def model(_original, gate):
    with vit_deploy.load(_original, backend="cpu", check=False) as loaded:
        yield loaded
        gate.open.set()


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def behind_a_running_batch(model, gate, calls, rows):
    """Tasks for `calls`, of which `rows` have reached the queue."""
    first = asyncio.create_task(model.aembed(random_pixels(1)))
    await until(lambda: gate.sizes)
    tasks = [asyncio.create_task(call) for call in calls]
    await until(lambda: model.scheduler.queued_rows >= rows)
    return [*tasks, first]


def assert_embeds(vectors, pixels):
    np.testing.assert_allclose(vectors, expected_outputs(pixels)["embedding"], atol=1e-5)


def test_a_lone_call_runs_at_once_on_its_own_thread(model, gate):
    gate.open.set()
    assert_embeds(model.embed(random_pixels(1)), random_pixels(1))
    assert_right(model.run(random_pixels(2)), random_pixels(2))
    assert gate.threads == [threading.current_thread()] * 2


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(1, 4), min_size=1, max_size=8))
def test_threads_that_arrive_meanwhile_go_together_in_order(model, gate, counts):
    gate.open.clear()
    gate.sizes.clear()
    batches = [random_pixels(count, seed=seed) for seed, count in enumerate([1, *counts])]
    with ThreadPoolExecutor(len(batches)) as pool:
        results = []
        for index, batch in enumerate(batches):
            results.append(pool.submit(model.run if index % 2 else model.embed, batch))
            wait_until(lambda index=index: gate.sizes and model.scheduler.queued_rows == sum(counts[:index]))
        gate.open.set()
    for index, (batch, result) in enumerate(zip(batches, results, strict=True)):
        (assert_right if index % 2 else assert_embeds)(result.result(), batch)
    assert all(values.flags.owndata for values in results[1].result().values())
    packed = [0]
    for count in counts:
        packed += [count] if packed[-1] + count > 8 else [packed.pop() + count]
    assert gate.sizes == [1, *packed]


def test_tasks_share_batches(model, gate):
    pixels = random_pixels(12)

    async def main():
        calls = [model.aclassify(image[..., ::-1].copy(), top_k=1, order="bgr") for image in pixels]
        tasks = await behind_a_running_batch(model, gate, calls, 12)
        gate.open.set()
        return await asyncio.gather(*tasks)

    found = [row[0][0].index for row in asyncio.run(main())[:-1]]
    assert found == expected_outputs(pixels)["logits"].argmax(1).tolist()
    assert gate.sizes == [1, 8, 4]


@pytest.mark.parametrize("container", [list, iter, np.asarray])
@pytest.mark.parametrize("count", [0, 1, 8, 21])
def test_awaiting_gives_what_calling_gives(model, gate, container, count):
    gate.open.set()
    pixels = random_pixels(count)
    vectors = asyncio.run(model.aembed(container(pixels), normalize=True))
    np.testing.assert_allclose(vectors, model.embed(pixels, normalize=True), atol=1e-5)
    with pytest.raises(BadInput, match=f"index {count}: it is empty"):
        asyncio.run(model.aclassify([*pixels, b""]))


def test_failures_and_cancellations_touch_nobody_else(model, gate):
    pixels = random_pixels(4, seed=1)

    async def main():
        images = [pixels[0], WHITE, pixels[1], BLACK, b"<html>", pixels[2], pixels[3]]
        tasks = await behind_a_running_batch(model, gate, map(model.aembed, images), 6)
        for cancelled in tasks[-2:]:  # one that waits, and the one that runs
            cancelled.cancel()
        await asyncio.wait(tasks[-2:])
        gate.open.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main())
    assert_embeds(np.concatenate([results[0], results[2], results[5]]), pixels[:3])
    kinds = [CheckFailed, MachineLacks, BadInput, asyncio.CancelledError, asyncio.CancelledError]
    assert all(isinstance(results[index], kind) for index, kind in zip([1, 3, 4, 6, 7], kinds, strict=True))
    assert gate.sizes == [1, 5, 1, 1, 1, 1, 1]  # the batch that failed, and then each of its calls alone


def test_an_image_that_overflows_fails_alone_without_a_second_run(model, gate):
    async def main():
        tasks = await behind_a_running_batch(model, gate, map(model.aembed, [random_pixels(2), WHITE]), 3)
        gate.open.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    good, failure, _ = asyncio.run(main())
    assert_embeds(good, random_pixels(2))
    assert isinstance(failure, CheckFailed) and "row 0" in str(failure) and gate.sizes == [1, 3]


def test_the_queue_is_bounded_and_cancelled_calls_let_go_of_their_images(model, gate):
    room, pixels = QUEUED_BATCHES * model.max_batch, random_pixels(200)
    images = [image.copy() for image in pixels]
    last = weakref.ref(images[-1])

    async def main():
        tasks = await behind_a_running_batch(model, gate, [model.aembed(images.pop(0)) for _ in range(200)], room)
        tasks[199].cancel()
        await asyncio.wait([tasks.pop(199)])
        await until(lambda: gc.collect() is not None and last() is None)
        assert model.scheduler.queued_rows < room + model.calls.preprocessor.threads
        gate.open.set()
        return await asyncio.gather(*tasks)

    assert_embeds(np.concatenate(asyncio.run(main())[:-1]), pixels[:199])


def test_huge_images_wait_for_each_other_and_nobody_waits_for_them(model, gate, monkeypatch):
    gate.open.set()
    monkeypatch.setattr(decode, "DECODED_ALONE", 30 * 30)
    huge, small = random_pixels(2 * model.calls.preprocessor.threads, (40, 40)), random_pixels(1, (20, 20))

    async def main():
        with decode.decoded(huge[0]):  # another's turn
            tasks = [asyncio.create_task(model.aembed(image)) for image in huge]
            await asyncio.sleep(0)
            assert len(await asyncio.wait_for(model.aembed(small), 60)) == 1
            assert not any(task.done() for task in tasks)
        return await asyncio.gather(*tasks)

    assert_embeds(np.concatenate(asyncio.run(main())), model.preprocess(huge))


@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize("call", [lambda model, images: model.embed(images), lambda m, i: asyncio.run(m.aembed(i))])
def test_running_out_of_memory_holds_no_pixels_while_the_error_lives(model, monkeypatch, call, count):
    decoded = []

    def fit(stored, preprocessing):
        decoded.append(weakref.ref(stored.picture))
        raise MemoryError

    monkeypatch.setattr("vit_deploy.images.batches.fit", fit)
    with pytest.raises(MachineLacks, match="out of memory") as kept:
        call(model, random_pixels(count, (20, 20)))
    wait_until(lambda: not any(picture() for picture in decoded))
    assert decoded and kept.value


def test_batches_fill_while_images_queue_for_the_decoders(_original, gate, monkeypatch):
    monkeypatch.setattr("vit_deploy.runtime.scheduler._LONGEST_FILL_S", 60)
    gate.open.set()
    pixels, may_decode = random_pixels(6), threading.Semaphore(0)

    async def main():
        tasks = [asyncio.create_task(model.aembed(image)) for image in pixels]
        for count in range(1, 4):
            may_decode.release()
            await until(lambda count=count: model.scheduler.queued_rows == count)
        may_decode.release()
        await until(lambda: gate.sizes == [4])
        may_decode.release()
        await until(lambda: gate.sizes == [4, 1])  # the last image is with a decoder, and nobody waits for that
        may_decode.release()
        return await asyncio.gather(*tasks)

    with vit_deploy.load(_original, backend="cpu", threads=1, check=False) as model:
        row = model.calls.preprocessor.row
        monkeypatch.setattr(model.calls.preprocessor, "row", lambda item: may_decode.acquire(timeout=60) and row(item))
        assert_embeds(np.concatenate(asyncio.run(main())), pixels)


def test_a_long_call_runs_whole_batches_in_order(model, gate):
    gate.open.set()
    assert_embeds(model.embed(iter(random_pixels(22))), random_pixels(22))
    assert gate.sizes == [4, 4, 4, 4, 4, 2]


def test_a_cancelled_endless_call_stops(model, gate):
    gate.open.set()

    async def main():
        task = asyncio.create_task(model.aembed(itertools.cycle(random_pixels(2))))
        await until(lambda: gate.sizes)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())
    model.close()  # which waits for the call to end


def test_closing_from_the_loop_lets_calls_finish_and_ends_the_threads(model, gate):
    pixels, before = random_pixels(20), set(threading.enumerate())

    async def main():
        tasks = await behind_a_running_batch(model, gate, [model.aembed(pixels[0]), model.aembed(pixels)], 5)
        threading.Thread(target=lambda: wait_until(lambda: model.scheduler.guard.refusal) or gate.open.set()).start()
        model.close()
        with pytest.raises(BadInput, match="closed"):
            await model.aembed(pixels[0])
        return await asyncio.gather(*tasks)

    one, many, _ = asyncio.run(main())
    assert_embeds(np.concatenate([one, many]), pixels[[0, *range(20)]])
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_forgotten_model_is_freed_with_its_threads(_original):
    before, model = set(threading.enumerate()), vit_deploy.load(_original, backend="cpu", check=False)
    assert_embeds(asyncio.run(model.aembed(random_pixels(3))), random_pixels(3))
    del model
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_another_tools_graph_never_shares_a_batch(tmp_path, gate):
    """It may be quantized by the range of the whole batch."""
    onnx.save(make_graph(), tmp_path / "other.onnx")
    with vit_deploy.load(tmp_path / "other.onnx", backend="cpu", check=False) as model, ThreadPoolExecutor(3) as pool:
        results = pool.map(model.run, [random_pixels(1)] * 3)
        wait_until(lambda: len(gate.sizes) == 3)
        gate.open.set()
        assert len(list(results)) == 3 and gate.sizes == [1, 1, 1]


def test_tasks_on_every_backend(rig):
    model, pixels = rig.load(), random_pixels(60)

    async def main():
        return await asyncio.gather(*map(model.aembed, pixels))

    np.testing.assert_allclose(np.concatenate(asyncio.run(main())), expected_outputs(pixels)["embedding"], atol=1e-3)


class TestStreams:
    def records(self, bad):
        yield from random_pixels(6)
        yield bad() if callable(bad) else bad
        yield from random_pixels(3, seed=1)

    def cut_picture():
        Image.fromarray(random_pixels(1)[0]).save(file := io.BytesIO(), "PNG")
        return Image.open(io.BytesIO(file.getvalue()[:200]))

    @pytest.mark.parametrize("bad", [b"<html>", cut_picture])
    def test_a_bad_record_is_skipped_in_its_place(self, model, gate, bad):
        gate.open.set()
        rows = list(model.stream(self.records(bad), skip_bad=True))
        assert rows.pop(6)["error"].startswith("Cannot read the image at index 6")
        assert_embeds([row["embedding"] for row in rows], np.concatenate([random_pixels(6), random_pixels(3, seed=1)]))

    @pytest.mark.parametrize(
        ("bad", "skip_bad", "error"),
        [
            (b"", False, BadInput),
            (cut_picture, False, BadInput),
            (WHITE[0], True, CheckFailed),
            ({}.popitem, True, KeyError),
        ],
    )
    def test_whatever_ends_it_the_rows_before_come_first(self, model, gate, bad, skip_bad, error):
        gate.open.set()
        rows = []
        with pytest.raises(error):
            rows.extend(row["embedding"] for row in model.stream(self.records(bad), skip_bad=skip_bad))
        assert_embeds(rows, random_pixels(6))


def test_unknown_options_are_refused(_original, model):
    with pytest.raises(BadInput, match="one of exact, fast, gpu"):
        vit_deploy.load(_original, decode="quick")
    with pytest.raises(BadInput, match="'rgb' or 'bgr'"):
        model.embed(random_pixels(1), order="BGR")
