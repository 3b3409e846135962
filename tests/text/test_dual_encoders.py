"""A dual encoder may pair any two towers. Each side follows its own tower, as its library does."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import vit_deploy
from tests.reference.tiny import randomise
from tests.text.conftest import SHAPE
from vit_deploy.photos import PHOTOS

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "in", "China", "china", "cup", "wall"]


@pytest.mark.parametrize("tower", [hf.SiglipVisionConfig, hf.ViTConfig])
@pytest.mark.slow
@torch.no_grad()
def test_a_cased_bert_beside_any_image_tower(tower, tmp_path):
    vision, text = tower(**SHAPE, image_size=32, patch_size=8), hf.BertConfig(**SHAPE, vocab_size=len(WORDS))
    config = hf.VisionTextDualEncoderConfig.from_vision_text_configs(vision, text, projection_dim=16)
    source = randomise(hf.VisionTextDualEncoderModel(config))
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, do_lower_case=False)
    processor = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    for part in (source, tokenizer, processor):
        part.save_pretrained(tmp_path / "source")
    graph = vit_deploy.export(tmp_path / "source", tmp_path / "vit", target="cpu", text=True, max_batch=2).onnx
    texts, image = ["a wall in China", "china cup"], Image.open(PHOTOS[0]).convert("RGB")
    with vit_deploy.load(graph) as model:
        expected = source.get_text_features(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output
        np.testing.assert_allclose(model.embed_text(texts), expected, atol=1e-4)
        expected = source.get_image_features(**processor(image, return_tensors="pt")).pooler_output
        np.testing.assert_allclose(model.run(model.preprocess(image))["embedding"], expected, atol=1e-4)
