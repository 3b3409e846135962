"""The options of `export` and `tune`, each declared once.

The function's signature and help, the command's flag, and the command that `tune` prints all follow from a field here.
To add an option, add a field at the end, and read it from `job.arguments` in the step that needs it. `--help` imports
this module, so it imports nothing heavy.
"""

import functools
import inspect
import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

from vit_deploy.artefact.outputs import KINDS
from vit_deploy.artefact.precisions import MERGED_MIN_COSINE, PRECISIONS
from vit_deploy.artefact.spec import ATTENTION_CHOICES, HEAD_INPUTS
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.system.arguments import checked_arguments

P = ParamSpec("P")
Arguments = TypeVar("Arguments")
Result = TypeVar("Result")

StrPath = str | os.PathLike[str]
Weights = StrPath | Mapping[str, Any] | None
ClassNames = StrPath | Sequence[str] | Mapping[str, StrPath | Sequence[str]] | None
Images = Any  # a folder; from Python also a list of images, an ImageFolder or a Hugging Face dataset
Kinds = Mapping[str, str] | str | Sequence[str] | None
Listed = str | int | float | Sequence[str] | Sequence[int] | None


@dataclass(frozen=True)
class Flag:
    """How an option is explained, and how it is typed on the command line."""

    help: str
    type: Callable[[str], object] = str  # reads the flag's text; `bool` makes a flag that takes none
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeatable: bool = False
    default: str | None = None  # says what None stands for
    combine: Callable[[tuple[Any, ...]], object] = tuple  # makes the option's value of a repeatable flag's


def _preprocessing(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith("{") else text


def _files_by_output(files: tuple[Path, ...]) -> Path | dict[str, Path]:
    """A file that is given for no output in particular is for `logits`."""
    pairs = [str(file).split("=", 1) if "=" in str(file) and not file.exists() else ["logits", file] for file in files]
    by_output = {str(output): Path(file) for output, file in pairs}  # type: ignore[arg-type]
    if len(by_output) < len(files):
        raise ValueError("one output is given names twice")
    return by_output["logits"] if list(by_output) == ["logits"] else by_output


@dataclass(frozen=True)
class ExportArguments:
    model: Annotated[Any, Flag("A preset, a preset file, a folder, a Hugging Face id, module:name or an .onnx file.")]
    out: Annotated[StrPath, Flag("Writes OUT.onnx and, for TensorRT, OUT.plan.")] = "vit"
    _: KW_ONLY
    precision: Annotated[
        str | None, Flag("The number format to compute in.", choices=tuple(PRECISIONS), default="fp16; fp32 for cpu")
    ] = None
    target: Annotated[str, Flag("What will run the model.", choices=("auto", *TARGETS))] = "auto"
    calibration: Annotated[Images, Flag("Folder of images that set 8-bit scales, or fp16's ranges.", Path)] = None
    images: Annotated[Images, Flag("Folder of images to check accuracy on.", Path)] = None
    labels: Annotated[
        Images,
        Flag("A folder with a subfolder for each class, or a file,label table; adds top-1 accuracy.", Path),
    ] = None
    min_cosine: Annotated[
        float | None, Flag("The least mean cosine with the original's outputs.", float, default="by precision")
    ] = None
    keep_float: Annotated[
        Listed, Flag("Layers not to quantize, such as blocks.5.mlp.fc2,blocks.0.", metavar="LAYERS")
    ] = None
    keep_fp32: Annotated[
        Listed, Flag("Layers not to lower to FP16, such as 'blocks.*.attn.scores'.", metavar="LAYERS")
    ] = None
    weights: Annotated[Weights, Flag("Your own weights for that model.", Path)] = None
    head_input: Annotated[
        str | None,
        Flag(
            "What a head in your own weights reads; none leaves it out.",
            choices=HEAD_INPUTS,
            default="read, or asked for",
        ),
    ] = None
    class_names: Annotated[
        ClassNames,
        Flag(
            "A file that names the classes, or model for those of --model. With several heads, repeat it for each.",
            Path,
            "[OUTPUT=]FILE",
            repeatable=True,
            combine=_files_by_output,
        ),
    ] = None
    size: Annotated[
        Listed,
        Flag("Input size, such as 224 or 224x336, or a range such as 224..896.", metavar="SIZE", default="the model's"),
    ] = None
    input: Annotated[
        str, Flag("uint8 takes pixels as they are; float takes normalised NCHW.", choices=("uint8", "float"))
    ] = "uint8"
    outputs: Annotated[
        Listed,
        Flag(
            "Any of logits, embedding and tokens, or of the model's own outputs.",
            metavar="NAMES",
            default="logits,embedding",
        ),
    ] = None
    pool: Annotated[str | None, Flag("How to make the embedding.", choices=("cls", "mean"), default="the model's")] = (
        None
    )
    token_block: Annotated[
        Listed, Flag("Blocks to take tokens from: 0 is the first, -1 the last.", metavar="N[,N]")
    ] = None
    merge_tokens: Annotated[
        Listed, Flag("Tokens to merge away in each block: one number, or one for each block.", metavar="R")
    ] = None
    max_batch: Annotated[
        int | None, Flag("Largest batch that runs at once.", int, default="32, or fewer large images")
    ] = None
    opt_batch: Annotated[int | None, Flag("Batch size that kernels are tuned for.", int, default="8")] = None
    compute_capability: Annotated[
        Listed, Flag("TensorRT-RTX only: GPUs to build for, such as 8.9.", metavar="LIST")
    ] = None
    attention: Annotated[
        str, Flag("Whether attention is quantized too; auto does so where it is faster.", choices=ATTENTION_CHOICES)
    ] = "auto"
    preprocessing: Annotated[
        Any,
        Flag(
            'Your transform as module:name; backbone for that of the model inside; or settings such as {"mean": 0.5}.',
            _preprocessing,
            "TRANSFORM",
        ),
    ] = None
    zero_shot: Annotated[
        StrPath | Sequence[str] | None, Flag("A file of labels, from which the text tower makes a head.", Path)
    ] = None
    template: Annotated[
        str | Sequence[str] | None,
        Flag("A sentence to put each label in.", repeatable=True, default="a photo of a {}."),
    ] = None
    min_agreement: Annotated[
        float | None, Flag("The share of top classes, or of nearest neighbours, that must stay the same.", float)
    ] = None
    projector: Annotated[
        bool, Flag("Export a vision-language model's tokens as its language model reads them.", bool)
    ] = False
    text: Annotated[bool, Flag("Also write the text tower, as OUT.text.onnx with its tokenizer.", bool)] = False
    serving_cpu: Annotated[
        str | None,
        Flag(
            "The CPU that will run an INT8 graph: one with VNNI, or any.",
            choices=("vnni", "any"),
            default="like this one",
        ),
    ] = None
    kind: Annotated[
        Kinds,
        Flag(f"What an output is: {', '.join(KINDS)}.", metavar="OUTPUT=KIND", repeatable=True, default="read, or raw"),
    ] = None
    weights_key: Annotated[
        str | None, Flag("Which of several models in the weights to take, such as model_ema.", metavar="KEY")
    ] = None


@dataclass(frozen=True)
class TuneArguments:
    """A field with no flag of its own is `export`'s option of that name, and is passed on to it."""

    model: Any
    images: Annotated[Images, Flag("Folder of images like those that the model will see.", Path)] = None
    _: KW_ONLY
    labels: Images = None
    min_cosine: float | None = MERGED_MIN_COSINE
    batch: Annotated[int, Flag("Batch size to time at.", int)] = 1
    out: Annotated[StrPath, Flag("Writes OUT.onnx, OUT.html and, for TensorRT, OUT.plan.")] = "vit"
    target: str = "auto"
    weights: Weights = None
    head_input: str | None = None
    class_names: ClassNames = None
    size: Listed = None
    compute_capability: Listed = None
    preprocessing: Any = None
    zero_shot: StrPath | Sequence[str] | None = None
    template: str | Sequence[str] | None = None
    min_agreement: float | None = None
    text: bool = False
    serving_cpu: str | None = None
    kind: Kinds = None
    weights_key: str | None = None
    outputs: Listed = None

    def for_export(self) -> ExportArguments:
        """Returns the options that `export` has too."""
        return ExportArguments(**{name: value for name, value in vars(self).items() if name in flags(ExportArguments)})


@functools.cache
def flags(arguments: type) -> dict[str, Flag]:
    """Returns the flag of each option of `ExportArguments` or `TuneArguments`, by the option's name."""
    return {
        field.name: getattr(field.type, "__metadata__", [None])[0] or flags(ExportArguments)[field.name]
        for field in fields(arguments)
    }


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def called_with(arguments: Callable[P, Arguments]) -> Callable[[Callable[[Arguments], Result]], Callable[P, Result]]:
    """Makes a function of one dataclass take its fields instead: for callers, `help` and type checkers alike."""

    def decorate(function: Callable[[Arguments], Result]) -> Callable[P, Result]:
        @functools.wraps(function)
        def public(*args: P.args, **kwargs: P.kwargs) -> Result:
            return function(arguments(*args, **kwargs))

        assert isinstance(arguments, type)
        types = {name: hint for name, hint in get_type_hints(arguments).items() if name in flags(arguments)}
        parameters = [p.replace(annotation=types[p.name]) for p in inspect.signature(arguments).parameters.values()]
        result = get_type_hints(function)["return"]
        public.__signature__ = inspect.Signature(parameters, return_annotation=result)  # type: ignore[attr-defined]
        public.__annotations__ = types | {"return": result}
        explained = "\n".join(f"    {name}: {flag.help}" for name, flag in flags(arguments).items())
        public.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{explained}"
        return checked_arguments(public)

    return decorate


def export_command(arguments: ExportArguments) -> str:
    """Returns the shell command that runs this export. What cannot be typed stands as its name in capitals."""
    words = ["vit-deploy", "export"]
    for field in fields(arguments):
        value = getattr(arguments, field.name)
        if value is not None and not (type(value) is type(field.default) and value == field.default):
            words += _words(field.name, value)
    return shlex.join(words)


def _plain(value: Any) -> object:
    """From Python, a mean may be given as an array or a tensor."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _words(name: str, value: Any) -> Iterator[str]:
    flag = flags(ExportArguments)[name]
    if flag.type is bool:
        yield as_flag(name)
        return
    if flag.repeatable and isinstance(value, Mapping):
        value = [f"{key}={item if isinstance(item, str | os.PathLike) else 'FILE'}" for key, item in value.items()]
    elif flag.type is Path or not (flag.repeatable and isinstance(value, list | tuple)):
        value = [value]
    for item in value:
        yield as_flag(name)
        if flag.type is _preprocessing and isinstance(item, Mapping):
            yield json.dumps(dict(item), default=_plain)
        elif isinstance(item, str | int | float | os.PathLike):
            yield os.fspath(item) if isinstance(item, os.PathLike) else str(item)
        elif name in ("model", "preprocessing") or flag.type is Path:
            yield name.upper()
        else:
            yield ",".join(map(str, item)) if isinstance(item, Sequence) else str(item)
