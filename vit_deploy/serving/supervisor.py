"""A server of several processes, which accept connections from one socket and all serve the same model.

uvicorn's and Granian's supervisors cannot give a worker its own GPU, and end the whole server if one replacement fails
to load. So this one starts the processes, and each runs uvicorn just as a lone server does.

A start or a reload is a vote. Every worker loads the files and offers the model's identity. Only if all offer the same
one does the supervisor write it into shared memory, and that one write moves every worker to the new model.
"""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from ctypes import c_uint64
from multiprocessing.connection import Connection, wait

from prometheus_client import Metric

from vit_deploy import progress
from vit_deploy.errors import MachineLacks, VitDeployError
from vit_deploy.serving.metrics import Metrics, as_text, summed, total_requests
from vit_deploy.serving.server import DRAIN_S, POLL_S, Settings, listening, url_of
from vit_deploy.serving.service import HUNG_S, Loader, Service, note_reload, note_reload_failure
from vit_deploy.serving.signals import Signals
from vit_deploy.serving.worker import HEARTBEAT_S, Heartbeat, Leaving, Offer, Order, work

RETRY_S = 5.0  # before a worker that could not join the others is tried again
_HUNG_LOADING_S = 600.0  # a library that loads a model may hold up every thread of its process

_SPAWN = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork


def serve_with_workers(loaders: Sequence[Loader], settings: Settings, signals: Signals) -> int:
    """Runs a worker for each loader until a signal says to stop, and returns the number of requests."""
    supervisor = _Supervisor(loaders, settings, signals)
    try:
        supervisor.run()
    finally:
        supervisor.stop()
    return total_requests(supervisor.totals())


class _Supervisor:
    def __init__(self, loaders: Sequence[Loader], settings: Settings, signals: Signals) -> None:
        self._settings, self._signals = settings, signals
        self._chosen = _SPAWN.RawValue(c_uint64)  # 0 until the first vote has passed
        self._workers = [_Worker(number, loader, settings, self._chosen) for number, loader in enumerate(loaders, 1)]
        self._voters: list[_Worker] = []  # while a vote goes on
        self._metrics = Metrics(self._totals_text)
        self._metrics.workers.set_function(lambda: sum(worker.serving for worker in self._workers))
        self._refusing: ExitStack | None = None
        self._listened_at = time.monotonic()

    def run(self) -> None:
        for worker in self._workers:
            worker.start()
        self._voters = self._workers.copy()
        while not self._signals.stop:
            if not any(worker.serving for worker in self._workers):
                self._start_refusing()
            if self._voters:
                self._count_votes()
            else:
                self._admit_replacements()
                self._reload_or_restart()
            for worker in self._listen():
                if self._chosen.value and not self._signals.stop:
                    progress.note(f"{worker.ending}, and is being replaced. {worker.reason}".rstrip())

    def stop(self) -> None:
        self._stop_refusing()
        self._settings.bound.close()
        for worker in self._running():
            if worker.serving:
                worker.process.terminate()
            elif not worker.leaving:
                worker.process.kill()
        deadline = time.monotonic() + DRAIN_S + 2
        while self._running():
            self._listen()
            if time.monotonic() > deadline:
                for worker in self._running():
                    worker.process.kill()

    def totals(self) -> list[Metric]:
        return summed([*self._metrics.families(), *(family for each in self._workers for family in each.families)])

    def _totals_text(self) -> bytes:
        return as_text(self.totals())

    def _running(self) -> list["_Worker"]:
        return [worker for worker in self._workers if worker.pipe]

    def _listen(self) -> list["_Worker"]:
        """Reads what the workers have sent, kills any that is frozen, and returns those that have ended."""
        running = self._running()
        readable = wait([worker.pipe for worker in running if worker.pipe], POLL_S)
        # After a long gap it is the supervisor that was paused, as by Ctrl-Z, and no worker is to blame.
        elapsed, self._listened_at = min(time.monotonic() - self._listened_at, HEARTBEAT_S), time.monotonic()
        for worker in running:
            if worker.pipe in readable:
                worker.read_message(self._totals_text)
            else:
                worker.note_silence(elapsed)
        return [worker for worker in running if not worker.pipe]

    def _count_votes(self) -> None:
        failures = [worker.vote for worker in self._voters if isinstance(worker.vote, VitDeployError)]
        if failures and not self._chosen.value:
            raise failures[0]
        if any(worker.loading for worker in self._voters):
            return
        voters, self._voters = self._voters, []
        offers = [worker.vote for worker in voters if isinstance(worker.vote, Offer)]
        if failures:
            self._settle(voters)
            note_reload_failure(self._metrics, failures[0])
        elif len({offer.identity for offer in offers}) > 1:
            progress.note("The files changed while the workers were loading them, so they are loaded again.")
            self._begin_vote(voters)
        else:
            is_first, self._chosen.value = not self._chosen.value, offers[0].identity
            self._settle(voters)
            devices = ", ".join(dict.fromkeys(offer.device for offer in offers))
            if is_first:
                progress.inform(f"Ready at {url_of(self._settings.bound)}, with {len(voters)} workers on {devices}.")
            else:
                note_reload(self._metrics, offers[0].path, devices)

    def _begin_vote(self, voters: list["_Worker"]) -> None:
        self._voters = voters
        for worker in voters:
            worker.load()

    def _settle(self, workers: list["_Worker"]) -> None:
        """Tells the workers that the choice is made. A replacement that lacks the chosen model must not serve."""
        for worker in workers:
            if worker.offers(self._chosen.value) and not worker.leaving:
                self._stop_refusing()
                worker.serving = True
            if worker.serving:
                worker.settle()
            elif not worker.leaving:
                worker.dismiss()

    def _admit_replacements(self) -> None:
        for worker in self._running():
            if worker.leaving:
                continue
            if isinstance(worker.vote, Offer) and not worker.offers(self._chosen.value):
                self._signals.reload = True  # the files have changed, so it can join only if the others follow
            elif worker.vote:
                self._settle([worker])

    def _reload_or_restart(self) -> None:
        voters = [worker for worker in self._running() if not worker.leaving]
        if self._signals.reload and voters:
            if not any(worker.loading for worker in self._workers):
                self._signals.reload = False
                self._begin_vote(voters)
            return
        for worker in self._workers:
            if not worker.pipe and time.monotonic() > worker.restart_at:
                try:
                    worker.start()
                except MachineLacks as error:
                    progress.note(str(error))

    def _start_refusing(self) -> None:
        """Answers 503 while no worker can answer. Otherwise clients and health checks would wait without end."""
        if not self._refusing:
            self._refusing = ExitStack()
            settings = self._settings._replace(bound=self._refusing.enter_context(self._settings.bound.dup()))
            no_model = Service(self._workers[0].loader, settings.max_queue, self._metrics)
            self._refusing.enter_context(listening(no_model, settings, drain_s=1))

    def _stop_refusing(self) -> None:
        if self._refusing:
            self._refusing.close()
            self._refusing = None


class _Worker:
    """The supervisor's view of one worker, through all the processes that take its place."""

    def __init__(self, number: int, loader: Loader, settings: Settings, chosen: c_uint64) -> None:
        self.loader = loader
        self.pipe: Connection | None = None  # while it has a process
        self.loading = self.serving = self.leaving = False
        self.vote: Offer | VitDeployError | None = None  # what came of its last load, until that is settled
        self.reason = ""  # why its process ends
        self.restart_at = 0.0
        self.families: list[Metric] = []
        self._earlier_families: list[Metric] = []  # of its earlier processes, so that no counter ever falls
        self._silent_s = 0.0
        self._number, self._arguments = number, (loader, settings, chosen)

    @property
    def ending(self) -> str:
        return f"Worker {self._number} (process {self.process.pid}) ended with status {self.process.exitcode}"

    def offers(self, identity: int) -> bool:
        return isinstance(self.vote, Offer) and self.vote.identity == identity

    def start(self) -> None:
        self.restart_at = time.monotonic() + RETRY_S
        try:
            ours, theirs = _SPAWN.Pipe()
            self.process = _SPAWN.Process(target=work, args=(*self._arguments, theirs), daemon=True)
            with theirs:
                self.process.start()
        except OSError as error:
            raise MachineLacks(f"Cannot start worker {self._number}: {error}.") from error
        self.pipe, self.vote, self.reason, self._silent_s = ours, None, "", 0.0
        self.load()

    def load(self) -> None:
        self.loading, self.vote = True, None
        self._send(Order.LOAD)

    def settle(self) -> None:
        self.vote = None
        self._send(Order.SETTLE)

    def dismiss(self) -> None:
        if self.pipe:
            failed = isinstance(self.vote, VitDeployError)
            self.reason = str(self.vote) if failed else "The files are no longer those of the model in service."
            self.leaving, self.restart_at = True, time.monotonic() + RETRY_S
            self.process.kill()

    def note_silence(self, seconds: float) -> None:
        self._silent_s += seconds
        if self._silent_s > (_HUNG_LOADING_S if self.loading else HUNG_S):
            self.reason = "It was frozen."
            self.process.kill()

    def read_message(self, totals: Callable[[], bytes]) -> None:
        assert self.pipe
        self._silent_s = 0.0
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.pipe.close()
            self._note_end()
            return
        if isinstance(message, Heartbeat):
            self.families = [*self._earlier_families, *message.families]
            if message.wants_totals:
                self._send(totals())
        elif isinstance(message, Offer | VitDeployError):
            self.loading, self.vote = False, message
        elif isinstance(message, Leaving):
            self.serving, self.leaving = False, True
            self.reason, self.restart_at = message.reason, 0.0
        else:
            progress.logger.handle(message)

    def _note_end(self) -> None:
        self.process.join()
        if self.serving:
            self.restart_at = 0.0
        self.pipe = None
        self.loading = self.serving = self.leaving = False
        self.vote = MachineLacks(f"{self.ending} while the model was loading. If memory is short, use fewer `workers`.")
        self.families = self._earlier_families = summed(each for each in self.families if each.type != "gauge")

    def _send(self, message: Order | bytes) -> None:
        if self.pipe:
            with suppress(OSError):  # it has just died, which its pipe will show
                self.pipe.send(message)
