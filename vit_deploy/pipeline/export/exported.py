"""What `export` returns."""

from dataclasses import dataclass
from pathlib import Path

from vit_deploy.artefact.manifest import PlanInfo, Quantization, Repair, SourceCheck
from vit_deploy.artefact.metrics import Parity
from vit_deploy.artefact.precisions import PrecisionName
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.artefact.targets import TargetName
from vit_deploy.engine.layers import EngineLayers
from vit_deploy.summaries.export import export_summary
from vit_deploy.summaries.text import as_text


@dataclass(frozen=True, kw_only=True, repr=False)
class Exported:
    onnx: Path
    plan: Path | None
    plan_info: PlanInfo | None
    layers: EngineLayers | None  # what the plan's kernels say
    target: TargetName
    precision: PrecisionName
    fp32_layers: tuple[str, ...]  # in a graph that is otherwise narrower
    quantization: Quantization | None
    merge_schedule: tuple[int, ...]
    multiply_adds: int
    stock_multiply_adds: int
    simplified: bool
    source_check: SourceCheck | None
    preprocessing: Preprocessing
    outputs: dict[str, str]  # what each one is, in words
    parity: tuple[Parity, ...]
    seconds: float
    notes: tuple[str, ...]  # what the command prints on the way, such as which weights it took
    fastest_backend: TargetName | None = None  # of those for a CPU; `load` takes it
    text: Path | None = None  # the text tower's graph
    repair: Repair | None = None  # what was changed because the first plan was wrong on the GPU

    def __repr__(self) -> str:
        return as_text(export_summary(self))
