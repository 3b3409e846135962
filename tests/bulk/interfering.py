"""Runs a prediction, and interferes once it is under way: python -m tests.bulk.interfering HOW OPTIONS_AS_JSON."""

import json
import os
import signal
import sys
from contextlib import contextmanager, suppress

import psutil

from vit_deploy import progress
from vit_deploy.bulk.predict import predict


class Interference(progress.Listener):
    def __init__(self, act):
        self.act, self.done = act, 0

    @contextmanager
    def task(self, description, total):
        def advance(units):
            self.done += units
            if self.done:
                self.act(self.done, total)

        yield advance


def die_half_way(done, total):
    if done >= total / 2:
        os.kill(os.getpid(), signal.SIGKILL)


seen = {"killed": [], "actors": set(), "addresses": set(), "programs": set()}


def kill_own_actors_once(done, total):
    """Also notes every socket and program of this process and its descendants."""
    first = not seen["killed"]
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            seen["programs"].update(os.path.basename(word) for word in command.split()[:3])  # noqa: PTH119
            if first or done == total:
                seen["addresses"].update(end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end)
            if command.startswith("ray::MapWorker"):
                seen["actors"].add(process.pid)
                if first:
                    process.kill()
                    seen["killed"].append(process.pid)


def touch_one_file(done, total):
    """After the listing, so that it looks to workers as another machine's file would."""
    os.utime("photos/0009.png", (1, 1))


if __name__ == "__main__":
    acts = {"die": die_half_way, "kill-actors": kill_own_actors_once, "touch": touch_one_file}
    with progress.listening(Interference(acts[sys.argv[1]])):
        report = predict(**json.loads(sys.argv[2]))
    print(json.dumps(seen | {"resumed": report.resumed}, default=sorted))
