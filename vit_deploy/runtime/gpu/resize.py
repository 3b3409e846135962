"""Resizing, cropping and padding on the GPU, in Pillow's own arithmetic: three launches for any mix of sizes."""

import math
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int, c_longlong
from dataclasses import dataclass, replace

from vit_deploy.artefact.spec import Preprocessing, TensorSpec
from vit_deploy.images.decode import Transposition
from vit_deploy.images.resize import STEPS, axes, leading_padding, rows_go_first
from vit_deploy.runtime.gpu.kernels import BLOCK, Kernels
from vit_deploy.runtime.gpu.lanes import Buffer, Lane

# As in resize.cu: the filters in their order, with each one's radius, and a pass's fields.
_RADII = {"nearest": 0.5, "box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0, "linear": 1.0}
_PASS = TensorSpec("passes", "int64", (21,))


@dataclass(frozen=True)
class Frame:
    """An 8-bit image on the GPU. Strides alone turn it, reverse its channels, or repeat a grey one."""

    address: int  # of the first pixel's red
    size: tuple[int, int]  # height, width
    strides: tuple[int, int]
    channel_stride: int
    alpha: int  # from red to alpha; 0 if there is none
    owner: object

    @classmethod
    def of(cls, address: int, shape: Sequence[int], strides: Sequence[int], owner: object, *, bgr: bool) -> "Frame":
        channels = shape[2] if len(shape) > 2 else 1
        step = strides[2] if channels > 1 else 0
        red = 2 * step if bgr else 0
        alpha = 3 * step - red if channels == 4 else 0
        return cls(address + red, (shape[0], shape[1]), (strides[0], strides[1]), -step if bgr else step, alpha, owner)

    def turned(self, turn: Transposition) -> "Frame":
        *reverse, swap = STEPS[turn]
        (height, width), (down, across), address = self.size, self.strides, self.address
        if reverse[0]:
            address, down = address + (height - 1) * down, -down
        if reverse[1]:
            address, across = address + (width - 1) * across, -across
        if swap:
            return replace(self, address=address, size=(width, height), strides=(across, down))
        return replace(self, address=address, strides=(down, across))


class Resizer:
    def __init__(self, input: TensorSpec, compute_capability: str) -> None:
        self._floats = input.dtype != "uint8"
        self._passes: dict[Lane, Buffer] = {}
        self._kernels = Kernels("resize.cu", ("weigh", "find_alpha", "blend"), compute_capability)

    def enqueue(self, lane: Lane, frames: dict[int, Frame], preprocessing: Preprocessing) -> None:
        """Write each frame to that row of the lane's input. The stream must have finished the last such call."""
        if lane not in self._passes:
            self._passes[lane] = Buffer(lane, _PASS, 2 * len(lane.input.host), math.prod(_PASS.shape))
        passes, count = self._passes[lane], len(frames)
        table, used = passes.host[: 2 * count], 0
        for index, (row, frame) in enumerate(frames.items()):
            target = lane.input.device + row * lane.input.row_bytes
            table[index], table[count + index], used = self._two_passes(frame, target, used, preprocessing)
        scratch = lane.scratch(used)  # they count from 0 so far
        table[:count, 5] += scratch  # the first passes' targets
        table[count:, 0] += scratch  # the second passes' sources
        table[:, 14] += scratch  # the weights
        lane.copy(passes.device, passes.pinned, table.nbytes)

        height, width = preprocessing.size
        kind = c_int(list(_RADII).index(preprocessing.interpolation))
        blocks = math.ceil(max(height, width) / BLOCK), 2 * count
        self._kernels.launch(
            "weigh", blocks, lane.stream, c_longlong(passes.device), kind, c_double(_RADII[preprocessing.interpolation])
        )
        scaling = [c_float(value) for value in (*preprocessing.mean, *preprocessing.std)]
        blocks = math.ceil(height * width / BLOCK), count
        for index, frame in enumerate(frames.values()):
            if frame.alpha and preprocessing.background:
                where = (
                    passes.device + index * passes.row_bytes,
                    frame.address,
                    frame.alpha,
                    *frame.size,
                    *frame.strides,
                )
                self._kernels.launch("find_alpha", (blocks[0], 1), lane.stream, *map(c_longlong, where))
        for start, floats in ((0, False), (count, self._floats)):
            address = c_longlong(passes.device + start * passes.row_bytes)
            self._kernels.launch("blend", blocks, lane.stream, address, c_int(floats), *scaling)

    def close(self) -> None:
        self._passes.clear()
        self._kernels.close()

    def _two_passes(
        self, frame: Frame, target: int, used: int, preprocessing: Preprocessing
    ) -> tuple[list[int], list[int], int]:
        """Also returns how much scratch memory is taken after them."""
        height, width = preprocessing.size
        row_strides = (4 * width, 4, 4 * height * width) if self._floats else (3 * width, 3, 1)
        fill, background = bytes(preprocessing.fill), bytes(preprocessing.background or ())
        colours = int.from_bytes(fill, "little"), int.from_bytes(background, "little")
        both = axes(*frame.size, preprocessing)
        one, two = (0, 1) if rows_go_first(*both) else (1, 0)
        leads = [leading_padding(frame.size[axis], both[axis].length, preprocessing) for axis in (0, 1)]
        first, last = both[two].source_span()[:2]  # the first pass makes only the lines that the second reads
        first, last = max(first, leads[two]), min(last, leads[two] + frame.size[two])
        lines, kept = max(last - first, 0), both[one].kept
        step, line = (3 * lines, 3) if one == 0 else (3, 3 * kept)  # it lies as the image does
        tables, middle = [], used
        used += -(-3 * lines * kept // 4) * 4
        for axis in (both[one], both[two]):
            row = 4 * (2 + 2 * math.ceil(_RADII[preprocessing.interpolation] * max(axis.length / axis.resized, 1)) + 1)
            tables.append((used, row))
            used += axis.kept * row
        origin = frame.address + (first - leads[two]) * frame.strides[two] - leads[one] * frame.strides[one]
        source = origin, frame.strides[one], frame.strides[two], frame.channel_stride
        strides = row_strides[two], row_strides[one], row_strides[2]
        first_pass = [*source, 0, middle, step, line, 1, *both[one], lines, *tables[0]]
        first_pass += [leads[one], leads[one] + frame.size[one], *colours, preprocessing.grey]
        second_pass = [middle - first * line, line, step, 1, 0, target, *strides, *both[two], kept, *tables[1]]
        second_pass += [first, last, *colours, False]
        return first_pass, second_pass, used
