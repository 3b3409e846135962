"""Measuring a command, printing a benchmark's results, and writing them into the docs."""

import json
import os
import subprocess
import sys
import time

from vit_deploy.system.cpus import available_cores, cpu_name, matrix_instructions
from vit_deploy.system.files import write_atomically


def this_cpu():
    return f"{cpu_name()} ({', '.join(matrix_instructions())}), {available_cores()} cores"


def measured_run(arguments, checkout=None):
    """Runs `vit-deploy`, and returns its JSON with the seconds and the peak memory that it took."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "vit_deploy", *arguments], stdout=subprocess.PIPE, cwd=checkout
    ) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"vit-deploy {' '.join(arguments)} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return json.loads(printed) | times | {"arguments": arguments, "peak_gb": peak / 1e9}


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def percent(share):
    return "-" if share is None else f"{share:.1%}"


def replace_section(page, name, text):
    """Rewrite what stands between <!-- name --> and <!-- /name --> in a page of the docs."""
    before, opening, rest = page.read_text().partition(f"<!-- {name} -->\n")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        sys.exit(f"{page} has no section {name}.")
    write_atomically(page, f"{before}{opening}{text}\n{closing}{after}".encode())


def conclude(targets):
    """Print each target with its verdict, and exit 1 if one was missed."""
    for description, met in targets:
        print(f"{'met   ' if met else 'MISSED'} {description}")
    sys.exit(not all(met for _, met in targets))
