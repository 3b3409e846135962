from typing import TYPE_CHECKING, Any

from vit_deploy.cli.common import Reply, command, declared_options, print_table
from vit_deploy.cli.flags import with_flags
from vit_deploy.cli.output import echo
from vit_deploy.cli.views import show_export
from vit_deploy.pipeline.arguments import TuneArguments

if TYPE_CHECKING:
    from vit_deploy.pipeline.tune.command import Tuned


@command
@declared_options(TuneArguments)
def tune(**options: Any) -> Reply:
    """Find the fastest precision and token merging within an accuracy budget."""
    import vit_deploy

    result = vit_deploy.tune(**options)
    return Reply(result, lambda: _show(result))


def _show(result: "Tuned") -> None:
    from vit_deploy.measure.report import candidate_table

    print_table(*candidate_table(result.candidates))
    echo()
    echo(f"{with_flags(result.verdict)}\nReport: {result.report}\nTo write the same graph again: {result.command}\n")
    show_export(result.exported)
