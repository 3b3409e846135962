"""20,000 mixed requests to `serve`, a tenth bad or dropped; then overload. Is each answer its own, and memory flat?

    python -m benchmarks.serving_soak --images photos/

The engine is standin_engine.py's. Exits 1 on a wrong answer, or if memory grows by 10% after the first fifth.
"""

import argparse
import asyncio
import io
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import standin_engine
from benchmarks.http_load import ask, reply, request, running
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import find_images, read_pixels
from vit_deploy.system.cpus import cpu_name

CLIENTS, CROWD, MOST_GROWTH = 48, 600, 1.1
GOOD = ("classify", "embed", "npy", "multipart")
BAD = ("cut", "not an image", "bad part", "too large", "drops half-way", "drops after sending", "stalls")
FORM = "multipart/form-data; boundary=a-boundary"


def form(parts: dict[str, bytes]) -> bytes:
    head = '--a-boundary\r\nContent-Disposition: form-data; name="files"; filename="{}"\r\n\r\n'
    return b"".join(head.format(name).encode() + part + b"\r\n" for name, part in parts.items()) + b"--a-boundary--"


class Client:
    def __init__(self, port: int, files: list[bytes], expected: dict[str, np.ndarray]) -> None:
        self.port, self.files, self.expected = port, files, expected
        self.stalled: list[asyncio.StreamWriter] = []

    async def visit(self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[str, bool]:
        """The kind of request, and whether the reply was right."""
        dice = random.Random(number)
        kind = dice.choice(GOOD if number % 10 else BAD)
        picks = dice.sample(range(len(self.files)), 3 if kind == "multipart" else 1)
        file = self.files[picks[0]]
        if kind in BAD[3:]:
            return kind, await self._on_its_own_connection(kind, request("/embed", file))
        if kind in ("multipart", "bad part"):
            parts = {f"{pick}.jpg": self.files[pick] for pick in picks} | (
                {f"bad-{number}": b"?"} if kind in BAD else {}
            )
            writer.write(request("/embed", form(parts), FORM))
        else:
            body = file[: len(file) // 2] if kind == "cut" else bytes(4 << 20) if kind == "not an image" else file
            accept = "application/x-npy" if kind == "npy" else "*/*"
            writer.write(request("/classify" if kind == "classify" else "/embed", body, accept=accept))
        status, answer = await reply(reader)
        if kind in BAD:
            return kind, status == 400 and (f"bad-{number}" if kind == "bad part" else "body").encode() in answer
        return kind, status == 200 and self.is_right(kind, answer, picks)

    def is_right(self, kind: str, answer: bytes, picks: list[int]) -> bool:
        if kind == "classify":
            logits = self.expected["logits"][picks[0]]
            return logits[json.loads(answer)["predictions"][0][0]["index"]] > logits.max() - 1e-4
        vectors = np.load(io.BytesIO(answer)) if kind == "npy" else json.loads(answer)["embeddings"]
        return len(vectors) == len(picks) and np.allclose(vectors, self.expected["embedding"][picks], atol=1e-5)

    async def _on_its_own_connection(self, kind: str, message: bytes) -> bool:
        if kind == "too large":
            return (await ask(self.port, b"POST /embed HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n"))[0] == 413
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(message if kind == "drops after sending" else message[: len(message) // 2])
        self.stalled.append(writer) if kind == "stalls" else writer.close()
        return True


async def soak(client: Client, server: psutil.Process, count: int) -> bool:
    numbers, tally, memory = iter(range(count)), Counter(), []

    async def visitor() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", client.port)
        for number in numbers:
            tally[await client.visit(number, reader, writer)] += 1
            if (number + 1) % (count // 100) == 0:
                memory.append(server.memory_info().rss / 1e6)
        writer.close()

    await asyncio.gather(*(visitor() for _ in range(CLIENTS)))
    wrong = sum(found for (_, right), found in tally.items() if not right)
    print(f"{count:,} requests, {wrong} answered wrongly: {', '.join(f'{n:,} {k}' for (k, _), n in tally.items())}")
    return is_flat(memory) and not wrong


async def overload(client: Client, server: psutil.Process, rounds: int = 20) -> bool:
    statuses, memory = Counter(), []

    async def visitor(index: int) -> None:
        pick = index % len(client.files)
        reader, writer = await asyncio.open_connection("127.0.0.1", client.port)
        for _ in range(rounds):
            writer.write(request("/embed", client.files[pick]))
            status, answer = await reply(reader)
            statuses[status if status != 200 or client.is_right("embed", answer, [pick]) else "wrong"] += 1
            if statuses.total() % (CROWD * rounds // 100) == 0:
                memory.append(server.memory_info().rss / 1e6)
        writer.close()

    await asyncio.gather(*map(visitor, range(CROWD)))
    print(f"{CROWD} clients at once: {dict(statuses)}")
    return is_flat(memory) and set(statuses) == {200, 429}


def is_flat(memory: list[float]) -> bool:
    peaks = [max(part) for part in np.array_split(memory, 5)]
    print(f"  the server's peak memory in each fifth: {', '.join(f'{peak:.0f}' for peak in peaks)} MB")
    return max(peaks) <= MOST_GROWTH * peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--requests", type=int, default=20_000)
    options = parser.parse_args()
    files = [path.read_bytes() for path in find_images(options.images)]
    with tempfile.TemporaryDirectory() as folder:
        engine = standin_engine.write(folder)
        recipe = read_manifest(engine).preprocessing
        expected = standin_engine.answers(np.stack([read_pixels(file, recipe, fast=True) for file in files]))
        with running(sys.executable, "serve+fast", engine, request("/embed", files[0])) as (port, pid):
            client, server = Client(port, files, expected), psutil.Process(pid)
            print(cpu_name())
            passed = [uvloop.run(soak(client, server, options.requests)), uvloop.run(overload(client, server))]
        log = engine.with_name("serve+fast.log").read_text().splitlines()[2:]
        print(f"Lines in the server's log after it was ready: {len(log)}", *log[:30], sep="\n")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
