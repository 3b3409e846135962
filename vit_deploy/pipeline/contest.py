"""`tune`'s steps: search each precision, time the finalists, and confirm the winner on images kept aside."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from vit_deploy import progress
from vit_deploy.engine.builder import build_plan
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import CheckFailed, VitDeployError
from vit_deploy.files import staging
from vit_deploy.graph.judge import ImageSet, Judge
from vit_deploy.graph.network import Network
from vit_deploy.graph.schedule import merging_obstacle
from vit_deploy.graph.schedule_search import ScheduleSearch, Shape
from vit_deploy.graph.storage import Scratch
from vit_deploy.manifest import Manifest, Quantization
from vit_deploy.measure.candidates import Candidate, best_of
from vit_deploy.measure.timing import interleave, steady_medians
from vit_deploy.pipeline.produce import Artefacts, Job, describe_quantization, produce, write_graph
from vit_deploy.quantize.formats import format_for
from vit_deploy.quantize.images import Split
from vit_deploy.quantize.recipe import Recipe
from vit_deploy.quantize.search import meet_budget
from vit_deploy.reference.checkpoint import torch_device
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.timing import timed_run
from vit_deploy.spec import PLAN_TARGETS, Precision

_SEARCH_IMAGES = 128
_SCALE_IMAGES = 64
_ROUNDS = 20  # finalists differ by a few percent, less than a shared machine drifts in one long round
_SEARCH_MARGIN = 0.95  # of the allowed error, so that the winner is likely to be confirmed at the first try
_GENTLER = 0.04  # more work, for the finalist that stands by in case it is not


class Contest:
    def __init__(self, job: Job, split: Split, folder: Path, *, timed: bool) -> None:
        self._job, self._split, self._folder, self._timed = job, split, folder, timed
        paths = split.fitting.paths
        count = min(len(paths) // 3, _SCALE_IMAGES)
        name = split.fitting.name
        self._search_split = Split(ImageSet(name, paths[:count]), ImageSet(name, paths[count:][:_SEARCH_IMAGES]))
        self.judge: Judge = job.judge(self._search_split.held_out)
        self._search_budget = 1 - _SEARCH_MARGIN * (1 - job.min_cosine)
        self._shape: Shape | None = None
        self._merging_obstacle = merging_obstacle(job.checkpoint.model.arch, job.target)
        if self._merging_obstacle:
            progress.note(f"Leaving token merging out. {self._merging_obstacle}")
        self._drafts: dict[Candidate, tuple[Path, Manifest]] = {}
        self.candidates: list[Candidate] = []

    def enter(self, precision: Precision) -> None:
        """Add this precision's finalists: unmerged, merged as far as the budget allows, and a little less."""
        job = replace(self._job, precision=precision)
        network = job.network().to(torch_device())
        quantization, reachable = self._quantize(job, network) if job.is_quantized else (None, True)
        search = ScheduleSearch(network, self.judge, self._search_budget)
        schedules = [(), *(self._merged_schedules(search) if reachable and not self._merging_obstacle else ())]
        for trial in [search.trial(schedule) for schedule in dict.fromkeys(schedules)]:
            candidate = Candidate(
                precision=precision,
                merge_schedule=trial.schedule,
                keep_float=quantization.kept_float if quantization else (),
                multiply_adds=trial.multiply_adds,
                mean_cosine=trial.mean_cosine,
                outcome="slower" if trial.meets_budget else "missed the budget",
            )
            if self._timed and trial.meets_budget:
                network.set_schedule(trial.schedule)
                try:
                    with progress.task(f"Preparing to time {candidate.name}"):
                        draft = self._draft(replace(job, schedule=trial.schedule), network, quantization)
                    self._drafts[candidate] = draft
                except VitDeployError as error:
                    if not self.candidates:  # what stops the plain graph stops them all
                        raise
                    progress.note(f"Leaving {candidate.name} out. {error}")
                    candidate = replace(candidate, outcome="could not be built")
            self.candidates.append(candidate)

    def time(self) -> None:
        batch = self.judge.model_input(self.judge.pixels(range(self._job.batch.opt)))
        target = self._job.target
        gpu = gpu_for(target) if target in PLAN_TARGETS else None
        with ExitStack() as stack:
            models = {
                candidate: stack.enter_context(open_model(*draft, backend=target, device=gpu.index if gpu else 0))
                for candidate, draft in self._drafts.items()
            }
            timers = {candidate: partial(timed_run, model, batch) for candidate, model in models.items()}
            rounds = interleave(timers, "Timing", rounds=_ROUNDS, least_runs=1)
        latencies = steady_medians({c: [[run.total_ms for run in runs] for runs in each] for c, each in rounds.items()})
        self.candidates = [replace(candidate, latency_ms=latencies.get(candidate)) for candidate in self.candidates]

    def confirm(self, destination: Path, images: ImageSet | None = None) -> tuple[Candidate, Artefacts]:
        """Export the best candidate that holds on the held-out images, or on `images`."""
        last_failure = "None met the budget on the search's images."
        while standing := [candidate for candidate in self.candidates if candidate.outcome == "slower"]:
            winner = best_of(standing)
            position = self.candidates.index(winner)
            job = replace(
                self._job,
                precision=winner.precision,
                schedule=winner.merge_schedule,
                keep_float=winner.keep_float,
                may_keep_more_float=False,  # that would be searching on the held-out images
            )
            progress.note(f"Confirming {winner.name} on {len((images or self._split.held_out).paths)} held-out images.")
            try:
                with staging(destination) as folder:
                    artefacts = produce(job, folder, destination, images, self._split)
            except CheckFailed as failure:
                last_failure = str(failure).partition("\n")[0]
                progress.note(last_failure)
                self.candidates[position] = replace(winner, outcome="missed on the held-out images")
            else:
                self.candidates[position] = replace(winner, outcome="chosen")
                return self.candidates[position], artefacts
        raise CheckFailed(f"No candidate meets a cosine of {self._job.min_cosine}. {last_failure}\nLower --min-cosine.")

    def _quantize(self, job: Job, network: Network) -> tuple[Quantization, bool]:
        paths = self._search_split.fitting.paths
        recipe = Recipe(network, paths, format_for(job.precision, job.target))
        try:
            meet_budget(recipe, paths, self.judge, self._search_budget, ())
        except CheckFailed:
            return describe_quantization(recipe, self._search_split), False
        return describe_quantization(recipe, self._search_split), True

    def _merged_schedules(self, search: ScheduleSearch) -> Iterator[tuple[int, ...]]:
        if self._shape is None:  # where merging hurts least depends on the model, not on the precision
            self._shape = search.best_shape()
        share = search.least_share(self._shape)
        yield search.schedule(self._shape, share + _GENTLER)
        yield search.schedule(self._shape, share)

    def _draft(self, job: Job, network: Network, quantization: Quantization | None) -> tuple[Path, Manifest]:
        """An artefact that is good for timing alone."""
        path = self._folder / f"draft-{len(self.candidates)}.onnx"
        with TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as scratch:
            _, manifest = write_graph(job, network, quantization, self.judge, Scratch(Path(scratch)), path)
        if job.target not in PLAN_TARGETS:
            return path, manifest
        plan = path.with_suffix(".plan")
        info = build_plan(
            path, plan, target=job.target, profile=job.batch, precision=job.precision, graph_hash=manifest.graph_hash
        )
        return plan, replace(manifest, plan=info)
