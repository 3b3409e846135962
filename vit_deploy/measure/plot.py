"""Speed against accuracy, as an SVG that needs no script, font or network."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

_EXACT = 1e-6  # anything closer is drawn there
_LABEL_GAP = 0.045  # of the plot's height
BLUE, ORANGE, GREY = "#1f62c4", "#c4540a", "#8a94a6"


@dataclass(frozen=True)
class Point:
    label: str
    cosine: float
    speed: float
    colour: str = BLUE
    marked: bool = False


def speed_against_accuracy(points: Sequence[Point], speed_title: str, budget: float | None = None) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}), io.StringIO() as svg:
        figure = Figure(figsize=(9, 4.8), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="Mean cosine with the FP32 original (log scale)", ylabel=speed_title)
        axes.xaxis.set_major_formatter(lambda error, _: f"{1 - error:.6g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(color="#e4e7ec")
        level = top = 1.12 * max(point.speed for point in points)
        for point in sorted(points, key=lambda point: -point.speed):
            at = max(1 - point.cosine, _EXACT), point.speed
            level = min(point.speed, level - _LABEL_GAP * top)  # clear of the label above
            axes.plot(*at, "o", color=point.colour)
            line = {"arrowstyle": "-", "color": GREY, "relpos": (0, 0.5)}
            axes.annotate(
                point.label, at, (14, level), textcoords=("offset points", "data"), arrowprops=line, va="center"
            )
            if point.marked:
                axes.plot(*at, "o", color=point.colour, fillstyle="none", markersize=14, gid="choice")
        if budget:
            axes.axvline(1 - budget, color=ORANGE, linestyle="--", label=f"budget {budget:g}")
            axes.legend(loc="lower left")
        closest, furthest = axes.get_xlim()
        axes.set(xlim=(furthest * 2, closest / 10), ylim=(0, top))
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "<svg" + svg.getvalue().partition("<svg")[2]
