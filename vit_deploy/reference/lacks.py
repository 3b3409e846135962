"""What it is that an unsupported model has and our ViT lacks, by its name or by its tensors."""

import re
from collections.abc import Iterable

_BY_NAME = {
    r"rope_mixed|pixtral|qwen|mlcd|vjepa|sapiens": "another kind of rotary positions",
    r"enormous|_rpn_": "norms after its attention and MLP",
    r"swin|hiera|sam|vitdet|maxvit|davit": "attention within windows",
    r"beit(?!3)|data2vec|relpos|flava": "a relative position bias",
    r"siglip2|naflex": "a number of patches that varies with the image (NaFlex)",
    r"hybrid|_r\d+_|vit_.*resnet|mobilevit|levit|cvt|pvt|segformer|fastvit|tiny_vit|xcit": "convolutional stages",
    r"resnet|convnext|efficientnet|mobilenet|regnet|^bit|vgg|densenet": "convolutions in place of attention",
    r"parallel|18x2|_xp_": "parallel blocks",
    r"vit_mae|videomae": "patches that are shuffled and masked in its forward pass",
    r"timesformer|vivit": "attention across video frames",
}
_BY_TENSOR = {
    r"[qk]_?norm": "QK norms, where the config has none",
    r"rope|rotary": "rotary positions, where the config has none",
    r"relative_position|rel_pos": "a relative position bias",
    r"(^|\.)pre_logits\.": "a pre-logits layer",
    r"(^|\.)(ls[12]|layer_scale|gamma_[12]|lambda)": "layer scales, where the config has none",
    r"reg(ister)?_token": "register tokens, where the config has none",
}


def by_name(name: str) -> str | None:
    return next((lack for pattern, lack in _BY_NAME.items() if re.search(pattern, name)), None)


def by_tensors(keys: Iterable[str]) -> str | None:
    return next((lack for key in keys for pattern, lack in _BY_TENSOR.items() if re.search(pattern, key)), None)
