"""`tune`: the fastest precision and merge schedule that meets the budget on the user's images."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from vit_deploy import progress
from vit_deploy.engine.builder import batch_profile, check_target
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory
from vit_deploy.files import StrPath, staging, write_atomically
from vit_deploy.measure.candidates import Candidate
from vit_deploy.measure.labels import labelled_folder
from vit_deploy.measure.report import tune_page
from vit_deploy.metrics import MERGED_MIN_COSINE
from vit_deploy.pipeline import options
from vit_deploy.pipeline.export import Exported
from vit_deploy.runtime.targets import choose_target
from vit_deploy.spec import PLAN_TARGETS, Precision, Target

MIN_IMAGES = 32


@dataclass(frozen=True, kw_only=True)
class Tuned:
    verdict: str
    choice: Candidate
    candidates: tuple[Candidate, ...]
    timed: bool
    batch: int
    command: str  # the export that reproduces the choice
    report: Path
    exported: Exported


@naming_lack_of_memory()
@progress.collecting()
def tune(
    model: Any,
    images: StrPath | None = None,
    *,
    labels: StrPath | None = None,
    min_cosine: float = MERGED_MIN_COSINE,
    batch: int = 1,
    out: StrPath = "vit",
    target: str = "auto",
    weights: options.Weights = None,
    head_input: str | None = None,
    class_names: StrPath | None = None,
    size: options.Listed = None,
) -> Tuned:
    """Write the winner as `export` would, and a report at `out`.html. If nothing meets the budget, raise."""
    start = perf_counter()
    budget, chosen_size = options.budget(min_cosine, "fp16", True), options.image_size(size)
    profile = batch_profile(None, batch)
    table = None if labels is None else Path(labels)
    searched = labelled_folder(table, None if images is None else Path(images))
    if searched is None:
        raise BadInput("tune needs images like those that the model will see. Add --images DIR.")
    chosen_target = choose_target(target)
    options.require_export_extra()
    timed = chosen_target not in PLAN_TARGETS or gpu_for(chosen_target) is not None
    precisions = _precisions(chosen_target, timed)

    from vit_deploy.graph.judge import ImageSet
    from vit_deploy.pipeline.contest import Contest
    from vit_deploy.pipeline.produce import Job
    from vit_deploy.quantize.images import check_count, hold_out, usable_images
    from vit_deploy.reference.loading import load_checkpoint

    found = check_count(ImageSet.of(searched), MIN_IMAGES)
    apart = ImageSet.of(table) if table and table.is_dir() and not table.samefile(searched) else None
    destination = options.graph_path(out)
    report = destination.with_suffix(".html")
    with staging(report) as folder:
        with progress.task("Loading the checkpoint"):
            checkpoint = load_checkpoint(
                model, weights=weights, class_names=class_names, size=chosen_size, head_input=head_input
            )
        arch = checkpoint.model.arch
        job = Job(
            checkpoint=checkpoint,
            input=options.input_spec(arch, "uint8"),
            outputs=options.choose_outputs(arch),
            target=chosen_target,
            precision=precisions[0],
            min_cosine=budget,
            batch=profile,
        )
        if table:
            job = job.with_labels(table, apart or found)
        contest = Contest(
            job, hold_out(usable_images(found, checkpoint.preprocessing, MIN_IMAGES)), folder, timed=timed
        )
        for precision in precisions:
            contest.enter(precision)
        if timed:
            contest.time()
        choice, artefacts = contest.confirm(destination, apart)

    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
    flags = {
        "--model": name,
        "--weights": "WEIGHTS" if isinstance(weights, Mapping) else weights,
        "--head-input": head_input,
        "--class-names": class_names,
        "--size": chosen_size and "{}x{}".format(*chosen_size),
        "--target": chosen_target,
        "--precision": choice.precision,
        "--calibration" if artefacts.manifest.quantization else "--images": searched,
        "--keep-float": ",".join(choice.keep_float),
        "--merge-tokens": ",".join(map(str, _unambiguous(choice.merge_schedule))),
        "--min-cosine": budget,
        "--opt-batch": batch,
        "--out": out,
    }
    command = shlex.join(["vit-deploy", "export", *(str(word) for pair in flags.items() if pair[1] for word in pair)])
    candidates = tuple(contest.candidates)
    verdict = _verdict(choice, candidates[0], batch, timed)
    page = tune_page(name, verdict, candidates, command, artefacts.manifest, len(contest.judge))
    write_atomically(report, page.encode(errors="replace"))
    return Tuned(
        verdict=verdict,
        choice=choice,
        candidates=candidates,
        timed=timed,
        batch=batch,
        command=command,
        report=report,
        exported=Exported.of(artefacts, perf_counter() - start),
    )


def _precisions(target: Target, timed: bool) -> list[Precision]:
    """The plain one first."""
    if target == "cpu":
        return ["fp32", "int8"]
    if not timed:
        progress.note("With no GPU to time on, INT8 and FP8 are left out: they do no fewer multiply-adds than FP16.")
        return ["fp16"]
    precisions: list[Precision] = ["fp16"]
    for precision in ("int8", "fp8"):
        try:
            check_target(target, precision)
            precisions.append(precision)
        except VitDeployError as error:
            progress.note(f"Leaving {precision} out. {str(error).splitlines()[0]}")
    return precisions


def _unambiguous(schedule: tuple[int, ...]) -> tuple[int, ...]:
    return (*schedule, 0) if len(schedule) == 1 else schedule  # one number would mean every block


def _verdict(choice: Candidate, plain: Candidate, batch: int, timed: bool) -> str:
    untimed = "" if timed else " Nothing was timed, as there is no GPU here: candidates were ranked by counted work."
    if choice.is_plain:
        return f"Plain {choice.name} wins: nothing else within the budget is clearly faster.{untimed}"
    if choice.latency_ms and plain.latency_ms:
        return (
            f"{choice.name} wins: {choice.latency_ms:.3g} ms at batch {batch}, "
            f"{plain.latency_ms / choice.latency_ms:.2f}x the speed of plain {plain.name}."
        )
    saved = 1 - choice.multiply_adds / plain.multiply_adds
    return f"{choice.name} wins, with {saved:.0%} fewer multiply-adds than plain {plain.name}.{untimed}"
