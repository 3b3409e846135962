"""`tune`: the fastest precision and merge schedule that meets the budget on the user's images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.labels import labelled_folder
from vit_deploy.artefact.manifest import manifest_path, parse_manifest
from vit_deploy.artefact.precisions import MERGED_MIN_COSINE, PRECISIONS, Precision
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.builder import check_target
from vit_deploy.engine.gpus import RTX_PORTABLE, gpu_for
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory
from vit_deploy.measure.candidates import Candidate
from vit_deploy.measure.estimate import Card, card_for
from vit_deploy.measure.report import tune_page
from vit_deploy.pipeline.arguments import ExportArguments, TuneArguments, called_with, export_command
from vit_deploy.pipeline.exported import Exported
from vit_deploy.pipeline.memory import collecting_rarely
from vit_deploy.pipeline.options import compute_capabilities
from vit_deploy.pipeline.prepare import prepare
from vit_deploy.system.files import write_atomically
from vit_deploy.system.packages import require

MIN_IMAGES = 32


@dataclass(frozen=True, kw_only=True)
class Tuned:
    verdict: str
    choice: Candidate
    candidates: tuple[Candidate, ...]
    timed: bool
    estimated_for: str | None  # the card whose published rates ranked the candidates, if they were not timed
    batch: int
    command: str  # the export that reproduces the choice
    report: Path
    exported: Exported


@called_with(TuneArguments)
@naming_lack_of_memory()
@progress.collecting()
@collecting_rarely()
def tune(arguments: TuneArguments) -> Tuned:
    """Write the winner as `export` would, and a report at `out`.html. If nothing meets the budget, raise."""
    model, images, labels, batch = arguments.model, arguments.images, arguments.labels, arguments.batch
    table = None if labels is None else Path(labels)
    searched = labelled_folder(table, None if images is None else Path(images))
    if searched is None:
        raise BadInput("tune needs images like those that the model will see. Add `images`, a folder of them.")
    apart = table if table and table.is_dir() and searched.exists() and not table.samefile(searched) else None
    options = replace(
        arguments.for_export(),
        calibration=searched,
        images=apart,
        labels=None,
        min_cosine=MERGED_MIN_COSINE if arguments.min_cosine is None else arguments.min_cosine,
        opt_batch=batch,
    )
    with prepare(options, search_images=MIN_IMAGES) as prepared:
        require("matplotlib", "export")
        from vit_deploy.pipeline import tuning, variants

        job = prepared.with_labels(table, ImageSet.of(apart or searched)) if table else prepared
        timed = _can_time(job.target, job.capabilities)
        card = None if timed else card_for(job.capabilities)
        measure = partial(tuning.estimated, card) if card else partial(tuning.timed, job, tuning.backends_to_time(job))
        finalists = tuning.search(job, _precisions(job.target, job.capabilities, timed), measure)
        candidates, exported = tuning.publish_best(finalists, job, measure)

    choice = next(candidate for candidate in candidates if candidate.outcome == "chosen")
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
    command, verdict = _command(options, job.target, choice), _verdict(choice, candidates[0], batch, card)
    manifest, report = parse_manifest(manifest_path(exported.plan or exported.onnx)), exported.onnx.with_suffix(".html")
    page = tune_page(name, verdict, candidates, command, manifest, len(variants.search_split(job).held_out.paths))
    write_atomically(report, page.encode(errors="replace"))
    return Tuned(
        verdict=verdict,
        choice=choice,
        candidates=tuple(candidates),
        timed=timed,
        estimated_for=card.name if card else None,
        batch=batch,
        command=command,
        report=report,
        exported=exported,
    )


def _can_time(target: Target, capabilities: Sequence[str]) -> bool:
    gpu = gpu_for(target)
    return not target.builder or bool(gpu and (not capabilities or gpu.compute_capability in capabilities))


def _precisions(target: Target, capabilities: Sequence[str], timed: bool) -> list[Precision]:
    """The plain one first."""
    precisions = [PRECISIONS[target.default]]
    for precision in (PRECISIONS[name] for name in target.precisions if PRECISIONS[name].quantized_type):
        try:
            check_target(target, precision, capabilities if timed else capabilities or RTX_PORTABLE)
            precisions.append(precision)
        except VitDeployError as error:
            cure = "" if timed or capabilities else " Name newer GPUs with `compute_capability`."
            progress.note(f"Leaving {precision.name} out. {str(error).splitlines()[0]}{cure}")
    return precisions


def _command(options: ExportArguments, target: Target, choice: Candidate) -> str:
    quantized = PRECISIONS[choice.precision].quantized_type
    chosen = replace(
        options,
        target=target.name,
        precision=choice.precision,
        calibration=options.calibration if quantized else None,
        images=options.images if quantized else options.calibration,
        keep_float=choice.keep_float or None,
        merge_tokens=_unambiguous(choice.merge_schedule) or None,
        compute_capability=compute_capabilities(options.compute_capability) or None,
    )
    return export_command(chosen)


def _unambiguous(schedule: tuple[int, ...]) -> tuple[int, ...]:
    return (*schedule, 0) if len(schedule) == 1 else schedule  # one number would mean every block


def _verdict(choice: Candidate, plain: Candidate, batch: int, card: Card | None) -> str:
    remark = (
        f" Nothing was timed, as there is no such GPU here: these are estimates for the {card.name}." if card else ""
    )
    if choice.backend and not TARGETS[choice.backend].on_gpu:
        remark = f" It is fastest with `backend='{choice.backend}'`."
    if choice.is_plain:
        return f"Plain {choice.name} wins: nothing else within the budget is clearly faster.{remark}"
    took = f"{'an estimated ' if card else ''}{choice.cost:.3g} ms at batch {batch}"
    if plain.latency_ms or plain.estimated_ms:
        took += f", {plain.cost / choice.cost:.2f}x the speed of plain {plain.name}"
    return f"{choice.name} wins: {took}.{remark}"
