"""`tune`'s report: one HTML page with nothing to fetch."""

from collections.abc import Sequence
from html import escape

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.measure.candidates import Candidate
from vit_deploy.measure.plot import BLUE, GREY, Point, speed_against_accuracy

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
.verdict { font-size: 1.15rem; border-left: 4px solid #1f62c4; padding-left: 1rem }
.scroll { overflow-x: auto } .scroll svg { min-width: 36rem; width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .35rem .6rem; border-bottom: 1px solid #e4e7ec; white-space: nowrap }
td:last-child { white-space: normal; min-width: 8rem }
tr.chosen { background: #eaf1fc; font-weight: 600 }
pre { background: #f4f5f7; padding: 1rem; white-space: pre-wrap; user-select: all }
"""


def candidate_table(candidates: Sequence[Candidate]) -> tuple[list[str], list[list[str]]]:
    """A header and rows, without the columns that are empty."""
    rows = list(map(_row, candidates))
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return header, [[row[title] or "-" for title in header] for row in rows]


def _row(candidate: Candidate) -> dict[str, str]:
    estimate = f"not timed; estimated {candidate.estimated_ms:.3g}" if candidate.estimated_ms else "not timed"
    return {
        "Candidate": candidate.name,
        "Mean cosine": f"{candidate.mean_cosine:.5f}",
        "Same answers": "" if candidate.agreement is None else f"{candidate.agreement:.1%}",
        "Top-1": "" if candidate.top1 is None else f"{candidate.top1:.1%}",
        "G multiply-adds": f"{candidate.multiply_adds / 1e9:.3g}",
        "Latency, ms": f"{candidate.latency_ms:.4g}" if candidate.latency_ms else estimate,
        "Backend": candidate.backend or "",
        "Outcome": "not clearly faster"
        if candidate.outcome == "slower" and not candidate.latency_ms
        else str(candidate.outcome),
        "Merge schedule": ", ".join(map(str, candidate.merge_schedule)),
    }


def tune_page(
    model: str, verdict: str, candidates: Sequence[Candidate], command: str, manifest: Manifest, search_images: int
) -> str:
    confirmation = manifest.parity[-1]
    results = "; ".join(
        f"{name} mean cosine {output.mean_cosine:.5f}, worst {output.worst_cosine:.4f} ({output.worst_image})"
        + ("" if output.top1_agreement is None else f", same top-1 for {output.top1_agreement:.1%}")
        for name, output in confirmation.outputs.items()
        if output.judged
    )
    header, cells = candidate_table(candidates)
    rows = "\n".join(
        f'<tr class="{"chosen" if candidate.outcome == "chosen" else ""}">{_cells("td", row)}</tr>'
        for candidate, row in zip(candidates, cells, strict=True)
    )
    agreement = f" and {manifest.min_agreement:.1%} the same answers" if manifest.min_agreement else ""
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>vit-deploy tune: {escape(model)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(model)} for {manifest.target}, at a cosine of at least {manifest.min_cosine}{agreement}</h1>
<p class="verdict">{escape(verdict)}</p>
<p>Confirmed on {confirmation.images} held-out images, which neither calibrated nor searched,
on {escape(confirmation.backend)}
({escape(confirmation.device)}): {escape(results)}.</p>
<div class="scroll">{_plot(candidates, manifest)}</div>
<h2>Candidates</h2>
<p>Cosines and same answers are from the search's {search_images} images. The ring marks the choice.</p>
<div class="scroll"><table>
<tr>{_cells("th", header)}</tr>
{rows}
</table></div>
<h2>To write the same graph again</h2>
<pre>{escape(command)}</pre>
</body>
</html>
"""


def _plot(candidates: Sequence[Candidate], manifest: Manifest) -> str:
    batch, timed = manifest.batch.opt, any(candidate.latency_ms for candidate in candidates)
    points = [
        Point(
            f"{c.name} (chosen)" if c.outcome == "chosen" else c.name,
            c.mean_cosine,
            1000 * batch / c.cost,
            BLUE if c.outcome in ("chosen", "slower") else GREY,
            marked=c.outcome == "chosen",
        )
        for c in candidates
        if c.latency_ms or c.estimated_ms
    ]
    title = f"Images per second at batch {batch}" + ("" if timed else " (estimated, not timed)")
    return speed_against_accuracy(points, title, manifest.min_cosine)


def _cells(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
