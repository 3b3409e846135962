"""Which comparison each kind of output gets."""

from collections.abc import Mapping

from vit_deploy.accuracy.boxes import BoxComparison
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.accuracy.masks import MaskComparison
from vit_deploy.artefact.outputs import Kind, OutputSpec

_COMPARISONS: dict[Kind, type[Comparison]] = {
    "detr": BoxComparison,
    "detr-sigmoid": BoxComparison,
    "segmentation": MaskComparison,
}


def comparisons_for(specs: Mapping[str, OutputSpec]) -> dict[str, Comparison]:
    """An output that is decoded together with another, as boxes are with their logits, is judged with that one."""
    paired = {spec.decoding.paired for spec in specs.values() if spec.decoding}
    return {name: _COMPARISONS.get(spec.kind, Comparison)(spec) for name, spec in specs.items() if name not in paired}
