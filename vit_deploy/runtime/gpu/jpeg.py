"""decode="gpu": JPEGs through nvImageCodec. The host still reads each header, for the limits and the orientation."""

import io
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image

from vit_deploy.errors import MachineLacks
from vit_deploy.images.decode import (
    DECODED_ALONE,
    Named,
    Transposition,
    exif_transposition,
    image_in_row,
    name_of,
    naming_failures,
    open_file,
)
from vit_deploy.images.formats import JPEG_START, open_header
from vit_deploy.images.resize import STEPS
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.gpu.interchange import Borrowed, from_interface
from vit_deploy.runtime.gpu.lanes import Lane
from vit_deploy.system.cpus import available_cpus
from vit_deploy.system.packages import install_command, require

_MODULE, _VERBOSITY = "nvidia.nvimgcodec", "PYNVIMGCODEC_VERBOSITY"
_END = b"\xff\xd9"


class Jpeg(NamedTuple):
    content: bytes
    name: str
    turn: Transposition
    size: Size  # upright

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]


def require_library() -> ModuleType:
    """Imports nvImageCodec. Unless the user has asked for its log, it is kept from printing."""
    if _MODULE in sys.modules or _VERBOSITY in os.environ:
        return require(_MODULE, "gpu-decode")
    os.environ[_VERBOSITY] = "0"  # read on import; a file that it fails on is reported by us
    # Whatever the verbosity, its native code advises installing the codecs that we do not use.
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return require(_MODULE, "gpu-decode")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def whole_jpeg(image: Any, position: int) -> Jpeg | None:
    """None for what the host must read: other formats, CMYK, huge images, and cut files, which nvJPEG may fill in."""
    image = image_in_row(image)
    if not isinstance(image, str | os.PathLike | bytes | bytearray | memoryview | Named):
        return None
    with naming_failures(image, position), open_file(image) as file:
        if file.read(len(JPEG_START)) != JPEG_START:
            return None
        file.seek(0)
        header = open_header(file)
        scan, pixels = file.tell(), header.width * header.height
        if header.mode not in ("RGB", "L") or not 0 < pixels <= DECODED_ALONE:
            return None
        turn = exif_transposition(header)
        file.seek(0)
        content = file.read()
    size = header.size if STEPS[turn][2] else header.size[::-1]
    return Jpeg(content, name_of(image, position), turn, size) if content.rfind(_END) >= scan else None


class Decoder:
    """Make, use and close it with the GPU selected."""

    def __init__(self, device: int) -> None:
        self._library = library = require_library()
        kinds = library.BackendKind
        backends = [library.Backend(kind) for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)]
        self._parameters = library.DecodeParams(apply_exif_orientation=False, sample_format=library.SampleFormat.I_RGB)
        self._lock = threading.Lock()  # it does not promise to take two calls at once
        self._cleanup = ExitStack()
        try:
            options = ":fancy_upsampling=1"  # colour is interpolated, as Pillow does it
            decoder = library.Decoder(device, available_cpus(), backends, options)
        except RuntimeError as error:
            raise _cannot_start(str(error)) from error
        self._decoder = self._cleanup.enter_context(decoder)

    def prove(self, lane: Lane) -> None:
        """Raises unless a JPEG decodes. Without nvJPEG it starts all the same, and leaves every file to the host."""
        Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
        with self.decoded([file.getvalue()], lane) as (image,):
            if image is None:
                raise _cannot_start("it decodes no JPEG there")

    @contextmanager
    def decoded(self, contents: Sequence[bytes], lane: Lane) -> Iterator[list[Borrowed | None]]:
        """Lends uint8 [height, width, 3] images to the lane's stream, with None for each that it cannot decode.

        An image is freed on its stream. So none leaves this method, or a traceback could keep it beyond the lane's end.
        """
        try:
            with self._lock:
                sources = [self._library.CodeStream(content) for content in contents]
                images = list(self._decoder.decode(sources, params=self._parameters, cuda_stream=int(lane.stream)))
        except RuntimeError as error:
            raise MachineLacks(f"nvImageCodec failed: {error}") from error
        try:
            yield [None if image is None else replace(from_interface(image), owner=None) for image in images]
            lane.synchronize()
        except BaseException:
            lane.cuda.release("cudaStreamSynchronize", lane.stream)  # queued work may still read them
            raise
        finally:
            images.clear()

    def close(self) -> None:
        self._cleanup.close()
        self._decoder = None


def _cannot_start(reason: str) -> MachineLacks:
    return MachineLacks(
        f"nvImageCodec cannot use the GPU: {reason}. PYNVIMGCODEC_VERBOSITY=2 shows why.\n"
        f"Use `decode='fast'`, or install nvJPEG with: {install_command('gpu-decode')}"
    )
