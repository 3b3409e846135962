"""The file formats that are read, recognised by content and never by name."""

import functools
import io
import struct
import zlib
from contextlib import suppress
from typing import IO

from PIL import Image

# A closed list: some of Pillow's other readers match almost any file, and one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
_SHORT_SIGNATURES = ("BMP", "PPM")  # two letters, with which a text file may start too
_SIGNATURE_BYTES = 64
_PNG_SIGNATURE_BYTES = 8
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")

JPEG_START = b"\xff\xd8\xff"
SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in ("jpg jpeg jpe jfif mpo", "png apng", "webp tif tiff bmp gif avif", "heic heif hif", "ppm pgm pbm")
    for suffix in suffixes.split()
)


def open_header(file: IO[bytes]) -> Image.Image:
    """Like `Image.open`, but leaves the size limit to the caller: Pillow's own warns about a 108-megapixel photo."""
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    name = _format_of(signature)
    if name in Image.OPEN:
        return Image.OPEN[name][0](_without_large_metadata(file) if name == "PNG" else file, "")
    if name == "HEIF":
        raise ValueError("it is a HEIC image, which needs a plug-in. Install it with: pip install pillow-heif")
    if not signature:
        raise ValueError("it is empty")
    raise ValueError("it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF, HEIC or PPM image")


def _without_large_metadata(png: IO[bytes]) -> IO[bytes]:
    """Pillow refuses a PNG whose colour profile or text unpacks to over a megabyte, as scanners' and editors' do."""
    unwanted, position = [], _PNG_SIGNATURE_BYTES
    while png.seek(position) and len(header := png.read(8)) == 8 and header[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", header)
        if kind == b"iCCP" or (kind in (b"zTXt", b"iTXt") and _unpacks_large(kind, png.read(length))):
            unwanted.append(slice(position, position + length + 12))
        position += length + 12
    png.seek(0)
    if not unwanted:
        return png
    content = bytearray(png.read())
    for chunk in reversed(unwanted):
        del content[chunk]
    return io.BytesIO(content)


def _unpacks_large(kind: bytes, chunk: bytes) -> bool:
    from PIL.PngImagePlugin import MAX_TEXT_CHUNK

    rest = chunk.partition(b"\0")[2]  # after the keyword
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    with suppress(zlib.error):  # it is not compressed
        return len(zlib.decompressobj().decompress(packed, MAX_TEXT_CHUNK)) >= MAX_TEXT_CHUNK
    return False


def holds_image(path: str) -> bool:
    """Whether a file starts as an image does. One that cannot be opened counts, so that reading it says why."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            name = _format_of(file.read(_SIGNATURE_BYTES))
            if name not in _SHORT_SIGNATURES:
                return name is not None
            with suppress(Exception):
                file.seek(0)
                return open_header(file) is not None
            return False
    except OSError:
        return True


def _format_of(signature: bytes) -> str | None:
    Image.preinit()
    if _is_heic(signature):
        _load_rarer_readers()
        return "HEIF"
    if name := _match(signature):
        return name
    _load_rarer_readers()
    return _match(signature)


def _is_heic(signature: bytes) -> bool:
    """HEIC and AVIF share a container, whose first brand may be one that both use; the brands after it then decide."""
    box = signature[: int.from_bytes(signature[:4], "big")]
    return box[4:8] == b"ftyp" and any(box[start : start + 4] in _HEIC_BRANDS for start in range(8, len(box), 4))


def _match(signature: bytes) -> str | None:
    for name in _FORMATS:
        accepts = Image.OPEN.get(name, (None, None))[1]
        # A string is Pillow's way to say that it knows the format but was built without it.
        if accepts and (verdict := accepts(signature)) and not isinstance(verdict, str):
            return name
    return None


@functools.cache
def _load_rarer_readers() -> None:
    Image.init()
    if "HEIF" not in Image.OPEN:
        with suppress(ImportError):
            import pillow_heif

            pillow_heif.register_heif_opener()
