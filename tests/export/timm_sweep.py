"""Exports one small random model of each of timm's transformer families: `python -m tests.export.timm_sweep [NAME...]`.

Each must end in an export that matches timm, or in one of our own errors. It takes too long for CI.
"""

import sys
import tempfile
from collections import Counter

import numpy as np
import timm
import torch
from PIL import Image

import vit_deploy
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.photos import PHOTOS

TWO, FOUR = {"depth": 2}, {"depths": (1, 1, 1, 1)}
MODELS = {
    "beit_base_patch16_224": TWO,
    "cait_xxs24_224": TWO,
    "coat_lite_tiny": {"serial_depths": [1, 1, 1, 1]},
    "convit_tiny": TWO | {"local_up_to_layer": 1},
    "crossvit_tiny_240": {"depth": [[1, 1, 0]]},
    "davit_tiny": FOUR,
    "deit3_small_patch16_224": TWO,
    "edgenext_xx_small": {},
    "efficientformer_l1": FOUR,
    "efficientformerv2_s0": {"depths": (1, 1, 2, 2)},
    "efficientvit_b0": FOUR,
    "efficientvit_m0": {"depth": [1, 1, 1]},
    "eva02_tiny_patch14_224": TWO | {"num_classes": 10},  # it has no head by default
    "fastvit_sa12": {"layers": (1, 1, 1, 1)},
    "gcvit_xxtiny": {},
    "hiera_tiny_224": {"stages": (1, 1, 1, 1)},
    "levit_128s": {"depth": (1, 1, 1)},
    "maxvit_pico_rw_256": {"depths": (1, 1, 1, 1)},
    "mobilevitv2_050": {},
    "mvitv2_tiny": {},
    "nest_tiny": {},
    "nextvit_small": {"depths": (1, 1, 5, 1)},
    "pit_ti_224": {"depth": [1, 1, 1]},
    "poolformer_s12": {},
    "pvt_v2_b0": FOUR,
    "swin_tiny_patch4_window7_224": {"depths": (2, 1, 1, 1)},
    "swinv2_tiny_window8_256": {"depths": (2, 1, 1, 1)},
    "tiny_vit_5m_224": {"depths": [1, 1, 1, 1]},
    "tnt_s_patch16_224": TWO,
    "twins_svt_small": {"depths": [2, 1, 1, 1]},
    "visformer_tiny": {"depth": (1, 1, 1)},
    "vit_relpos_small_patch16_224": TWO,
    "vit_tiny_r_s16_p8_224": TWO,
    "volo_d1_224": {},
    "xcit_nano_12_p16_224": TWO,
}


@torch.no_grad()
def outcome(name, folder):
    torch.manual_seed(0)
    model = timm.create_model(name, **MODELS[name])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.open(photo).convert("RGB")) for photo in PHOTOS])
    # Fresh weights are often zero, and fresh batch norms know no scale. Either would hide the image.
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    for layer in model.modules():
        layer.momentum = 1.0
    model(pixels)
    try:
        graph = vit_deploy.export(model.eval(), f"{folder}/vit", target="cpu", max_batch=2).onnx
    except vit_deploy.VitDeployError as error:
        return "refused", str(error)
    with vit_deploy.load(graph) as ours:
        error = np.max(relative_errors(ours.run(ours.preprocess(PHOTOS))["logits"], model(pixels).numpy()))
    return "right" if error < 1e-3 else "WRONG", f"a relative error of {error:.1g}"


if __name__ == "__main__":
    counts = Counter()
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, detail = outcome(name, folder)
            except Exception as error:
                verdict, detail = "CRASHED", repr(error)
        counts[verdict] += 1
        print(f"{name}: {verdict}, {detail}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["CRASHED"]))
