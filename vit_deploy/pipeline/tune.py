"""`tune`: the fastest precision and merge schedule that meets the budget on the user's images."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.labels import labelled_folder
from vit_deploy.artefact.manifest import manifest_path, parse_manifest
from vit_deploy.artefact.metrics import MERGED_MIN_COSINE
from vit_deploy.artefact.precisions import PRECISIONS, Precision
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.builder import check_target
from vit_deploy.engine.gpus import RTX_PORTABLE, gpu_for
from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory
from vit_deploy.measure.candidates import Candidate
from vit_deploy.measure.estimate import Card, card_for
from vit_deploy.measure.report import tune_page
from vit_deploy.pipeline.exported import Exported
from vit_deploy.pipeline.memory import collecting_rarely
from vit_deploy.pipeline.options import Listed, Options, Weights, compute_capabilities, image_size
from vit_deploy.pipeline.prepare import prepare
from vit_deploy.system.files import StrPath, write_atomically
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


@naming_lack_of_memory()
@progress.collecting()
@collecting_rarely()
def tune(
    model: Any,
    images: StrPath | None = None,
    *,
    labels: StrPath | None = None,
    min_cosine: float = MERGED_MIN_COSINE,
    batch: int = 1,
    out: StrPath = "vit",
    target: str = "auto",
    weights: Weights = None,
    head_input: str | None = None,
    class_names: StrPath | None = None,
    size: Listed = None,
    compute_capability: Listed = None,
    preprocessing: Mapping[str, Any] | None = None,
    zero_shot: StrPath | None = None,
    template: str | Sequence[str] | None = None,
    min_agreement: float | None = None,
) -> Tuned:
    """Write the winner as `export` would, and a report at `out`.html. If nothing meets the budget, raise."""
    table = None if labels is None else Path(labels)
    searched = labelled_folder(table, None if images is None else Path(images))
    if searched is None:
        raise BadInput("tune needs images like those that the model will see. Add `images`, a folder of them.")
    apart = table if table and table.is_dir() and searched.exists() and not table.samefile(searched) else None
    options = Options(
        model=model,
        out=out,
        target=target,
        calibration=searched,
        images=apart,
        min_cosine=MERGED_MIN_COSINE if min_cosine is None else min_cosine,
        weights=weights,
        head_input=head_input,
        class_names=class_names,
        size=size,
        opt_batch=batch,
        compute_capability=compute_capability,
        preprocessing=preprocessing,
        zero_shot=zero_shot,
        template=template,
        min_agreement=min_agreement,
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
    command, verdict = _command(name, options, job.target, choice), _verdict(choice, candidates[0], batch, card)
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


def _command(model: str, options: Options, target: Target, choice: Candidate) -> str:
    size = image_size(options.size)
    flags = {
        "--model": model,
        "--weights": "WEIGHTS" if isinstance(options.weights, Mapping) else options.weights,
        "--head-input": options.head_input,
        "--class-names": options.class_names,
        "--zero-shot": options.zero_shot,
        "--preprocessing": options.preprocessing and json.dumps(dict(options.preprocessing)),
        "--size": size and "{}x{}".format(*size),
        "--target": target.name,
        "--precision": choice.precision,
        "--calibration" if PRECISIONS[choice.precision].quantized_type else "--images": options.calibration,
        "--keep-float": ",".join(choice.keep_float),
        "--merge-tokens": ",".join(map(str, _unambiguous(choice.merge_schedule))),
        "--min-cosine": options.min_cosine,
        "--min-agreement": options.min_agreement,
        "--opt-batch": options.opt_batch,
        "--compute-capability": ",".join(compute_capabilities(options.compute_capability)),
        "--out": options.out,
    }
    templates = [options.template] if isinstance(options.template, str) else options.template or ()
    pairs = [*flags.items(), *(("--template", template) for template in templates)]
    return shlex.join(["vit-deploy", "export", *(str(word) for pair in pairs if pair[1] for word in pair)])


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
