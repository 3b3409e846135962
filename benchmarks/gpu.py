"""Every GPU figure, into one JSON file, in under eight minutes.

With PyTorch alone it times the stock network, ours and each merging schedule in FP16 under CUDA graphs. With TensorRT
it adds a stock FP16 engine and each of ours, with parity and kernels. The file holds no path, host name or image.
"""

import argparse
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from time import perf_counter

import msgspec
import numpy as np
import torch
from PIL import Image

import vit_deploy
from benchmarks.support import gpu_pytorch
from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet, split_images
from vit_deploy.artefact.metrics import WORST_COSINE, cosines
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.spec import Architecture, BatchProfile, Origin, Preprocessing
from vit_deploy.artefact.targets import TENSORRT
from vit_deploy.engine.builder import check_target
from vit_deploy.engine.gpus import gpu_for, gpu_status
from vit_deploy.engine.layers import summarize
from vit_deploy.errors import VitDeployError
from vit_deploy.measure.timing import time_in_turns
from vit_deploy.network.work import layer_work, stock_work
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.pipeline.export.command import run_steps
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.outputs import choose_outputs
from vit_deploy.pipeline.options import input_spec
from vit_deploy.reference.checkpoint import Checkpoint, torch_device
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.reference.vit import ViT
from vit_deploy.runtime.choice import choose_target
from vit_deploy.runtime.timing import timed_run
from vit_deploy.sources.pixels import normalise
from vit_deploy.system.cpus import cpu_name
from vit_deploy.system.files import staging, write_atomically

B16 = Architecture(image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000)
TOY = Architecture(image_size=(32, 32), patch_size=8, width=64, depth=3, heads=2, mlp_width=128, classes=20)
SCHEDULES = {
    "merged in nine blocks": (0, 0, 20, 22, 23, 22, 20, 19, 16, 13, 11),
    "merged in three blocks": (0, 0, 0, 61, 0, 0, 64, 0, 32),
    "merged in two blocks": (0, 0, 0, 72, 0, 0, 62),
}
TOY_SCHEDULES = {"merged in two blocks": (4, 4)}
COMPARED = ("fp16", "fp8", "int8", "bf16")
STOCK = "stock"


def random_checkpoint(arch):
    """Times as the real one does. Its parity shows faults, but not what rounding costs a trained model."""
    torch.manual_seed(0)
    model = ViT(arch).eval().requires_grad_(False)
    for table in (model.prefix, model.pos_embed):
        table.normal_(std=0.3)
    images = Preprocessing(size=arch.image_size, resize_to=arch.image_size, mean=(0.5,) * 3, std=(0.5,) * 3)
    return Checkpoint(model, images, Origin(model=None, family="vit", weight_hash="0" * 64))


def crops_of_the_built_in_photos(folder, count=48):
    random = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        with Image.open(PHOTOS[index % len(PHOTOS)]) as photo:
            side = random.integers(min(photo.size) // 2, min(photo.size))
            left, top = (random.integers(length - side + 1) for length in photo.size)
            photo.crop((left, top, left + side, top + side)).save(folder / f"{index}.png")
    return folder


def job_for(checkpoint, images, folder, batch):
    arch, split = checkpoint.model.arch, split_images(ImageSet.of(images), None, checkpoint.preprocessing)
    return ExportJob(
        arguments=ExportArguments(None),
        checkpoint=checkpoint,
        input=input_spec(checkpoint.preprocessing, "uint8"),
        outputs=choose_outputs(arch),
        target=TENSORRT,
        precision=PRECISIONS["fp16"],
        min_cosine=WORST_COSINE,  # parity is reported here, not enforced
        batch=BatchProfile(opt=batch, max=batch),
        split=split,
        folder=folder,
        destination=folder / "vit.onnx",
        started=perf_counter(),
    )


def timings(contenders, batch, seconds, milliseconds=float):
    result = time_in_turns(contenders, f"Timing batch {batch}", milliseconds, seconds=seconds)
    rows = {
        name: {
            "ms": result.latency(name).value,
            "speedup": asdict(result.speedup(name, STOCK)),
            "too_noisy": result.is_noisy(name, STOCK),
        }
        for name in contenders
    }
    for name, row in rows.items():
        print(f"batch {batch:2} {name:30} {row['ms']:8.3f} ms {row['speedup']['value']:.2f}x")
    return rows, result


def in_pytorch(job, check, schedules, options):
    device = torch_device()
    networks = {STOCK: gpu_pytorch.Stock(job)}
    networks |= {name: gpu_pytorch.ours(job, schedule) for name, schedule in {"ours": (), **schedules}.items()}
    pixels = check.pixels(range(max(*options.batches, len(check))))
    expected = check.expected(range(len(check)), pixels)[job.outputs.names[0]]
    pixels, report = torch.from_numpy(pixels).to(device), {}
    for name, network in networks.items():
        gpu_pytorch.to_fp16(network, device)
        with torch.inference_mode():
            actual = network(pixels[: len(check)])[0].float().cpu().numpy()
        work = stock_work(check.checkpoint.model.arch)
        if name != STOCK:
            work = sum(layer_work(network.arch, job.outputs, network.schedule).values())
        report[name] = {"multiply_adds": work, "mean_cosine": float(cosines(actual, expected).mean()), "batches": {}}
    for batch in options.batches:
        timers = {name: gpu_pytorch.timer(network, pixels[:batch]) for name, network in networks.items()}
        for name, row in timings(timers, batch, options.seconds)[0].items():
            report[name]["batches"][batch] = row | {"shares": gpu_pytorch.shares(networks[name], pixels[:batch])}
    return report


def stock_engine(job, check, folder):
    """What users build today: the model in FP16 through torch.onnx.export, on normalised pixels."""

    class Plain(gpu_pytorch.Stock):
        def forward(self, values):
            return self.model(values, self.outputs)[self.outputs.names[0]]

    def prepared(pixels):
        return normalise(torch.from_numpy(pixels), job.checkpoint.preprocessing).half().numpy()

    example, graph = torch.from_numpy(prepared(check.pixels(range(2)))), folder / "stock.onnx"
    settings = {"dynamic_shapes": ({0: torch.export.Dim("batch")},), "opset_version": 21, "verbose": False}
    torch.onnx.export(Plain(job).half().eval(), (example,), graph, output_names=[job.outputs.names[0]], **settings)
    built = vit_deploy.build(graph, target=job.target.name, max_batch=job.batch.max, opt_batch=job.batch.opt)
    return built.plan, built.info, prepared


def our_engine(job, check, graph):
    check_target(job.target, job.precision)
    with staging(graph) as folder:
        made = run_steps(replace(job, folder=folder, destination=graph))
    return made.plan, made.plan_info, check.model_input


def in_tensorrt(job, check, schedules, options, folder, deadline):
    """Engines are built while the time lasts, the most telling first."""
    variants = {precision: replace(job, precision=PRECISIONS[precision]) for precision in options.precisions}
    in_8_bits = {name: variant for name, variant in variants.items() if variant.precision.quantized_type}
    variants |= {f"fp16, {name}": replace(job, schedule=schedule) for name, schedule in reversed(schedules.items())}
    fewest, schedule = list(schedules.items())[-1]
    for precision, variant in in_8_bits.items():
        variants[f"{precision}, {fewest}"] = replace(variant, schedule=schedule)
        variants[f"{precision}, attention in float"] = replace(variant, attention="float")
    builders = {STOCK: partial(stock_engine, job, check, folder)}
    for index, (name, variant) in enumerate(variants.items()):
        builders[name] = partial(our_engine, variant, check, folder / f"{index}.onnx")
    report, opened, longest = {}, {}, 0.0
    pixels = check.pixels(range(max(*options.batches, len(check))))
    main_output = job.outputs.names[0]
    for name, make in builders.items():
        start = perf_counter()
        if start + 1.5 * longest > deadline:
            report[name] = {"left_out": "The time was up. Raise --minutes."}
            continue
        try:
            plan, info, prepared = make()
            report[name] = {"library": f"{info.library} {info.version}", "layers": summarize(info.kernels)}
            report[name] |= {"kernels": info.kernels, "batches": {}}
            if gpu := gpu_for(job.target, info):
                model = vit_deploy.load(plan, backend=job.target.name, device=gpu.index, check=False)
                opened[name] = model, prepared(pixels)
                actual = model.run(opened[name][1][: len(check)])[main_output]
                similarity = cosines(actual, check.expected(range(len(check)), pixels)[main_output])
                report[name] |= {"mean_cosine": float(similarity.mean()), "worst_cosine": float(similarity.min())}
            else:
                report[name]["not_run"] = "No GPU here can run it."
        except VitDeployError as error:
            report[name] = {"left_out": str(error).replace(str(folder), "")}
        longest = max(longest, perf_counter() - start)
        print(f"{name}: {report[name].get('left_out') or f'ready in {perf_counter() - start:.0f} s'}")
    for batch in options.batches if STOCK in opened else ():
        timers = {name: partial(timed_run, model, values[:batch]) for name, (model, values) in opened.items()}
        rows, result = timings(timers, batch, options.seconds, lambda run: run.compute_ms)
        for name, row in rows.items():
            with_copies = float(np.median([run.total_ms for run in result.runs(name)]))
            report[name]["batches"][batch] = row | {"with_copies_ms": with_copies}
    for model, _ in opened.values():
        model.close()
    return report


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--random-weights", action="store_true", help="ViT-B/16's shape, with no download")
    parser.add_argument("--toy", action="store_true", help="a tiny random model, which also runs without a GPU")
    parser.add_argument("--images", type=Path, help="to calibrate and check; by default, crops of the built-in ones")
    parser.add_argument("--target", default="auto", choices=("auto", "tensorrt", "rtx"))
    parser.add_argument("--precisions", type=lambda text: text.split(","), default=COMPARED)
    parser.add_argument("--minutes", type=float, default=8, help="engines that would not fit are left out")
    options = parser.parse_args(arguments)
    if torch_device().type != "cuda" and not options.toy:
        parser.error("PyTorch has no GPU here. --toy runs without one.")
    options.batches, options.seconds = ((1, 4), 0) if options.toy else ((1, 8, 64), 15)
    return options


def main(arguments=None):
    start, options = perf_counter(), parse(arguments)
    random = options.toy or options.random_weights
    checkpoint = random_checkpoint(TOY if options.toy else B16) if random else load_checkpoint("b16")
    schedules = TOY_SCHEDULES if options.toy else SCHEDULES
    report = {
        "vit_deploy": vit_deploy.__version__,
        "gpu": ", ".join(map(str, gpu_status().gpus)) or None,
        "cpu": cpu_name(),
        "torch": str(torch.__version__),
        "model": f"{'toy' if options.toy else 'b16'}{', random weights' * random}",
        "schedules": schedules,
    }

    def save():
        report["seconds"] = perf_counter() - start
        write_atomically(options.out, msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")

    with tempfile.TemporaryDirectory() as temporary, progress.collecting():
        folder = Path(temporary)
        images = options.images or crops_of_the_built_in_photos(folder / "crops")
        job = job_for(checkpoint, images, folder, options.batches[-1])
        check = job.check(job.split.judge)
        report["images"] = f"{len(check)} of {'the given ones' if options.images else 'the built-in crops'}"
        report["pytorch"] = in_pytorch(job, check, schedules, options)
        save()
        try:
            job = replace(job, target=choose_target(options.target, plan_only=True))
        except VitDeployError as error:
            report["tensorrt"], report["tensorrt_left_out"] = None, str(error).partition(" with: ")[0]
        else:
            deadline = start + 60 * options.minutes - len(options.batches) * (options.seconds + 10)
            report["tensorrt"] = in_tensorrt(job, check, schedules, options, folder, deadline)
    save()
    print(f"Wrote {options.out} in {report['seconds']:.0f} s.")


if __name__ == "__main__":
    main()
