"""Sets up vit-deploy in .venv with the extras that suit this machine, then runs the main job or the tests.

    python quickstart.py          export ViT-B/16, verify it, classify a photograph, and time it
    python quickstart.py test     run the tests; further arguments go to pytest
    python quickstart.py setup    only set up

It needs nothing but Python and pip.
"""

import json
import os
import platform
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

from vit_deploy.system.driver import OLDEST_CUDA, driver_cuda, extra_for

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = ("-m", "pip", "install", "--quiet", "--no-compile")
RTX_PLATFORMS = {("Linux", "x86_64"), ("Windows", "AMD64")}


def has_system_tensorrt() -> bool:
    """As on Jetson and in NVIDIA's containers, where pip's TensorRT would be the wrong one."""
    return sys.prefix == sys.base_prefix and find_spec("tensorrt") is not None


def requirements(cuda: int | None, *, for_tests: bool) -> tuple[list[str], list[str]]:
    """What pip must install, and what it should try after that."""

    def project(*extras: str) -> list[str]:
        return ["-e", f".[{','.join(extra_for(extra, cuda) for extra in extras)}]"]

    extras = ["export", "dev"] if for_tests else ["export"]
    if cuda and has_system_tensorrt():
        return [
            *project(*extras, *([] if find_spec("onnxruntime") else ["cpu"])),
            f"cuda-bindings=={cuda}.*",
            "cuda-core<1.3",
        ], []
    on_a_pc = (platform.system(), platform.machine()) in RTX_PLATFORMS  # onnxruntime-gpu has no other builds either
    extras += ["cuda" if cuda else "cpu", "rtx"] if on_a_pc else ["cpu"]
    if on_a_pc and not cuda and sys.version_info >= (3, 11):
        extras.append("openvino")
    return project(*extras), project(*extras, "tensorrt") if cuda else []


def run(*arguments: str, optional: bool = False) -> bool:
    print(f"\n$ python {' '.join(arguments)}", flush=True)
    done = subprocess.run([PYTHON, *arguments], cwd=ROOT, check=False)
    if done.returncode and not optional:
        sys.exit(done.returncode)
    return not done.returncode


def set_up(*, for_tests: bool) -> None:
    cuda = driver_cuda()
    if cuda and cuda < OLDEST_CUDA:
        print(f"The NVIDIA driver supports only CUDA {cuda}, so the GPU is left unused. It needs release 535 or later.")
        cuda = None
    if not PYTHON.with_name("pip.exe" if os.name == "nt" else "pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, system_site_packages=has_system_tensorrt(), symlinks=os.name != "nt")
    print("Installing. The first time, PyTorch makes this several gigabytes.")
    needed, wanted = requirements(cuda, for_tests=for_tests)
    run(*PIP, *needed)
    if wanted and not run(*PIP, *wanted, optional=True):
        print(
            "TensorRT did not install: its package downloads the libraries from NVIDIA, which a mirror cannot do.\n"
            "Going on with TensorRT-RTX if it supports this GPU, and otherwise with ONNX Runtime. To add TensorRT, run "
            "the command above where pypi.nvidia.com can be reached."
        )
    # pip would compile on one core. A few packages ship files for other Pythons, which fail harmlessly.
    subprocess.run([PYTHON, "-m", "compileall", "-qq", "-j", "0", ENVIRONMENT], check=False)


def main_job() -> None:
    run("-m", "vit_deploy", "export", "--model", "b16", "--out", "out/vit")
    graph, plan = (ROOT / "out" / f"vit.{kind}.json" for kind in ("onnx", "plan"))
    built = json.loads(graph.read_bytes())["target"] in ("tensorrt", "rtx")
    engine = "out/vit.plan" if built and json.loads(plan.read_bytes())["plan"]["ran_on"] else "out/vit.onnx"
    # Left to choose, each command would say that a GPU's graph is slow on a CPU. It is enough that bench does.
    backend = ["--backend", "cpu"] if built and not driver_cuda() else []
    run("-m", "vit_deploy", "verify", "--engine", engine, *backend)
    run("-m", "vit_deploy", "predict", "--engine", engine, *backend, "vit_deploy/photos/cat.png")
    run("-m", "vit_deploy", "bench", "--engine", engine, "--batch", "1,8")


def main() -> None:
    task, *rest = sys.argv[1:] or ["run"]
    if task not in ("run", "test", "setup") or (rest and task != "test"):
        sys.exit(__doc__)
    set_up(for_tests=task != "run")
    if task == "run":
        main_job()
    elif task == "test":
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, so two processes beat two threads
        run("-m", "pytest", "-n", "2", "--dist", "loadfile", *rest)


if __name__ == "__main__":
    main()
