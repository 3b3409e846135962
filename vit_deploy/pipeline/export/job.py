"""One export, with every option checked and resolved."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.images import ImageSet, Split
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.precisions import FloatType, Precision
from vit_deploy.artefact.spec import BatchProfile, Outputs, TensorSpec
from vit_deploy.artefact.targets import Target
from vit_deploy.network.fusion import block_obstacles, target_obstacle
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.reference.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    arguments: ExportArguments  # as they were given; those that need resolving have a field below
    checkpoint: Checkpoint
    input: TensorSpec
    outputs: Outputs
    target: Target
    precision: Precision
    min_cosine: float
    min_agreement: float | None = None
    batch: BatchProfile
    schedule: tuple[int, ...] = ()
    keep_float: tuple[str, ...] = ()
    attention: str = "auto"
    keep_fp32: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()  # as they were asked for
    has_fp32_products: bool = True  # in the library's kernels for every GPU that the plan is for
    split: Split
    classes: tuple[int, ...] = ()  # of the images that judge, if they are labelled
    folder: Path  # where everything is made, until it is proved
    destination: Path
    started: float
    _checks: dict[ImageSet, AccuracyCheck] = field(default_factory=dict)  # shared with the job's variants

    @property
    def float_type(self) -> FloatType:
        return self.target.float_type(self.precision)

    @property
    def stream_scale(self) -> int:
        """The power of two that brings the residual stream inside the float type, with room for other images."""
        if not self.float_type.limits or self.checkpoint.found is None:
            return 1
        excess = 2 * self.checkpoint.found.stream_peak / self.float_type.limits[0]
        return 2 ** math.ceil(math.log2(excess)) if excess > 1 else 1

    @property
    def budget_options(self) -> str:
        return "`min_cosine` or `min_agreement`" if self.min_agreement else "`min_cosine`"

    @property
    def specs(self) -> dict[str, OutputSpec]:
        return self.checkpoint.specs(self.outputs)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.checkpoint.labels if "logits" in self.outputs.names else ()

    @property
    def attention_blocks(self) -> list[int]:
        """Those whose attention may be quantized."""
        if self.attention == "float" or target_obstacle(self.target, self.precision):
            return []
        arch, sizes = self.checkpoint.model.arch, self.checkpoint.preprocessing.sizes
        obstacles = block_obstacles(arch, self.outputs, self.schedule, self.precision, sizes)
        return [block for block, obstacle in obstacles.items() if not obstacle]

    @property
    def resolved_arguments(self) -> ExportArguments:
        """Those of an export that makes this job's graph, which may be one of `tune`'s candidates."""
        schedule = self.schedule
        arguments = replace(
            self.arguments,
            target=self.target.name,
            precision=self.precision.name,
            keep_float=self.keep_float or None,
            merge_tokens=(*schedule, 0)
            if len(schedule) == 1
            else schedule or None,  # one number would mean every block
            compute_capability=self.capabilities or None,
        )
        if arguments.calibration is None or self.precision.float_type.limits:
            return arguments
        images = arguments.images if arguments.labels else arguments.calibration  # FP32 has nothing to calibrate
        return replace(arguments, calibration=None, images=images, serving_cpu=None)

    def check(self, images: ImageSet) -> AccuracyCheck:
        check = AccuracyCheck(self.checkpoint, self.input, self.outputs, images, self.min_agreement)
        return self._checks.setdefault(images, check)
