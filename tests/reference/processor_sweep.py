"""Gives every image processor that transformers has to the reader, with its default settings.

    python -m tests.reference.processor_sweep [NAME ...]

Each must be refused, or be reproduced on 50 random sizes that the reader has not seen. It exits with 1 otherwise.
"""

import random
import sys
from collections import Counter

import transformers
from PIL import Image

from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS
from vit_deploy.sources.blame import quietly, summary
from vit_deploy.sources.transforms.reading import read_transform
from vit_deploy.sources.transforms.transform import Transform

SIZES = 50


def processors():
    """The Pillow one of each model, or its only one."""
    names = {name for name in dir(transformers) if name.endswith(("ImageProcessor", "ImageProcessorPil"))}
    return sorted(name for name in names if f"{name}Pil" not in names and not name.startswith(("Auto", "Base")))


def outcome(name):
    try:
        with quietly():
            transform = Transform.of(getattr(transformers, name)(), name)
    except Exception as error:
        return "not made by transformers", summary(error)
    try:
        reading = read_transform(transform)
    except BadInput as error:
        return "refused", str(error).partition("\n")[0]
    chance = random.Random(name)
    for _ in range(SIZES):
        size = chance.randint(24, 900), chance.randint(24, 900)
        image = Image.open(chance.choice(PHOTOS)).convert("RGB").resize(size)
        try:
            with quietly():
                values = transform(image)
        except ValueError:  # the processor itself refuses this size
            continue
        difference = reading.difference(image, values)
        if not difference.is_rounding(exact=reading.exact):
            return "MISREAD", f"at {size}, the pixels differ {difference}"
    return "varies its size" if reading.varies else "reproduced", f"exact={reading.exact}, {reading.preprocessing}"


if __name__ == "__main__":
    counts = Counter()
    for name in sys.argv[1:] or processors():
        verdict, detail = outcome(name)
        counts[verdict] += 1
        print(f"{name}: {verdict}: {detail}", flush=True)
    print(dict(counts))
    sys.exit(counts["MISREAD"] > 0)
