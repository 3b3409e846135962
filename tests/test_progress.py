import itertools

from rich.progress import Progress

from vit_deploy import progress
from vit_deploy.cli import terminal


def test_a_log_gets_the_time_left_of_a_long_step_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "monotonic", itertools.count(0, 20).__next__)
    with terminal.showing_progress():
        list(progress.track(range(6), "Calibrating"))
    lines = ["Calibrating...", "Calibrating: 2 of 6, 0:01:20 left", "Calibrating: 4 of 6, 0:00:40 left"]
    assert capsys.readouterr().err.splitlines() == lines


def test_a_bar_shows_the_time_left_once_it_is_known():
    bars = Progress(get_time=lambda: now)
    now = 0
    task = bars.add_task("Calibrating", total=10)
    assert not terminal._TimeLeft().render(bars.tasks[0]).plain
    for now in (5, 10):  # noqa: B007
        bars.advance(task)
    assert terminal._TimeLeft().render(bars.tasks[0]).plain == "0:00:40 left"
