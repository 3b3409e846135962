"""Images a second from file to answer, and which half sets that rate."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from vit_deploy.images.sizes import Size
from vit_deploy.measure import timing
from vit_deploy.measure.results import FromFiles
from vit_deploy.runtime.model import Model

_ROUNDS = 3
_LEAST_BATCHES = 2  # in a run, so that decoding and the engine overlap
_MOST_IMAGES = 1024  # decoding alone holds them all


def from_files(model: Model, files: Sequence[Path], image_size: Size | None = None) -> FromFiles:
    size, queue = model.calls.batch_size, cycle(files)
    preprocess = partial(model.preprocess, size=image_size)
    batch = preprocess(list(islice(queue, size)))
    batch_ms = timing.wall_ms(lambda: model.run(preprocess(list(islice(queue, size)))))()
    # Long enough that filling and emptying the pipeline count for little.
    count = size * max(_LEAST_BATCHES, min(int(1000 * timing.SECONDS / _ROUNDS / batch_ms), _MOST_IMAGES // size))
    contenders = {
        "both": timing.wall_ms(lambda: deque(model.stream(islice(queue, count), size=image_size), maxlen=0)),
        "decoding": timing.wall_ms(lambda: preprocess(list(islice(queue, count)))),
        "engine": timing.wall_ms(lambda: model.run(batch)),
    }
    timings = timing.time_in_turns(contenders, "Timing from file to answer", seconds=0, rounds=_ROUNDS)
    seconds = {name: fmean(timings.runs(name)) / 1000 for name in contenders}
    decoding, engine = count / seconds["decoding"], size / seconds["engine"]
    return FromFiles(
        decode=model.calls.preprocessor.decode,
        threads=model.calls.preprocessor.threads,
        batch=size,
        images_per_second=count / seconds["both"],
        decoding_images_per_second=decoding,
        engine_images_per_second=engine,
        limit="decoding" if decoding < engine else "engine",
    )
