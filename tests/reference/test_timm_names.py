"""Every timm and torchvision name that we accept, against the library's own model on the meta device."""

import pytest
import timm
import torch
import torchvision

from vit_deploy.errors import BadInput
from vit_deploy.reference import families, preprocessing
from vit_deploy.reference.families import timm_loaded as timm_family
from vit_deploy.reference.families import torchvision as torchvision_family
from vit_deploy.reference.families.timm_names import arguments_of

ACCEPTED = [name for name in timm.list_models() if arguments_of(name)]


def test_the_common_names_are_accepted():
    assert {"vit_base_patch16_224", "deit3_huge_patch14_224", "vit_so400m_patch14_siglip_384"} <= set(ACCEPTED)
    assert len(ACCEPTED) > 130


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_name_describes_the_model_that_timm_makes(name):
    with torch.device("meta"):
        model = timm.create_model(
            name, **{} if timm.models.is_model_in_modules(name, ["eva"]) else {"weight_init": "skip"}
        )
    config = {"architecture": name, "num_classes": model.num_classes, "pretrained_cfg": model.pretrained_cfg}
    description = families.describe(config)
    assert description == timm_family.describe_loaded(model)
    arch = description.architecture
    assert (arch.heads, arch.mlp_width) == (model.blocks[-1].attn.num_heads, model.blocks[-1].mlp.fc2.in_features)
    assert not description.positions or description.prefix_positions + arch.patches == model.pos_embed.shape[1]


@pytest.mark.parametrize(
    "name",
    [
        "swin_tiny_patch4_window7_224",
        "vit_relpos_small_patch16_224",
        "vit_base_patch16_rope_mixed_224",
        "vit_base_patch16_rpn_224",
        "vit_base_patch16_xp_224",
        "vit_small_patch16_18x2_224",
        "vit_tiny_r_s16_p8_224",
        "vit_dwee_patch16_reg1_gap_256",
        "eva02_enormous_patch14_clip_224",
    ],
)
def test_other_architectures_are_refused_by_name_and_loaded(name):
    with pytest.raises(BadInput, match=f"'{name}' is not supported"):
        families.describe({"architecture": name})
    with torch.device("meta"):
        model = timm.create_model(name)
    with pytest.raises(BadInput, match="is not supported"):
        timm_family.describe_loaded(model)


@pytest.mark.parametrize("name", torchvision.models.list_models(include="vit_*"))
def test_torchvision_names_describe_its_models_and_transforms(name):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    published = torchvision.models.get_model_weights(name)
    assert torchvision_family.full_name(name) == f"{name}.{published.DEFAULT.name}"
    for weights in published:
        full_name, theirs = torchvision_family.full_name(f"{name}.{weights.name}"), weights.transforms()
        arch = torchvision_family.describe(full_name, {}).architecture
        block = model.encoder.layers[0]
        assert (arch.patch_size, arch.width, arch.mlp_width) == (model.patch_size, model.hidden_dim, model.mlp_dim)
        assert (arch.depth, arch.heads, arch.norm_eps) == (len(model.encoder.layers), block.num_heads, block.ln_1.eps)
        assert arch.image_size == tuple(weights.meta["min_size"])
        ours = preprocessing.from_torchvision(torchvision_family.transform(full_name))
        assert (ours.size[0], ours.resize_to[0]) == (*theirs.crop_size, *theirs.resize_size)
        assert (ours.interpolation, [*ours.mean], [*ours.std]) == (theirs.interpolation.value, theirs.mean, theirs.std)
