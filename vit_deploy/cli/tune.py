from typing import Any

from vit_deploy.cli.common import Reply, command, declared_options, show
from vit_deploy.pipeline.arguments import TuneArguments
from vit_deploy.summaries.export import tune_summary


@command
@declared_options(TuneArguments)
def tune(**options: Any) -> Reply:
    """Find the fastest precision and token merging within an accuracy budget."""
    import vit_deploy

    result = vit_deploy.tune(**options)
    return Reply(result, lambda: show(tune_summary(result)))
