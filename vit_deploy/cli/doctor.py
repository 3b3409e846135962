from vit_deploy.cli.common import Reply, command, print_table
from vit_deploy.cli.flags import with_flags


@command
def doctor() -> Reply:
    """Show what is installed and usable here, and how to fix what is not."""
    from vit_deploy.pipeline import doctor as pipeline

    diagnosis = pipeline.doctor()
    rows = [(finding.subject, str(finding.status), with_flags(finding.detail)) for finding in diagnosis.findings]
    rows.append(
        ("--target auto", "ok" if diagnosis.auto_target else "absent", diagnosis.auto_target or "none is usable")
    )
    problems = [f"{finding.subject} does not work" for finding in diagnosis.findings if finding.status == "problem"]
    return Reply(diagnosis, lambda: print_table(("", "", ""), rows), problems)
