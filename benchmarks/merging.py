"""Ways of removing tokens, at one schedule and so at equal work: what the size mask and the attention are worth.

python -m benchmarks.merging --model b16 --images photos/ --schedule 0,0,0,61,0,0,64
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn import functional as F

from benchmarks.study import table
from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.network.layers import Scores, Trail
from vit_deploy.network.merging import Merge, rows
from vit_deploy.network.schedule import resolve_schedule
from vit_deploy.network.vit import Network
from vit_deploy.network.work import layer_work, stock_work
from vit_deploy.pipeline.options import input_spec, whole_numbers
from vit_deploy.pipeline.outputs import choose_outputs
from vit_deploy.reference.loading import load_checkpoint

ATTEND = Scores.forward


def drop_least_attended(merge, x, trail):
    attention = merge.weigh(x, None)[..., 0]
    attention[:, : merge.choose.first] = torch.inf
    return rows(x, attention.topk(x.shape[1] - merge.choose.count).indices), Trail()


def remember_keys(scores, packed, query, sizes):
    remember_keys.latest = scores.by_head(packed, query)[1].mean(1)
    return ATTEND(scores, packed, query, sizes)


def merge_as_the_paper(merge, x, trail):
    """Every second patch is matched to the other patch with the most similar key, and the best matches merge."""
    first, count = merge.choose.first, merge.choose.count
    sizes = torch.ones_like(x[..., :1]) if trail.sizes is None else trail.sizes
    sums = torch.cat([x * sizes, sizes], dim=2)
    keys = F.normalize(remember_keys.latest, dim=-1)
    likeness, partners = (keys[:, first + 1 :: 2] @ keys[:, first::2].transpose(1, 2)).max(-1)
    order = likeness.argsort(descending=True)
    leaving, staying = order[:, :count], order[:, count:]
    joins = F.one_hot(partners.gather(1, leaving), keys[:, first::2].shape[1]).transpose(1, 2).float()
    movable, fixed = sums[:, first + 1 :: 2], sums[:, first::2]
    sums = torch.cat([sums[:, :first], rows(movable, staying), fixed + joins @ rows(movable, leaving)], dim=1)
    return sums[..., :-1] / sums[..., -1:], Trail(sums[..., -1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="b16")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=40, help="use this many images, evenly spaced")
    parser.add_argument("--schedule", default="0,0,0,61,0,0,64")
    options = parser.parse_args()
    checkpoint = load_checkpoint(options.model)
    arch = checkpoint.model.arch
    pixels, outputs = input_spec(arch, "uint8"), choose_outputs(arch)
    schedule = resolve_schedule(arch, outputs, whole_numbers("--schedule", options.schedule, 0))
    paths = ImageSet.of(options.images).paths
    check = AccuracyCheck(
        checkpoint, pixels, outputs, ImageSet("", paths[:: max(1, len(paths) // options.limit)][: options.limit])
    )
    run = in_torch(Network(checkpoint, pixels, outputs).merged(schedule))
    ways = {
        "Merging, weighted by importance (ours)": nullcontext(),
        "Merging by similarity alone (the paper's)": patch.object(Merge, "forward", merge_as_the_paper),
        "Ours without the size mask": patch.object(
            Scores, "forward", lambda self, packed, query, _: ATTEND(self, packed, query, None)
        ),
        "Dropping the least attended": patch.object(Merge, "forward", drop_least_attended),
    }
    results = []
    for name, way in ways.items():
        with patch.object(Scores, "forward", remember_keys), way:
            cosines = 1 - check.errors(check.compare(run, name))
        results.append((name, f"{cosines.mean():.4f}", f"{cosines.min():.3f}"))
    share = sum(layer_work(arch, outputs, schedule).values()) / stock_work(arch)
    print(f"{options.model} at {share:.1%} of the original's multiply-adds, on {len(check)} images\n")
    print(table(("", "Mean cosine", "Worst"), results))


if __name__ == "__main__":
    main()
