"""The text tower of one of transformers' models, with texts prepared as the model was trained."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vit_deploy.sources.libraries import tokenizers
from vit_deploy.sources.source import Size, TextModule, TextTower


def text_tower(model: Any, tokenizer: Any, stored_size: Size | None) -> TextTower:
    """SigLIP and SigLIP 2 were trained on lower-case texts, padded to their full length, and with no mask."""
    limit, family = model.config.text_config.max_position_embeddings, model.config.text_config.model_type
    is_siglip, is_causal = family.startswith("siglip"), family == "clip_text_model"
    bias, pad_id = float(model.logit_bias) if hasattr(model, "logit_bias") else None, tokenizer.pad_token_id
    tokenizer.padding_side = "right"

    def encoded(texts: Sequence[str], **options: Any) -> Any:
        return tokenizer([text.lower() if is_siglip else text for text in texts], **options)

    def inputs(texts: Sequence[str]) -> Any:
        padding = {"padding": "max_length", "return_attention_mask": False} if is_siglip else {"padding": True}
        return encoded(texts, return_tensors="pt", truncation=True, max_length=limit, **padding)

    def features(model: Any, **inputs: Tensor) -> Tensor:
        result = model.get_text_features(**inputs)
        return result if isinstance(result, Tensor) else result.pooler_output

    def from_ids(model: Any, ids: Tensor) -> Tensor:
        mask = {} if is_siglip or is_causal else {"attention_mask": (ids != pad_id).long()}
        return features(model, input_ids=ids, **mask)

    def portable() -> tokenizers.Portable:
        converted, cleaning = tokenizers.from_transformers(tokenizer, limit, fixed_length=is_siglip)
        return converted, ("lower", *cleaning) if is_siglip else cleaning

    def logits(texts: Sequence[str], pixel_values: Tensor) -> Tensor:
        resizing = {"interpolate_pos_encoding": True} if pixel_values.shape[2:] != stored_size else {}
        result = model(**inputs(texts), pixel_values=pixel_values, **resizing).logits_per_image
        adds_bias = model.config.model_type.startswith("siglip")  # CLIP's own class knows none
        return result + (0 if adds_bias or bias is None else bias)

    return TextTower(
        tokenize=lambda texts: inputs(texts)["input_ids"],
        is_too_long=lambda texts: [len(ids) > limit for ids in encoded(texts)["input_ids"]],
        embed=lambda texts: features(model, **inputs(texts)),
        module=TextModule(model, from_ids),
        portable_tokenizer=portable,
        max_tokens=limit,
        logits=logits,
        scale=float(model.logit_scale.exp()),
        bias=bias,
    )
