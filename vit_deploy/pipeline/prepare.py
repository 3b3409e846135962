"""The start of `export` and `tune`: checks everything that can be checked before any long step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from vit_deploy import progress
from vit_deploy.accuracy.agreement import images_needed
from vit_deploy.accuracy.images import MIN_IMAGES, ImageSet, Split, check_count, split_images
from vit_deploy.accuracy.labels import labelled_folder, read_labels
from vit_deploy.artefact.precisions import FLOAT32, PRECISIONS
from vit_deploy.artefact.spec import BatchProfile, names_graph
from vit_deploy.engine.builder import batch_profile, check_target
from vit_deploy.engine.capabilities import normalised
from vit_deploy.errors import BadInput
from vit_deploy.network.fusion import block_obstacles, target_obstacle
from vit_deploy.network.schedule import merging_obstacle, resolve_schedule
from vit_deploy.pipeline import options as parse
from vit_deploy.pipeline.arguments import ExportArguments, flags
from vit_deploy.runtime.choice import choose_target
from vit_deploy.system.files import protect_inputs, staging

if TYPE_CHECKING:
    from vit_deploy.pipeline.job import ExportJob

_WRITTEN = (
    ".onnx",
    ".onnx.json",
    ".onnx.data",
    ".plan",
    ".plan.json",
    ".html",
    ".bug-report.zip",
    ".text.onnx",
    ".text.onnx.data",
    ".tokenizer.json",
)


@contextmanager
def prepare(options: ExportArguments, *, search_images: int | None = None) -> Iterator["ExportJob"]:
    """Yields a job with a staging folder. A search needs so many `calibration` images, whatever the precision."""
    started = perf_counter()
    _check_choices(options)
    if search_images is None:
        _check_calibration(options)
    counts = parse.whole_numbers("merge_tokens", options.merge_tokens, 0)
    size, batch = parse.image_size(options.size), batch_profile(options.max_batch, options.opt_batch)
    capabilities = parse.compute_capabilities(options.compute_capability)
    target = choose_target(options.target, for_other_gpus=bool(capabilities))
    precision = PRECISIONS[options.precision or target.default]
    min_cosine = parse.budget(options.min_cosine, precision, any(counts))
    min_agreement = parse.agreement_budget(options.min_agreement)
    built_for = check_target(target, precision, capabilities)
    if options.serving_cpu and not (target.integer_operators and (precision.quantized_type or search_images)):
        raise BadInput("`serving_cpu` chooses the weights of an INT8 graph for the CPU. Leave it out.")
    if options.attention == "quantized":
        _require_fusion([target_obstacle(target, precision)])
    if names_graph(options.model) and (precision.quantized_type or search_images or any(counts)):
        raise BadInput(
            f"{options.model} is a finished graph, and 8 bits, token merging and tune need the model's layers.\n"
            "Give `model` the module that it was exported from, or its folder."
        )
    parse.require_export_extra()

    from vit_deploy.pipeline.job import ExportJob
    from vit_deploy.pipeline.outputs import outputs_for
    from vit_deploy.reference.loading import load_checkpoint

    labels, least = None if options.labels is None else Path(options.labels), search_images or MIN_IMAGES
    folder = labelled_folder(labels, None if options.images is None else Path(options.images))
    images = ImageSet.of(folder) if folder else None
    calibration = None if options.calibration is None else check_count(ImageSet.of(Path(options.calibration)), least)
    to_judge = max(images_needed(min_agreement), MIN_IMAGES) if min_agreement else 0
    given_images = images or calibration
    to_search = least if calibration and given_images and given_images.paths == calibration.paths else 0
    _require_enough(len(given_images.paths) if given_images else 0, to_judge, to_search, min_agreement)
    destination = parse.graph_path(options.out)
    names = options.class_names.values() if isinstance(options.class_names, Mapping) else [options.class_names]
    given = options.model, options.weights, *names, options.labels, options.zero_shot
    protect_inputs(given, map(destination.with_suffix, _WRITTEN))
    with staging(destination) as staged:
        with progress.task("Loading the checkpoint"):
            checkpoint = load_checkpoint(
                options.model,
                weights=options.weights,
                class_names=options.class_names,
                size=size,
                head_input=options.head_input,
                preprocessing=options.preprocessing,
                zero_shot=options.zero_shot,
                templates=options.template,
                projector=options.projector,
                with_text=options.text,
                outputs=parse.listed(options.outputs),
            )
        outputs = outputs_for(checkpoint, parse.listed(options.outputs), options.pool, options.token_block)
        arch = checkpoint.model.arch
        if checkpoint.source and getattr(checkpoint.source.module.module, "takes_one_image", False):
            progress.note(f"{options.model} has a fixed batch of 1, and so has this export.")
            batch = BatchProfile(opt=1, max=1)
        if options.text and (options.pool or "embedding" not in outputs.names):
            raise BadInput("With `text`, the images' embedding must be the model's own. Leave `pool` out, and keep it.")
        if any(counts) and (obstacle := merging_obstacle(arch, target)):
            raise BadInput(f"{obstacle} Leave out `merge_tokens`{', or use a smaller `size`' * bool(arch.depth)}.")
        schedule = resolve_schedule(arch, outputs, counts)
        if (most := target.merging.most_points) and (points := sum(map(bool, schedule))) > most:
            progress.note(
                f"Merging in {points} blocks costs a GPU about ten kernels in each. The same tokens merged in up to "
                f"{most} blocks are likely to be faster; tune finds them."
            )
        if options.attention == "quantized":
            _require_fusion(block_obstacles(arch, outputs, schedule, precision).values())
        if (
            min_agreement
            and "embedding" not in outputs.names
            and not ("logits" in outputs.names and checkpoint.labels[1:])
        ):
            raise BadInput("`min_agreement` compares top classes or embeddings. Add logits or embedding to `outputs`.")
        if calibration:
            split = split_images(calibration, images, checkpoint.preprocessing, least, to_judge)
            _check_split(split, to_judge, least, min_agreement)
        else:
            split = Split.whole(images or ImageSet.of(None))
        job = ExportJob(
            arguments=options,
            checkpoint=checkpoint,
            input=parse.input_spec(arch, options.input),
            outputs=outputs,
            target=target,
            precision=precision,
            min_cosine=min_cosine,
            min_agreement=min_agreement,
            batch=batch,
            schedule=schedule,
            keep_float=tuple(parse.listed(options.keep_float)),
            attention=options.attention,
            keep_fp32=tuple(parse.listed(options.keep_fp32)),
            capabilities=normalised(capabilities),
            has_fp32_products=not any(FLOAT32.precision in target.lacks.get(each, ()) for each in built_for),
            split=split,
            folder=staged,
            destination=destination,
            started=started,
        )
        if labels and images:  # all are read, so that a bad table fails whichever images judge
            classes = dict(zip(images.paths, read_labels(labels, images.paths, job.labels), strict=True))
            job = replace(job, classes=tuple(classes[path] for path in split.judge.paths))
        yield job


def _check_choices(options: ExportArguments) -> None:
    for name, flag in flags(ExportArguments).items():
        if flag.choices and (value := getattr(options, name)) != getattr(ExportArguments, name):
            parse.check_choice(name, value, flag.choices)
    if options.preprocessing is not None and not isinstance(options.preprocessing, Mapping):
        raise BadInput('`preprocessing` takes keys and values, such as {"size": 224, "mean": 0.5, "std": 0.5}.')
    if options.template and options.zero_shot is None:
        raise BadInput("`template` words the labels of `zero_shot`. Add those, or leave it out.")
    if options.zero_shot is not None and options.class_names is not None:
        raise BadInput("The labels of `zero_shot` are the class names. Leave `class_names` out.")


def _check_calibration(options: ExportArguments) -> None:
    quantized = [name for name, row in PRECISIONS.items() if row.quantized_type]
    if options.precision in quantized:
        if options.calibration is None:
            raise BadInput(
                f"{options.precision} needs real images to set its scales. Add `calibration`: a folder of about 100 "
                "images like those that the model will see. They need no labels."
            )
    elif options.calibration is not None and not (
        options.precision and PRECISIONS[options.precision].float_type.limits
    ):
        raise BadInput(f"`calibration` is for {' or '.join(quantized)}. To check parity on your images, use `images`.")
    elif parse.listed(options.keep_float):
        raise BadInput(f"`keep_float` is for {' or '.join(quantized)}. To keep layers out of FP16, use `keep_fp32`.")


def _require_fusion(obstacles: Iterable[str | None]) -> None:
    if obstacle := next(filter(None, obstacles), None):
        raise BadInput(f"`attention='quantized'` cannot be had: {obstacle}.\nUse `attention='auto'` or 'float'.")


def _require_enough(count: int, to_judge: int, to_search: int, min_agreement: float | None) -> None:
    if min_agreement and count < to_judge + to_search:
        also = f", and {to_search} more to calibrate and search on" * bool(to_search)
        raise BadInput(
            f"`min_agreement` of {min_agreement} needs {to_judge + to_search:,} images: {to_judge:,} that only "
            f"judge{also}. There are {count:,}.\nGive more `images`, or lower it."
        )


def _check_split(split: Split, to_judge: int, to_search: int, min_agreement: float | None) -> None:
    """Counts again, now that duplicates and blanks are left out."""
    judging, others = len(split.judge.paths), len({*split.calibration.paths, *split.search.paths})
    _require_enough(judging, to_judge, 0, min_agreement)
    _require_enough(to_judge + others, to_judge, to_search, min_agreement)
    if not judging:
        raise BadInput(f"Every image in {split.judge.name} is blank or noise. Give real photographs as `images`.")
