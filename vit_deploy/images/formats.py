"""The file formats that are read, recognised by content and never by name."""

import io
import re
import struct
import zlib
from contextlib import suppress
from pkgutil import resolve_name
from typing import IO

from PIL import Image
from PIL.PngImagePlugin import MAX_TEXT_CHUNK

JPEG_START = b"\xff\xd8\xff"
ARRAY_START = b"\x93NUMPY"

_TIFF_START = rb"(II|MM)([*+]\x00|\x00[*+])"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_SIGNATURE_BYTES = 64
# A closed list: some of Pillow's other readers match almost any file, and one runs Ghostscript. The readers are called
# directly because `Image.open` warns about a 108-megapixel photograph, and only a process-wide setting stops that.
_READERS = {
    JPEG_START: "PIL.JpegImagePlugin:JpegImageFile",
    _PNG_START: "PIL.PngImagePlugin:PngImageFile",
    rb"RIFF.{4}WEBP": "PIL.WebPImagePlugin:WebPImageFile",
    _TIFF_START: "PIL.TiffImagePlugin:TiffImageFile",
    rb"GIF8[79]a": "PIL.GifImagePlugin:GifImageFile",
    rb".{4}ftyp(.{4})*?(hei[cxms]|hev[cx])": "pillow_heif:HeifImageFile",  # any brand, since AVIF may share the first
    rb".{4}ftyp(avi[fs]|mif1|msf1)": "PIL.AvifImagePlugin:AvifImageFile",
    rb"BM.{12}.\x00{3}": "PIL.BmpImagePlugin:BmpImageFile",
    rb"P[1-6f]\s+(#|\d+\s+[\d#])": "PIL.PpmImagePlugin:PpmImageFile",
}
_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in ("jpg jpeg jpe jfif mpo", "png apng", "webp tif tiff bmp gif avif", "heic heif hif", "ppm pgm pbm")
    for suffix in suffixes.split()
)


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _SUFFIXES


def is_tiff(start: bytes) -> bool:
    return re.match(_TIFF_START, start) is not None


def starts_as_image(file: IO[bytes]) -> bool:
    return _reader_for(file.read(_SIGNATURE_BYTES)) is not None


def open_header(file: IO[bytes]) -> Image.Image:
    """Opens an image without decoding it, and leaves the limit on its size to the caller."""
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    if not signature:
        raise ValueError("it is empty")
    if not (name := _reader_for(signature)):
        raise ValueError("it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF, HEIC or PPM image")
    try:
        reader = resolve_name(name)
    except ImportError as error:
        raise ValueError(
            "it is a HEIC image, which needs a plug-in. Install it with: pip install pillow-heif"
        ) from error
    return reader(_without_large_metadata(file) if signature.startswith(_PNG_START) else file)


def _reader_for(signature: bytes) -> str | None:
    return next((reader for start, reader in _READERS.items() if re.match(start, signature, re.DOTALL)), None)


def _without_large_metadata(png: IO[bytes]) -> IO[bytes]:
    """Pillow refuses a PNG whose colour profile or text unpacks to over a megabyte, as scanners' and editors' do."""
    unwanted, position = [], len(_PNG_START)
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
    rest = chunk.partition(b"\0")[2]  # after the keyword
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    with suppress(zlib.error):  # it is not compressed
        return len(zlib.decompressobj().decompress(packed, MAX_TEXT_CHUNK)) >= MAX_TEXT_CHUNK
    return False
