"""The server and the runtime, on a stand-in engine that takes 2 ms a batch, so that the host's work decides.

    python -m benchmarks.serving --images photos/ [--parts rate faults batching]

rate      Requests a second and p99 for 64 clients, against Mosec. Only the server whose turn it is runs.
faults    10,000 mixed requests to two workers, across a reload and a killed worker. Some are bad, dropped or stalled.
batching  64 callers of `classify` against one, and what a lone call waits beyond the engine itself.

It needs Linux, and exits 1 if a target is missed.
"""

import argparse
import asyncio
import io
import json
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import uvloop

import vit_deploy
from benchmarks.support import standin_engine
from benchmarks.support.http_load import FORM, ask, form, reply, request, running
from benchmarks.support.report import conclude, table, this_cpu
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import find_images, read_pixels
from vit_deploy.runtime.predictions import top_predictions
from vit_deploy.system.cpus import available_cpus

CLIENTS = 64
PEER, OURS = "mosec --our-decoder", f"serve --decode fast --workers {available_cpus()}"
SERVERS = (PEER, "mosec", OURS, "serve --decode fast", "serve")
MOSEC_TIMEOUT = b"inference timeout"
GOOD = ("classify", "embed", "npy", "form")
BAD = ("cut", "not an image", "bad part", "too large", "drops half-way", "drops after sending", "stalls")


def rate(engine, files, expected, options):
    messages, logits = [request("/classify", file) for file in files], expected["logits"]

    async def load(port, seconds):
        times, turns = [], iter(range(10**9))

        async def client():
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            while (before := time.perf_counter()) < started + seconds:
                index = next(turns) % len(messages)
                writer.write(messages[index])
                status, body = await reply(reader)
                times.append(time.perf_counter() - before)
                if body == MOSEC_TIMEOUT:
                    raise TimeoutError
                assert status == 200, body
                assert logits[index, json.loads(body)["predictions"][0][0]["index"]] > logits[index].max() - 1
            writer.close()

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return len(times) / (time.perf_counter() - started), 1000 * np.percentile(times, 99)

    def turn(name, seconds):
        os.killpg(servers[name].pid, signal.SIGCONT)
        try:
            result = uvloop.run(load(servers[name].port, seconds))
        except TimeoutError:  # our pausing may be the cause, so it is not held against Mosec
            print(f"`{name}` left a request unanswered, so its turn is repeated.")
            result = uvloop.run(load(servers[name].port, seconds))
        os.killpg(servers[name].pid, signal.SIGSTOP)  # Mosec polls while it is idle
        return result

    with ExitStack() as stack:
        servers = {}
        for name in options.servers:
            servers[name] = stack.enter_context(running(name, engine, messages[0]))
            turn(name, 1)
        rounds = [{name: turn(name, options.seconds) for name in servers} for _ in range(options.rounds)]
    rates, tails = ({name: median(each[name][side] for each in rounds) for name in servers} for side in (0, 1))
    ratios = {name: median(each[name][0] / each[options.servers[0]][0] for each in rounds) for name in servers}
    rows = [(f"`{name}`", f"{rates[name]:.0f}", f"{ratios[name]:.2f}x", f"{tails[name]:.0f} ms") for name in servers]
    print(table(("Server", "Requests a second", "Median ratio", "p99"), rows))
    return [(f"`{OURS}` matches `{options.servers[0]}`", ratios[OURS] >= 1)] if OURS in ratios else []


class MixedRequests:
    """Request number n is always the same one. Every tenth is bad."""

    def __init__(self, port, files, expected):
        self.port, self.files, self.expected = port, files, expected
        self.stalled = []

    async def is_answered_rightly(self, number, reader, writer):
        dice = random.Random(number)
        kind = dice.choice(GOOD if number % 10 else BAD)
        picks = dice.sample(range(len(self.files)), 3 if kind == "form" else 1)
        file = self.files[picks[0]]
        if kind in BAD[3:]:
            return await self._on_its_own_connection(kind, request("/embed", file))
        if kind in ("form", "bad part"):
            parts = {f"{pick}.jpg": self.files[pick] for pick in picks}
            writer.write(request("/embed", form(parts | ({f"bad-{number}": b"?"} if kind in BAD else {})), FORM))
        else:
            body = file[: len(file) // 2] if kind == "cut" else bytes(4 << 20) if kind == "not an image" else file
            accept = "application/x-npy" if kind == "npy" else "*/*"
            writer.write(request("/classify" if kind == "classify" else "/embed", body, accept=accept))
        status, answer = await reply(reader)
        if kind in BAD:
            return status == 400 and (f"bad-{number}" if kind == "bad part" else "body").encode() in answer
        return status == 200 and self._is_right(kind, answer, picks)

    def _is_right(self, kind, answer, picks):
        if kind == "classify":
            logits = self.expected["logits"][picks[0]]
            return bool(logits[json.loads(answer)["predictions"][0][0]["index"]] > logits.max() - 1e-4)
        vectors = np.load(io.BytesIO(answer)) if kind == "npy" else json.loads(answer)["embeddings"]
        return len(vectors) == len(picks) and np.allclose(vectors, self.expected["embedding"][picks], atol=1e-5)

    async def _on_its_own_connection(self, kind, message):
        if kind == "too large":
            too_large = b"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"
            return (await ask(self.port, too_large))[0] == 413
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(message if kind == "drops after sending" else message[: len(message) // 2])
        self.stalled.append(writer) if kind == "stalls" else writer.close()
        return True


def faults(engine, files, expected, options):
    """Sends SIGHUP after a quarter of the requests, and kills a worker after half of them."""
    numbers, outcomes, memory, doomed = iter(range(options.requests)), Counter(), [], set()

    def workers():
        return [child for child in psutil.Process(server.pid).children() if "spawn_main" in " ".join(child.cmdline())]

    def disturb(number):
        if number == options.requests // 4:
            os.kill(server.pid, signal.SIGHUP)
        elif number == options.requests // 2:
            victim = max(workers(), key=lambda worker: worker.num_fds())
            victim.suspend()  # so that its connections are known exactly
            doomed.update(each.raddr.port for each in victim.net_connections() if each.raddr)
            victim.kill()
        elif number % 100 == 99:
            memory.append(max(worker.memory_info().rss for worker in workers()) / 1e6)

    async def client(requests):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for number in numbers:
            disturb(number)
            port = writer.get_extra_info("sockname")[1]
            try:
                outcomes["right" if await requests.is_answered_rightly(number, reader, writer) else "wrong"] += 1
            except (OSError, EOFError, RuntimeError):  # uvloop raises the last for a write after a reset
                outcomes["lost with the killed worker" if port in doomed else "lost elsewhere"] += 1
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.close()

    async def run():
        requests = MixedRequests(server.port, files, expected)
        await asyncio.gather(*(client(requests) for _ in range(CLIENTS)))
        metrics = (await ask(server.port, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"))[1].decode()
        for writer in requests.stalled:
            writer.close()
        return metrics

    with running("serve --decode fast --workers 2", engine, request("/embed", files[0])) as server:
        metrics = uvloop.run(run())
        print(server.log.read_text())
    peaks = [max(part) for part in np.array_split(memory, 5)]
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()))
    print(f"The larger worker's peak memory in each fifth: {', '.join(f'{peak:.0f}' for peak in peaks)} MB")
    return [
        ("no wrong answer", not outcomes["wrong"]),
        ("requests fail only in the killed worker", not outcomes["lost elsewhere"]),
        ("both workers reloaded", 'vit_deploy_reloads_total{result="ok"} 2.0' in metrics),
        ("the killed worker was replaced", "vit_deploy_workers 2.0" in metrics),
    ]


def batching(engine, files, expected, options):
    """The images have the model's size, so nothing is decoded. The peer is the same engine behind a lock."""
    pixels = np.random.default_rng(0).integers(0, 256, (CLIENTS, standin_engine.SIZE, standin_engine.SIZE, 3), np.uint8)
    best, lock, seconds = standin_engine.answers(pixels)["logits"].argmax(1), threading.Lock(), 0.4

    def unbatched(image):
        with lock:
            outputs = standin_engine.run(image[None])
        return top_predictions(outputs["logits"], model.manifest, 5)

    def from_threads(call, callers, end):
        def caller(index):
            times = []
            while (before := time.perf_counter()) < end:
                assert call(pixels[index])[0][0].index == best[index]
                times.append(time.perf_counter() - before)
            return times

        with ThreadPoolExecutor(callers) as pool:
            return list(pool.map(caller, range(callers)))

    async def from_tasks(callers, end):
        async def caller(index):
            times = []
            while (before := time.perf_counter()) < end:
                assert (await model.aclassify(pixels[index]))[0][0].index == best[index]
                times.append(time.perf_counter() - before)
            return times

        return await asyncio.gather(*map(caller, range(callers)))

    def measure(run, callers):
        """Returns calls a second, and the median call in milliseconds."""
        started = time.perf_counter()
        times = [each for caller in run(callers, started + seconds) for each in caller]
        return len(times) / (time.perf_counter() - started), 1000 * median(times)

    peer = "The engine behind a lock"
    contenders = {
        peer: lambda *arguments: from_threads(unbatched, *arguments),
        "`classify` from threads": lambda *arguments: from_threads(model.classify, *arguments),
        "`aclassify`": lambda *arguments: asyncio.run(from_tasks(*arguments)),
    }
    with standin_engine.installed(), vit_deploy.load(engine, backend="cpu") as model:
        rounds = [
            {name: (measure(run, 1), measure(run, CLIENTS)) for name, run in contenders.items()}
            for _ in range(options.rounds)
        ]
    gains = {name: median(each[name][1][0] / each[name][0][0] for each in rounds) for name in contenders}
    waits = {name: median(each[name][0][1] - each[peer][0][1] for each in rounds) for name in contenders}
    rows = [(name, f"{gains[name]:.1f}x", f"{waits[name]:.2f} ms") for name in contenders]
    print(table(("", f"{CLIENTS} callers against one", "A lone call's added wait"), rows))
    return [
        (f"{name} gains 10x, and adds under 0.3 ms to a lone call", gains[name] >= 10 and waits[name] < 0.3)
        for name in contenders
        if name != peer
    ]


def main():
    parts = {part.__name__: part for part in (rate, faults, batching)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--servers", nargs="+", default=SERVERS, help="for rate; ratios are to the first")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--seconds", type=float, default=2, help="of each turn in rate")
    parser.add_argument("--requests", type=int, default=10_000, help="for faults")
    options = parser.parse_args()
    files = [path.read_bytes() for path in find_images(options.images)]
    print(f"{this_cpu()}, shared with the clients")
    with tempfile.TemporaryDirectory() as folder:
        engine = standin_engine.write(folder)
        preprocessing = read_manifest(engine).preprocessing
        expected = standin_engine.answers(np.stack([read_pixels(file, preprocessing, fast=True) for file in files]))
        targets = [target for part in options.parts for target in parts[part](engine, files, expected, options)]
    conclude(targets)


if __name__ == "__main__":
    main()
