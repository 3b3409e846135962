"""The server and the runtime, on a stand-in engine that takes 2 ms a batch, so that the host's work decides.

    python -m benchmarks.serving --images photos/ [--parts rate faults batching] [--against CHECKOUT]

rate      Requests a second and p99 for 64 clients, against Mosec. Only the server whose turn it is runs.
faults    10,000 mixed requests to two workers with a small real graph. Some are bad, dropped or stalled. Meanwhile the
          model is exported again, copied over and reloaded, a worker is killed, and the log is closed.
batching  64 callers of `classify` against one, and what a lone call waits beyond the engine itself.
cost      The server's CPU time for a request, against the checkout that --against names.

It needs Linux, and exits 1 if a target is missed.
"""

import argparse
import asyncio
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import uvloop
from PIL import Image

import vit_deploy
from benchmarks.support import standin_engine
from benchmarks.support.http_load import reply, request, running
from benchmarks.support.report import conclude, table, this_cpu
from benchmarks.support.soak import soak
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import find_images, read_pixels
from vit_deploy.runtime.answers.classes import top_predictions
from vit_deploy.system.cpus import available_cpus

CLIENTS = 64
PEER, OURS = "mosec --our-decoder", f"serve --decode fast --workers {available_cpus()}"
SERVERS = (PEER, "mosec", OURS, "serve --decode fast", "serve")
MOSEC_TIMEOUT = b"inference timeout"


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


def faults(engine, files, expected, options):
    return soak(engine.parent, files, CLIENTS, options.requests)


def cost(engine, files, expected, options):
    """The image is tiny, so that what the server itself does is most of the cost."""
    Image.open(io.BytesIO(files[0])).resize((32, 32)).save(small := io.BytesIO(), "JPEG")
    message, requests = request("/classify", small.getvalue()), 10 * CLIENTS

    async def load(port):
        async def client():
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            for _ in range(requests // CLIENTS):
                writer.write(message)
                assert (await reply(reader))[0] == 200
            writer.close()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def turn(server):
        """Returns the milliseconds of CPU that a request takes, in all of the server's processes."""
        processes = [parent := psutil.Process(server.pid), *parent.children()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        await load(server.port)
        return 1000 * (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / requests

    async def side_by_side(*servers):
        """Both work at once, so whatever else the machine does slows them alike. The first round warms them up."""
        return [await asyncio.gather(*map(turn, servers)) for _ in range(options.rounds + 1)][1:]

    # The other checkout writes its own model, as it may be unable to read this one's format.
    write = "import sys; from benchmarks.support.standin_engine import write; print(write(sys.argv[1]))"
    command = [sys.executable, "-c", write, engine.parent / "other"]
    their_engine = Path(subprocess.check_output(command, cwd=options.against, text=True).strip())
    rows, targets = [], []
    for name in ("serve --decode fast", "serve --decode fast --workers 2"):
        with running(name, engine, message) as ours, running(name, their_engine, message, options.against) as theirs:
            here, there = np.transpose(uvloop.run(side_by_side(ours, theirs)))
        logs = np.log(here / there)
        ratio, error = np.exp(logs.mean()), 2 * logs.std(ddof=1) / np.sqrt(len(logs))
        rows.append((f"`{name}`", f"{median(here):.3f} ms", f"{median(there):.3f} ms", f"{ratio:.3f} ± {error:.3f}"))
        targets.append((f"`{name}` costs no more, to within two standard errors", ratio - error <= 1))
    print(table(("CPU time for a request", "This checkout", str(options.against), "Ratio"), rows))
    return targets


def batching(engine, files, expected, options):
    """The images have the model's size, so nothing is decoded. The peer is the same engine behind a lock."""
    pixels = np.random.default_rng(0).integers(0, 256, (CLIENTS, standin_engine.SIZE, standin_engine.SIZE, 3), np.uint8)
    best, lock, seconds = standin_engine.answers(pixels)["logits"].argmax(1), threading.Lock(), 0.4

    def unbatched(image):
        with lock:
            outputs = standin_engine.run(image[None])
        return top_predictions(outputs["logits"], model.manifest.specs["logits"], 5)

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
    parts = {part.__name__: part for part in (rate, faults, batching, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--parts", nargs="+", choices=parts, help="by default, all that can run")
    parser.add_argument("--against", type=Path, help="for cost: the folder of another checkout")
    parser.add_argument("--servers", nargs="+", default=SERVERS, help="for rate; ratios are to the first")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--seconds", type=float, default=2, help="of each turn in rate")
    parser.add_argument("--requests", type=int, default=10_000, help="for faults")
    options = parser.parse_args()
    options.parts = options.parts or [part for part in parts if part != "cost" or options.against]
    if "cost" in options.parts and not (options.against and (options.against / "vit_deploy").is_dir()):
        parser.error("cost needs --against, with the folder of another checkout")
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
