"""Callers of one image each, on an engine that takes 2 ms a batch: 64 of them against one, and one against no queue.

    python -m benchmarks.batching

The images have the model's size, so nothing is decoded. The peer is the same engine behind a lock, with no batching;
for `aclassify`, that in a thread, which is the least that an event loop could do.
Exits 1 if a target is missed.
"""

import asyncio
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import vit_deploy
from benchmarks import standin_engine
from tests.artefacts import random_pixels
from vit_deploy.runtime.predictions import top_predictions
from vit_deploy.system.cpus import cpu_name

CALLERS, ROUNDS, SECONDS = 64, 11, 0.5
LEAST_GAIN, MOST_WAIT_MS = 10, 0.3
PIXELS = random_pixels(CALLERS, (standin_engine.SIZE,) * 2)
BEST = standin_engine.answers(PIXELS)["logits"].argmax(1)

Result = tuple[float, float]  # calls a second, and the median call in milliseconds


def summary(times: list[list[float]], started: float) -> Result:
    every = [each for caller in times for each in caller]
    return len(every) / (time.perf_counter() - started), 1000 * median(every)


def from_threads(call: Callable, callers: int) -> Result:
    def caller(index: int) -> list[float]:
        times = []
        while (before := time.perf_counter()) < started + SECONDS:
            found = call(PIXELS[index])
            times.append(time.perf_counter() - before)
            assert found[0][0].index == BEST[index]
        return times

    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return summary(list(pool.map(caller, range(callers))), started)


async def from_tasks(call: Callable[..., Awaitable], callers: int) -> Result:
    async def caller(index: int) -> list[float]:
        times = []
        while (before := time.perf_counter()) < started + SECONDS:
            found = await call(PIXELS[index])
            times.append(time.perf_counter() - before)
            assert found[0][0].index == BEST[index]
        return times

    started = time.perf_counter()
    return summary(await asyncio.gather(*map(caller, range(callers))), started)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, standin_engine.installed():
        model, lock = vit_deploy.load(standin_engine.write(folder), backend="cpu"), threading.Lock()

        def unbatched(image: object) -> list:
            with lock:
                outputs = standin_engine.run(image[None])
            return top_predictions(outputs["logits"], model.manifest, 5)

        contenders = {
            "no batching": lambda callers: from_threads(unbatched, callers),
            "classify": lambda callers: from_threads(model.classify, callers),
            "in a thread": lambda callers: asyncio.run(from_tasks(partial(asyncio.to_thread, unbatched), callers)),
            "aclassify": lambda callers: asyncio.run(from_tasks(model.aclassify, callers)),
        }
        rounds = [{name: (run(1), run(CALLERS)) for name, run in contenders.items()} for _ in range(ROUNDS)]
    print(f"{cpu_name()}, medians of {ROUNDS} interleaved rounds")
    met = True
    for name in contenders:
        one, many = (median(each[name][side][0] for each in rounds) for side in (0, 1))
        gain = median(each[name][1][0] / each[name][0][0] for each in rounds)
        wait = median(each[name][0][1] - each["no batching"][0][1] for each in rounds)
        beyond = median(each[name][0][1] - each["in a thread"][0][1] for each in rounds)
        print(f"{name:12} one caller {one:.0f}/s, waiting {wait:.2f} ms more", end="")
        print(f" ({beyond:.2f} more than in a thread)" * (name == "aclassify"), end="; ")
        print(f"{CALLERS} callers {many:.0f}/s, {gain:.1f}x")
        met &= "classify" not in name or (gain >= LEAST_GAIN and wait < MOST_WAIT_MS)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
