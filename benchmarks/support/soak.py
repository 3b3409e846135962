"""Mixed requests to two workers, while the model's files are replaced, a worker is killed and the log is closed.

The engine is a small real graph with its weights in a file of their own, so that a change to that file would show.
"""

import asyncio
import io
import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from unittest import mock

import numpy as np
import psutil
import uvloop

from benchmarks.support.http_load import FORM, ask, form, reply, request, running
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import read_pixels

GOOD = ("classify", "embed", "npy", "form")
BAD = ("cut", "not an image", "bad part", "too large", "drops half-way", "drops after sending", "stalls")
RELEASES, CLASSES, SIZE, ROUNDS = 5, 20, (64, 64), 10


def _write_release(folder, seed):
    """Its products are Einsums. ONNX Runtime copies a MatMul's weights, which would hide a change to their file."""
    import onnx

    from tests import artefacts

    model = artefacts.make_graph(size=SIZE, classes=CLASSES, seed=seed)
    for node in model.graph.node:
        if node.op_type == "MatMul":
            node.op_type = "Einsum"
            node.attribute.append(onnx.helper.make_attribute("equation", "bi,ij->bj"))
    labels = [f"{seed}/{index}" for index in range(CLASSES)]
    with mock.patch.object(artefacts, "make_graph", return_value=model):
        return artefacts.write_artefact(
            folder, size=SIZE, classes=CLASSES, seed=seed, labels=labels, external_data=True
        )


class Releases:
    """Exports to one name, numbered in the order in which they go live. Each has its own weights and labels."""

    def __init__(self, folder, files):
        from tests.artefacts import expected_outputs

        self.graphs = [_write_release(folder / f"release-{seed}", seed) for seed in range(RELEASES)]
        preprocessing = read_manifest(self.graphs[0]).preprocessing
        pixels = np.stack([read_pixels(file, preprocessing, fast=True) for file in files])
        self.expected = [expected_outputs(pixels, CLASSES, seed) for seed in range(RELEASES)]
        self.live = shutil.copytree(self.graphs[0].parent, folder / "live") / self.graphs[0].name
        self.on_disk = 0
        self.newest_allowed = 0  # the server has not been told to load any later one
        self.newest_seen = 0  # no request that begins now may get an earlier one

    def export_next(self):
        """Renames each file into place, as an export does."""
        for file in self._next_files():
            shutil.copyfile(file, self.live.with_name("incoming")).replace(self.live.with_name(file.name))

    def copy_next(self):
        """Writes into the files that are there, as cp does."""
        for file in self._next_files():
            shutil.copyfile(file, self.live.with_name(file.name))

    def is_right(self, kind, answer, picks, oldest):
        for number in range(oldest, self.newest_allowed + 1):
            if self._is_from(number % RELEASES, kind, answer, picks):
                self.newest_seen = max(self.newest_seen, number)
                return True
        return False

    def _is_from(self, seed, kind, answer, picks):
        if kind == "classify":
            logits, best = self.expected[seed]["logits"][picks[0]], json.loads(answer)["predictions"][0][0]
            return best["label"] == f"{seed}/{best['index']}" and logits[best["index"]] > logits.max() - 1e-3
        vectors = np.load(io.BytesIO(answer)) if kind == "npy" else json.loads(answer)["embeddings"]
        return len(vectors) == len(picks) and np.allclose(vectors, self.expected[seed]["embedding"][picks], atol=1e-4)

    def _next_files(self):
        self.on_disk += 1
        return sorted(self.graphs[self.on_disk % RELEASES].parent.iterdir())


class MixedRequests:
    """Request number n is always the same one. Every tenth is bad."""

    def __init__(self, port, files, releases):
        self.port, self.files, self.releases = port, files, releases
        self.stalled = []

    async def is_answered_rightly(self, number, reader, writer):
        dice, oldest = random.Random(number), self.releases.newest_seen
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
        return status == 200 and self.releases.is_right(kind, answer, picks, oldest)

    async def _on_its_own_connection(self, kind, message):
        if kind == "too large":
            too_large = b"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"
            return (await ask(self.port, too_large))[0] == 413
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(message if kind == "drops after sending" else message[: len(message) // 2])
        self.stalled.append(writer) if kind == "stalls" else writer.close()
        return True


class Soak:
    def __init__(self, server, files, releases, requests):
        self.server, self.releases, self.requests = server, releases, requests
        self.mixed = MixedRequests(server.port, files, releases)
        self.outcomes = Counter()
        self.memory = []  # of the supervisor and its workers together, in MB
        self._numbers = count()
        self._doomed = set()  # the clients' ports on the worker that was killed
        self._ended = False

    async def run(self, clients):
        tasks = [asyncio.create_task(self._client()) for _ in range(clients)]
        try:
            await self._disturb()
        finally:
            self._ended = True
            await asyncio.gather(*tasks)
            for writer in self.mixed.stalled:
                writer.close()

    async def metric(self, name):
        text = (await ask(self.server.port, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"))[1].decode()
        return sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))

    async def _client(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        while not self._ended:
            number, port = next(self._numbers), writer.get_extra_info("sockname")[1]
            if number % 100 == 99:
                with suppress(psutil.NoSuchProcess):  # the worker that has just been killed
                    processes = [psutil.Process(self.server.pid), *self._workers()]
                    self.memory.append(sum(process.memory_info().rss for process in processes) / 1e6)
            try:
                outcome = "right" if await self.mixed.is_answered_rightly(number, reader, writer) else "wrong"
            except (OSError, EOFError, RuntimeError):  # uvloop raises the last for a write after a reset
                outcome = "lost with the killed worker" if port in self._doomed else "lost elsewhere"
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            self.outcomes[outcome] += 1
        writer.close()

    async def _disturb(self):
        releases = self.releases
        for turn in range(ROUNDS):
            if turn == 1:
                await self._kill_a_worker()
            if turn == ROUNDS // 2:
                self.server.close_log()
            releases.copy_next()  # with no signal, so the answers must not change
            await self._until_answered((turn + 0.5) / ROUNDS)
            await self._reload()
            releases.newest_allowed += 1
            await self._reload(meanwhile=releases.copy_next if turn % 2 else releases.export_next)  # it may fail
            releases.export_next()
            await self._reload()
            await self._until_answered((turn + 1) / ROUNDS)

    async def _reload(self, meanwhile=None):
        async def has_ended():
            return await self.metric("vit_deploy_reloads_total") > before

        before = await self.metric("vit_deploy_reloads_total")
        self.releases.newest_allowed = max(self.releases.newest_allowed, self.releases.on_disk)
        os.kill(self.server.pid, signal.SIGHUP)
        if meanwhile:
            await asyncio.sleep(random.uniform(0, 0.2))
            meanwhile()
        await _until(has_ended, "a reload")
        if not meanwhile:
            self.releases.newest_seen = self.releases.on_disk

    async def _kill_a_worker(self):
        async def is_replaced():
            return not psutil.pid_exists(victim.pid) and await self.metric("vit_deploy_workers") == 2

        victim = max(self._workers(), key=lambda worker: worker.num_fds())
        victim.suspend()  # so that its connections are known exactly
        self._doomed.update(each.raddr.port for each in victim.net_connections() if each.raddr)
        victim.kill()
        await asyncio.sleep(0.5)
        await _until(is_replaced, "the worker's replacement")

    async def _until_answered(self, share):
        goal = max(share * self.requests, self.outcomes.total() + 100)
        while self.outcomes.total() < goal:
            await asyncio.sleep(0.02)

    def _workers(self):
        children = psutil.Process(self.server.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


async def _until(condition, what):
    deadline = time.monotonic() + 60
    while not await condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The soak waited a minute for {what}.")
        await asyncio.sleep(0.1)


def soak(folder, files, clients, requests):
    """Prints what happened, and returns each target with whether it was met."""
    releases = Releases(folder, files)
    name = "serve --decode fast --workers 2"
    with running(name, releases.live, request("/embed", files[0]), real_engine=True) as server:
        state = Soak(server, files, releases, requests)
        uvloop.run(state.run(clients))
        reloads = [
            uvloop.run(state.metric(f'vit_deploy_reloads_total{{result="{kind}"}}')) for kind in ("ok", "failed")
        ]
        print(server.log.read_text())
        status = server.stop()
    peaks = [max(part) for part in np.array_split(state.memory, 5)]
    print(", ".join(f"{number:,} {outcome}" for outcome, number in state.outcomes.items()))
    print(f"{releases.on_disk} releases; {reloads[0]:.0f} reloads succeeded, and {reloads[1]:.0f} failed")
    print(f"The server's peak memory in each fifth: {', '.join(f'{peak:.0f}' for peak in peaks)} MB")
    return [
        ("no answer is wrong, or from a model that is not in service", not state.outcomes["wrong"]),
        ("requests fail only in the killed worker", not state.outcomes["lost elsewhere"]),
        ("the last fifth takes at most 10% more memory than the second", peaks[-1] <= 1.1 * peaks[1]),
        ("it stops with status 0, though its log is closed", status == 0),
    ]
