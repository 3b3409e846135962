"""`serve` against LitServe and Mosec: requests a second and p99 for 64 clients, on the same engine and JPEGs.

    python -m benchmarks.serving --images photos/ [--peers-python OTHER/bin/python]

The engine stands for a GPU (standin_engine.py), so the host's work decides. The peers decode with Pillow, as their
examples do, each in several arrangements; "+fast" lends them our decoder, which shows what the servers alone are worth.
Only the server whose turn it is runs. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import uvloop

from benchmarks import standin_engine
from benchmarks.http_load import reply, request, running
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import find_images, read_batch
from vit_deploy.system.cpus import available_cpus, cpu_name

CLIENTS, LEAST_GAIN = 64, 1.5
PEERS = ("mosec+staged", "mosec+spare", "mosec+spare+8", "litserve", "litserve+spare+8")
OTHERS = ("mosec+spare+8+fast", "serve", "serve+fast")


async def load(port: int, messages: list[bytes], logits: np.ndarray, seconds: float) -> tuple[float, float]:
    """Requests a second, and p99 in milliseconds. Every answer must be a best class of its own image."""
    times, turns = [], iter(range(10**9))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (before := time.perf_counter()) < started + seconds:
            index = next(turns) % len(messages)
            writer.write(messages[index])
            status, body = await reply(reader)
            times.append(time.perf_counter() - before)
            assert status == 200, body
            assert logits[index, json.loads(body)["predictions"][0][0]["index"]] > logits[index].max() - 1
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return len(times) / (time.perf_counter() - started), 1000 * float(np.percentile(times, 99))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--peers-python", default=sys.executable, help="one that has litserve and mosec")
    parser.add_argument("--servers", nargs="+", default=[*PEERS, *OTHERS], help="as servers.py names them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    paths = find_images(options.images)
    messages = [request("/classify", path.read_bytes()) for path in paths]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        engine, servers = standin_engine.write(folder), {}
        logits = standin_engine.answers(read_batch(paths, read_manifest(engine).preprocessing))["logits"]

        def turn(name: str, seconds: float) -> tuple[float, float]:
            port, group = servers[name]
            os.killpg(group, signal.SIGCONT)
            result = uvloop.run(load(port, messages, logits, seconds))
            os.killpg(group, signal.SIGSTOP)  # some poll while they are idle
            return result

        for name in options.servers:
            python = sys.executable if name.startswith("serve") else options.peers_python
            servers[name] = stack.enter_context(running(python, name, engine, messages[0]))
            turn(name, 1)
        rounds = [{name: turn(name, options.seconds) for name in servers} for _ in range(options.rounds)]
    print(f"{cpu_name()}, {available_cpus()} cores shared with the client, medians of {options.rounds} rounds")
    rates, tails = ({name: median(each[name][side] for each in rounds) for name in servers} for side in (0, 1))
    peer = max((name for name in servers if "fast" not in name and name != "serve"), key=rates.get)
    gains = {name: median(each[name][0] / each[peer][0] for each in rounds) for name in servers}
    for name in servers:
        print(f"{name:24}{rates[name]:5.0f} a second, {gains[name]:.2f}x the best peer; p99 {tails[name]:.0f} ms")
    return int(gains["serve+fast"] < LEAST_GAIN or tails["serve+fast"] > tails[peer])


if __name__ == "__main__":
    sys.exit(main())
