from typing import Any

from vit_deploy.cli.common import Reply, command, declared_options, show
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.summaries.export import export_summary


@command
@declared_options(ExportArguments)
def export(**options: Any) -> Reply:
    """Export a checkpoint to ONNX and TensorRT, checked against PyTorch."""
    import vit_deploy

    result = vit_deploy.export(**options)
    return Reply(result, lambda: show(export_summary(result)))
