"""The start of `export` and `tune`: checks everything that can be checked before any long step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from vit_deploy import progress
from vit_deploy.accuracy.agreement import agreement_spec, images_needed
from vit_deploy.accuracy.given import Given, given_images
from vit_deploy.accuracy.images import MIN_IMAGES, ImageSet, Split, check_count, split_images
from vit_deploy.accuracy.labels import Labels, read_labels
from vit_deploy.artefact.precisions import FLOAT32, PRECISIONS, Precision
from vit_deploy.artefact.spec import BatchProfile, Outputs, Preprocessing, names_graph
from vit_deploy.artefact.targets import Target
from vit_deploy.engine.builder import batch_profile, check_target
from vit_deploy.engine.capabilities import normalised
from vit_deploy.errors import BadInput
from vit_deploy.network.fusion import block_obstacles, target_obstacle
from vit_deploy.network.schedule import merging_obstacle, resolve_schedule
from vit_deploy.pipeline import options as parse
from vit_deploy.pipeline.arguments import ExportArguments, flags
from vit_deploy.pipeline.memory import collecting_only_new_objects
from vit_deploy.runtime.choice import choose_target
from vit_deploy.system.files import protect_inputs, staging

if TYPE_CHECKING:
    from vit_deploy.pipeline.export.job import ExportJob
    from vit_deploy.reference.checkpoint import Checkpoint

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
_PIXELS_IN_A_BATCH = 32 * 518 * 518


class _Settings(NamedTuple):
    """The options that need no model and no images."""

    target: Target
    precision: Precision
    min_cosine: float
    min_agreement: float | None
    merge_counts: list[int]
    capabilities: tuple[str, ...]
    has_fp32_products: bool


class _Images(NamedTuple):
    judge: ImageSet | None
    calibration: ImageSet | None
    labels: Labels | None
    to_judge: int  # the fewest that the budget needs
    to_search: int


@contextmanager
def prepare(options: ExportArguments, *, search_images: int | None = None) -> Iterator["ExportJob"]:
    """Yields a job with a staging folder. A search needs so many `calibration` images, whatever the precision."""
    started, settings = perf_counter(), _settings(options, search_images)
    parse.require_export_extra()

    from vit_deploy.pipeline.export.job import ExportJob
    from vit_deploy.pipeline.export.outputs import outputs_for

    with ExitStack() as stack:
        given = stack.enter_context(given_images(options.images, options.labels, options.calibration))
        images, destination = _images(given, settings, search_images), _destination(options)
        staged = stack.enter_context(staging(destination))
        checkpoint = _load(options, images)
        stack.enter_context(collecting_only_new_objects())
        outputs = outputs_for(checkpoint, parse.listed(options.outputs), options.pool, options.token_block)
        _check_outputs(options, checkpoint, outputs)
        split = _split(images, checkpoint.preprocessing, settings.min_agreement)
        yield ExportJob(
            arguments=options,
            checkpoint=checkpoint,
            input=parse.input_spec(checkpoint.preprocessing, options.input),
            outputs=outputs,
            target=settings.target,
            precision=settings.precision,
            min_cosine=settings.min_cosine,
            min_agreement=settings.min_agreement,
            batch=_batch(options, checkpoint),
            schedule=_schedule(options, checkpoint, outputs, settings),
            keep_float=tuple(parse.listed(options.keep_float)),
            attention=options.attention,
            keep_fp32=tuple(parse.listed(options.keep_fp32)),
            capabilities=settings.capabilities,
            has_fp32_products=settings.has_fp32_products,
            split=split,
            classes=_classes(images, split, checkpoint.labels if "logits" in outputs.names else ()),
            folder=staged,
            destination=destination,
            started=started,
        )


def _settings(options: ExportArguments, search_images: int | None) -> _Settings:
    _check_choices(options)
    if search_images is None:
        _check_calibration(options)
    counts = parse.whole_numbers("merge_tokens", options.merge_tokens, 0)
    batch_profile(options.max_batch, options.opt_batch)  # a bad one fails now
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
    has_fp32 = not any(FLOAT32.precision in target.lacks.get(each, ()) for each in built_for)
    return _Settings(target, precision, min_cosine, min_agreement, counts, normalised(capabilities), has_fp32)


def _images(given: Given, settings: _Settings, search_images: int | None) -> _Images:
    least, min_agreement = search_images or MIN_IMAGES, settings.min_agreement
    calibration = given.calibration and check_count(given.calibration, least)
    judging = given.images or calibration
    to_judge = max(images_needed(min_agreement), MIN_IMAGES) if min_agreement else 0
    is_shared = calibration and judging and judging.paths == calibration.paths
    _require_enough(len(judging.paths) if judging else 0, to_judge, least if is_shared else 0, min_agreement)
    return _Images(given.images, calibration, given.labels, to_judge, least)


def _destination(options: ExportArguments) -> Path:
    destination = parse.graph_path(options.out)
    names = options.class_names.values() if isinstance(options.class_names, Mapping) else [options.class_names]
    given = options.model, options.weights, *names, options.labels, options.zero_shot
    protect_inputs(given, map(destination.with_suffix, _WRITTEN))
    return destination


def _load(options: ExportArguments, images: _Images) -> "Checkpoint":
    from vit_deploy.reference.loading import load_checkpoint

    def labelled(class_names: Sequence[str]) -> tuple[Sequence[Path], Sequence[int]]:
        assert images.labels and images.judge
        return images.judge.paths, read_labels(images.labels, images.judge.paths, class_names)

    size, sizes = parse.image_size(options.size)
    several_blocks = ["tokens"] if len(parse.listed(options.token_block)) > 1 else []
    with progress.task("Loading the checkpoint"):
        return load_checkpoint(
            options.model,
            weights=options.weights,
            weights_key=options.weights_key,
            class_names=options.class_names,
            size=size,
            sizes=sizes,
            head_input=options.head_input,
            labelled=labelled if images.labels else None,
            preprocessing=options.preprocessing,
            kind=parse.kinds(options.kind),
            zero_shot=options.zero_shot,
            templates=options.template,
            projector=options.projector,
            with_text=options.text,
            outputs=parse.listed(options.outputs) or several_blocks,
        )


def _check_outputs(options: ExportArguments, checkpoint: "Checkpoint", outputs: Outputs) -> None:
    if options.text and (options.pool or "embedding" not in outputs.names):
        raise BadInput("With `text`, the images' embedding must be the model's own. Leave `pool` out, and keep it.")
    has_images = any(each is not None for each in (options.images, options.labels, options.calibration))
    if checkpoint.preprocessing.channels not in (1, 3) and not has_images:
        raise BadInput(
            f"The model takes {checkpoint.preprocessing.channels} channels, so photographs cannot judge it.\n"
            "Add `images`: a folder of TIFF or .npy files like those that the model will see."
        )
    if options.min_agreement and not agreement_spec(checkpoint.specs(outputs).values()):
        raise BadInput(
            "`min_agreement` compares top classes, boxes, masks or embeddings. Add logits or embedding to `outputs`."
        )


def _batch(options: ExportArguments, checkpoint: "Checkpoint") -> BatchProfile:
    if checkpoint.source and checkpoint.source.takes_one_image:
        progress.note(f"{options.model} has a fixed batch of 1, and so has this export.")
        return BatchProfile(opt=1, max=1)
    return batch_profile(options.max_batch, options.opt_batch, default_batch(checkpoint.preprocessing))


def default_batch(preprocessing: Preprocessing) -> BatchProfile:
    """An engine reserves memory for its largest batch of its largest images, so the batch halves as they grow."""
    height, width = preprocessing.sizes.largest if preprocessing.sizes else preprocessing.size
    usual = BatchProfile()
    largest = usual.max
    while largest > 1 and largest * height * width > _PIXELS_IN_A_BATCH:
        largest //= 2
    return BatchProfile(opt=min(usual.opt, largest), max=largest)


def _schedule(
    options: ExportArguments, checkpoint: "Checkpoint", outputs: Outputs, settings: _Settings
) -> tuple[int, ...]:
    arch, sizes = checkpoint.model.arch, checkpoint.preprocessing.sizes
    if any(settings.merge_counts) and (obstacle := merging_obstacle(arch, settings.target, sizes)):
        cure = ", or give one `size`" if sizes else ", or use a smaller `size`"
        raise BadInput(f"{obstacle} Leave out `merge_tokens`{cure if arch.depth else ''}.")
    schedule = resolve_schedule(arch, outputs, settings.merge_counts)
    if any(schedule) and all(each is None for each in (options.images, options.labels, options.calibration)):
        raise BadInput(
            "What token merging costs depends on what the images show, so it is proved only on your own.\n"
            "Add `images`: a folder of images like those that the model will see."
        )
    if (most := settings.target.merging.most_points) and (points := sum(map(bool, schedule))) > most:
        progress.note(
            f"Merging in {points} blocks costs a GPU about ten kernels in each. The same tokens merged in up to "
            f"{most} blocks are likely to be faster; tune finds them."
        )
    if options.attention == "quantized":
        _require_fusion(block_obstacles(arch, outputs, schedule, settings.precision, sizes).values())
    return schedule


def _split(images: _Images, preprocessing: Preprocessing, min_agreement: float | None) -> Split:
    if images.calibration is None:
        return Split.whole(images.judge or ImageSet.of(None))
    split = split_images(images.calibration, images.judge, preprocessing, images.to_search, images.to_judge)
    _check_split(split, images.to_judge, images.to_search, min_agreement)
    return split


def _classes(images: _Images, split: Split, class_names: Sequence[str]) -> tuple[int, ...]:
    """All the labels are read, so that a bad table fails whichever images judge."""
    if not (images.labels and images.judge):
        return ()
    by_path = dict(zip(images.judge.paths, read_labels(images.labels, images.judge.paths, class_names), strict=True))
    return tuple(by_path[path] for path in split.judge.paths)


def _check_choices(options: ExportArguments) -> None:
    for name, flag in flags(ExportArguments).items():
        if flag.choices and (value := getattr(options, name)) != getattr(ExportArguments, name):
            parse.check_choice(name, value, flag.choices)
    parse.image_size(options.size)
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
        also = f", and {to_search} more to calibrate and search on" if to_search else ""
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
