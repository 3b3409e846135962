"""Each library's tokenizer in the form of the `tokenizers` library, which needs no PyTorch. Exports check the ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from vit_deploy.artefact.text import Cleaning
from vit_deploy.errors import BadInput

Portable = tuple[Tokenizer, tuple[Cleaning, ...]]


def from_transformers(theirs: Any, limit: int, *, fixed_length: bool) -> Portable:
    cleaning: tuple[Cleaning, ...] = ()
    if hasattr(theirs, "backend_tokenizer"):
        tokenizer = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    elif hasattr(theirs, "canonicalize_text"):  # SigLIP's, which runs SentencePiece itself
        tokenizer, cleaning = _from_sentencepiece(theirs), ("punctuation", "whitespace")
    else:
        raise BadInput(f"{type(theirs).__name__} has no form that the tokenizers library runs.\nLeave `text` out.")
    return _padded(tokenizer, theirs.pad_token_id or 0, limit, fixed_length), cleaning


def from_byte_pairs(
    vocabulary: Mapping[str, int], merges: Sequence[tuple[str, str]], pattern: str, ends: Sequence[int], limit: int
) -> Tokenizer:
    """For open_clip's own tokenizer. `pattern` matches a word, and `ends` are the ids of the first and last tokens."""
    tokenizer = Tokenizer(models.BPE(dict(vocabulary), list(merges), end_of_word_suffix="</w>"))
    words = pre_tokenizers.Split(Regex(f"(?i){pattern}"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    first, last = map(tokenizer.id_to_token, ends)
    tokenizer.add_special_tokens([first, last])
    special = list(zip((first, last), ends, strict=True))
    tokenizer.post_processor = processors.TemplateProcessing(single=[first, "$A", last], special_tokens=special)
    return _padded(tokenizer, 0, limit, fixed_length=True)


def _from_sentencepiece(theirs: Any) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    message = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
    proto = message.FromString(theirs.sp_model.serialized_model_proto())
    pieces, trained = [(each.piece, each.score) for each in proto.pieces], proto.trainer_spec
    tokenizer = Tokenizer(models.Unigram(pieces, trained.unk_id, trained.byte_fallback))
    table = proto.normalizer_spec.precompiled_charsmap
    steps: list[Any] = [normalizers.Precompiled(table)] if table else []
    if "nfkc" in proto.normalizer_spec.name:  # Precompiled looks at too few bytes to join a Korean syllable's letters
        steps.append(normalizers.NFC())
    spaces = [normalizers.Replace(Regex("[ ▁]+"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    tokenizer.normalizer = normalizers.Sequence([*steps, *spaces])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = [(theirs.eos_token, theirs.eos_token_id)]
    tokenizer.post_processor = processors.TemplateProcessing(single=["$A", theirs.eos_token], special_tokens=special)
    return tokenizer


def _padded(tokenizer: Tokenizer, pad_id: int, limit: int, fixed_length: bool) -> Tokenizer:
    tokenizer.enable_truncation(limit)
    tokenizer.enable_padding(
        pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id), length=limit if fixed_length else None
    )
    return tokenizer
