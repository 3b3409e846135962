"""A server in a process of its own, and a client that takes little of the CPU that they share."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

FORM = "multipart/form-data; boundary=a-boundary"


def request(route: str, body: bytes, kind: str = "image/jpeg", accept: str = "*/*") -> bytes:
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nAccept: {accept}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def form(parts: dict[str, bytes]) -> bytes:
    head = '--a-boundary\r\nContent-Disposition: form-data; name="files"; filename="{}"\r\n\r\n'
    return b"".join(head.format(name).encode() + part + b"\r\n" for name, part in parts.items()) + b"--a-boundary--"


async def reply(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    return int(head[9:12]), await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))


async def ask(port: int, message: bytes) -> tuple[int, bytes]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(message)
        return await reply(reader)
    finally:
        writer.close()


@contextmanager
def running(
    name: str, engine: Path, probe: bytes, checkout: Path | None = None, *, real_engine: bool = False
) -> Iterator[SimpleNamespace]:
    """Starts a server as servers.py names it, and yields it once it has answered `probe`.

    It runs from `checkout`, if that is given. Its log goes through a pipe, which `close_log` breaks.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if real_engine:
        command = [sys.executable, "-m", "vit_deploy", *name.split(), "--engine", engine, "--port", str(port)]
    else:
        command = [sys.executable, "-m", "benchmarks.support.servers", str(port), engine, *name.split()]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(engine.parent)}
    log = engine.with_name(f"{port}.log")
    with log.open("w") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as relay:
        streams = {"stdout": relay.stdin, "stderr": relay.stdin}
        process = subprocess.Popen(command, cwd=checkout, env=environment, start_new_session=True, **streams)

        def stop() -> int:
            process.terminate()
            return process.wait(60)

        try:
            deadline = time.monotonic() + 60
            while not _answers(port, probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            while name.startswith("serve") and "Ready" not in log.read_text() and process.poll() is None:
                time.sleep(0.2)  # for the other workers
            yield SimpleNamespace(port=port, pid=process.pid, log=log, close_log=relay.kill, stop=stop)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()


def _answers(port: int, probe: bytes) -> bool:
    with suppress(OSError, EOFError):
        return asyncio.run(ask(port, probe))[0] == 200
    return False
