"""The summary of `verify`."""

from typing import TYPE_CHECKING

from vit_deploy.summaries.export import parity_summary
from vit_deploy.summaries.text import Prose, Summary, Table

if TYPE_CHECKING:
    from vit_deploy.accuracy.top1 import Estimate
    from vit_deploy.pipeline.gates import BaselineComparison
    from vit_deploy.pipeline.verify import Verified

_MOST_LISTED = 20  # of the answers that differ from a baseline's, which may be all of them


def verify_summary(result: "Verified") -> Summary:
    error = result.self_check_error
    outcome = "FAILED" if error is None else f"answers as at export, to a relative error of {error:.2g}"
    yield f"Self-check on {result.backend} ({result.device}): {outcome}\n"
    if result.source_check:
        yield f"Source: {result.source_check}.\n"
    yield from parity_summary(result.parity)
    if result.parity_not_measured:
        yield Prose(f"Parity with the original: not measured. {result.parity_not_measured}\n")
    if result.changed:
        rows = [(each.image, each.label, each.original, each.artefact) for each in result.changed]
        yield Table(("image whose answer changed", "its label", "the original says", "the artefact says"), rows)
        yield ""
    if result.blocks:
        before = [0.0, *(block.relative_error for block in result.blocks)]
        yield Table(
            ("block", "mean cosine", "relative error", "change", "compared"),
            [
                (b.block, f"{b.mean_cosine:.6f}", f"{b.relative_error:.2e}", f"{b.relative_error - e:+.1e}", b.compared)
                for b, e in zip(result.blocks, before, strict=False)
            ],
        )
        yield ""
    if result.top1:
        yield f"Top-1 accuracy, with its 95% interval: {_share(result.top1)}\n"
    if result.baseline:
        yield from _baseline_summary(result.baseline)
    yield f"{result.engine}: {result.verdict}." if result.parity_not_measured else f"{result.engine} {result.verdict}."


def _baseline_summary(baseline: "BaselineComparison") -> Summary:
    yield f"Against the baseline {baseline.engine}, on {baseline.images:,} images:"
    rows = []
    if baseline.top1 and (gain := baseline.top1_gain):
        verdict = "better" if gain.low > 0 else "worse" if gain.high < 0 else "which may be chance"
        rows.append(("Its top-1", _share(baseline.top1)))
        rows.append(
            ("Change", f"{100 * gain.value:+.1f} points ({100 * gain.low:+.1f} to {100 * gain.high:+.1f}), {verdict}")
        )
    for output in baseline.outputs:
        facts = [f"mean cosine {output.mean_cosine:.6f}"] if output.mean_cosine is not None else []
        if output.agreement is not None:
            facts.append(f"{output.agreement:.1%} of the {output.agreement_of} are the same")
        rows.append((output.name, "; ".join([*facts, *output.differences])))
    if baseline.rebuild_index is not None:
        advice = "must be built again" if baseline.rebuild_index else "can be kept"
        rows.append(("Index", f"one that holds the baseline's embeddings {advice}"))
    yield Table(("", ""), rows)
    yield ""
    if baseline.changed:
        listed = [(each.image, each.label or "-", each.baseline, each.artefact) for each in baseline.changed]
        yield Table(
            ("image whose answer changed", "its label", "the baseline says", "the artefact says"), listed[:_MOST_LISTED]
        )
        if (others := len(listed) - _MOST_LISTED) > 0:
            yield f"There are {others:,} more. The result's baseline.changed lists them all."
        yield ""


def _share(share: "Estimate") -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})"
