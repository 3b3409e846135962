"""`tune`: the fastest precision and merge schedule that meets the budget on the user's images.

This module takes the arguments and writes the report. The search itself is in `search.py`.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from vit_deploy import progress
from vit_deploy.accuracy.given import brings_images
from vit_deploy.artefact.manifest import manifest_path, parse_manifest
from vit_deploy.artefact.precisions import MERGED_MIN_COSINE, PRECISIONS, Precision
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.builder import check_target
from vit_deploy.engine.gpus import RTX_PORTABLE, gpu_for
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory
from vit_deploy.measure.candidates import Candidate
from vit_deploy.measure.estimate import Card, card_for
from vit_deploy.measure.report import candidate_table, tune_page
from vit_deploy.pipeline.arguments import ExportArguments, TuneArguments, called_with, export_command
from vit_deploy.pipeline.export.exported import Exported
from vit_deploy.pipeline.export.prepare import prepare
from vit_deploy.pipeline.memory import collecting_rarely
from vit_deploy.summaries.export import tune_summary
from vit_deploy.summaries.text import Table, as_text
from vit_deploy.system.files import write_atomically
from vit_deploy.system.packages import require

if TYPE_CHECKING:
    from vit_deploy.pipeline.export.job import ExportJob

MIN_IMAGES = 32


@dataclass(frozen=True, kw_only=True, repr=False)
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

    @property
    def table(self) -> Table:
        return Table(*candidate_table(self.candidates))

    def __repr__(self) -> str:
        return as_text(tune_summary(self))


@called_with(TuneArguments)
@naming_lack_of_memory()
@progress.collecting()
@collecting_rarely()
def tune(arguments: TuneArguments) -> Tuned:
    """Write the fastest variant within the budget as `export` would, and a report at `out`.html; or raise."""
    with prepare(_as_export(arguments), search_images=MIN_IMAGES) as job:
        require("matplotlib", "export")
        from vit_deploy.pipeline.tune.search import publish_fastest  # only now, as it needs PyTorch

        timed = _can_time(job.target, job.capabilities)
        card = None if timed else card_for(job.capabilities)
        candidates, exported = publish_fastest(job, _precisions(job.target, job.capabilities, timed), card)

    choice = next(candidate for candidate in candidates if candidate.outcome == "chosen")
    name = os.fspath(arguments.model) if isinstance(arguments.model, str | os.PathLike) else "MODEL"
    command, verdict = _command(job, choice), _verdict(choice, candidates, arguments.batch, card)
    if exported.repair:
        verdict += f" Its first plan was wrong on this GPU, so it has {exported.repair.described_changes}."
    manifest, report = parse_manifest(manifest_path(exported.plan or exported.onnx)), exported.onnx.with_suffix(".html")
    page = tune_page(name, verdict, candidates, command, manifest, len(job.split.search.paths))
    write_atomically(report, page.encode(errors="replace"))
    return Tuned(
        verdict=verdict,
        choice=choice,
        candidates=tuple(candidates),
        timed=timed,
        estimated_for=card.name if card else None,
        batch=arguments.batch,
        command=command,
        report=report,
        exported=exported,
    )


def _as_export(arguments: TuneArguments) -> ExportArguments:
    """Returns the export that every candidate starts from. A separate folder of labelled images judges it."""
    labels = arguments.labels
    are_apart = labels is not None and brings_images(labels)
    images = labels if are_apart and arguments.images is None else arguments.images
    if images is None:
        raise BadInput("tune needs images like those that the model will see. Add `images`, a folder of them.")
    return replace(
        arguments.for_export(),
        calibration=images,
        images=None if labels is None or are_apart else images,
        min_cosine=MERGED_MIN_COSINE if arguments.min_cosine is None else arguments.min_cosine,
        opt_batch=arguments.batch,
    )


def _can_time(target: Target, capabilities: Sequence[str]) -> bool:
    gpu = gpu_for(target)
    return not target.builder or bool(gpu and (not capabilities or gpu.compute_capability in capabilities))


def _precisions(target: Target, capabilities: Sequence[str], timed: bool) -> list[Precision]:
    """Returns the target's default precision, and then each 8-bit one that its GPUs have."""
    precisions = [PRECISIONS[target.default]]
    for precision in (PRECISIONS[name] for name in target.precisions if PRECISIONS[name].quantized_type):
        try:
            check_target(target, precision, capabilities if timed else capabilities or RTX_PORTABLE)
            precisions.append(precision)
        except VitDeployError as error:
            cure = "" if timed or capabilities else " Name newer GPUs with `compute_capability`."
            progress.note(f"Leaving {precision.name} out. {str(error).splitlines()[0]}{cure}")
    return precisions


def _command(job: "ExportJob", choice: Candidate) -> str:
    """Returns the export that writes the chosen graph again."""
    precision, schedule = PRECISIONS[choice.precision], choice.merge_schedule
    chosen = replace(job, precision=precision, schedule=schedule, keep_float=choice.keep_float)
    return export_command(chosen.resolved_arguments)


def _verdict(choice: Candidate, candidates: Sequence[Candidate], batch: int, card: Card | None) -> str:
    plain, failed = candidates[0], [c.name for c in candidates if c.outcome == "missed on the held-out images"]
    if choice.is_plain:
        sentences = [f"Plain {choice.name} wins: nothing else within the budget is clearly faster."]
    elif card:
        sentences = [f"{choice.name} is likely to be the fastest at batch {batch}."]
    else:
        gain = f"{plain.cost / choice.cost:.2f}x the speed of plain {plain.name}"
        sentences = [f"{choice.name} wins: {choice.cost:.3g} ms at batch {batch}, {gain}."]
    if failed:
        sentences.append(f"It is a fallback: what was faster ({'; '.join(failed)}) failed on the held-out images.")
    if card:
        sentences.append(f"Nothing was timed, as there is no such GPU here: these are estimates for the {card.name}.")
    elif choice.backend and not TARGETS[choice.backend].on_gpu:
        sentences.append(f"It is fastest on the {choice.backend} backend, which load takes by default.")
    return " ".join(sentences)
