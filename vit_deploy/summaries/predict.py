"""The summary of `predict`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from vit_deploy.summaries.text import Summary, Table

if TYPE_CHECKING:
    from vit_deploy.bulk.predict import PredictReport

_VALUES_SHOWN = 4


class Excerpt(NamedTuple):
    """What is printed of an array."""

    shape: tuple[int, ...]
    text: str


def predicted_rows(report: "PredictReport", most: int | None = None) -> Summary:
    if report.rows is None:
        return
    rows, header = report.rows[:most], ["Image", "Score", "Result"]
    if any(row.get("detections") for row in rows):
        header += ["Left", "Top", "Right", "Bottom"]
    yield Table(header, (line for row in rows for line in _lines(row, report.scoring)))
    if others := len(report.rows) - len(rows):
        yield f"There are {others:,} more in rows."


def predicted_totals(report: "PredictReport") -> str:
    totals = f"{report.files:,} {'file' if report.files == 1 else 'files'} in {report.seconds:.1f} s"
    totals += f", {report.resumed:,} done earlier" if report.resumed else ""
    totals += f", {report.failed:,} skipped as unreadable" if report.failed else ""
    totals += f" ({', '.join(report.backends)})" if report.backends else ""
    return f"Wrote {report.out}: {totals}." if report.out else f"{totals}."


def _lines(row: dict[str, Any], scoring: str) -> list[tuple[str, ...]]:
    spec = ".6g" if scoring == "raw" else "6.1%"
    results: list[tuple[str, ...]] = [("", row["error"])] if row["error"] else []
    results += [(format(guess["score"], spec), guess["label"]) for guess in row["predictions"] or ()]
    if isinstance(boxes := row.get("detections"), list):
        results += [_box_line(box) for box in boxes] or [("", "no boxes")]
    files = {name: cell for name, cell in row.items() if name not in ("path", "error") and isinstance(cell, str)}
    results += [("", f"{name}: {path}") for name, path in files.items()]
    results += [("", f"{name}: {cell.text}") for name, cell in arrays_in(row).items()]
    return [("" if line else row["path"], *result) for line, result in enumerate(results)]


def _box_line(box: dict[str, Any]) -> tuple[str, ...]:
    corners = (str(round(box[name])) for name in ("xmin", "ymin", "xmax", "ymax"))
    return format(box["score"], "6.1%"), box["label"], *corners


def arrays_in(row: dict[str, Any]) -> dict[str, Excerpt]:
    import numpy as np

    arrays = {name: cell for name, cell in row.items() if name not in ("predictions", "detections")}
    return {
        name: cell if isinstance(cell, Excerpt) else excerpt(np.asarray(cell))
        for name, cell in arrays.items()
        if _is_array(cell)
    }


def _is_array(cell: object) -> bool:
    return isinstance(cell, Excerpt | list | int | float)


def excerpt(array: Any) -> Excerpt:
    text = ", ".join(f"{value:.4g}" for value in array.flat[:_VALUES_SHOWN].tolist())
    if array.size > _VALUES_SHOWN:
        text = f"[{text}, ...] ({' x '.join(map(str, array.shape))} values)"
    return Excerpt(array.shape, text)
