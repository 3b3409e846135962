"""Tiny models with a text tower, one for each kind of tokenizer."""

import functools
import io
import json

import open_clip
import pytest
import sentencepiece
import transformers as hf
from tokenizers import Tokenizer, models, normalizers, trainers

import vit_deploy
from tests.reference.tiny import FAMILIES, randomise
from vit_deploy.artefact.text import TEXTS

LIMIT = 32
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
CORPUS = [
    *map(str.lower, TEXTS),
    "the quick brown fox jumps over a lazy dog",
    "naïve café über 0123456789 猫 犬 고양이 사진",
] * 4


def clip_tokenizer(folder):
    theirs = open_clip.SimpleTokenizer()
    vocabulary = {key.replace("<start_of_text>", "<|startoftext|>"): index for key, index in theirs.encoder.items()}
    vocabulary["<|endoftext|>"] = vocabulary.pop("<end_of_text>")
    return hf.CLIPTokenizer(vocab=vocabulary, merges=list(theirs.bpe_ranks))


def siglip_tokenizer(folder):
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=90, **ids)
    (folder / "trained.model").write_bytes(model.getvalue())
    return hf.SiglipTokenizer(str(folder / "trained.model"), model_input_names=["input_ids"])


def gemma_tokenizer(folder):
    """SigLIP 2's, which does not lower the case by itself."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=350, special_tokens=special))
    trained = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in trained["merges"]]
    return hf.GemmaTokenizer(vocab=trained["vocab"], merges=merges, add_bos_token=False, add_eos_token=True)


def with_text(kind, folder):
    """Returns the source's model, and its own way from texts to ids and from ids to embeddings."""
    if kind == "open_clip":
        model = FAMILIES["open_clip"](folder, text_cfg={"width": 16, "heads": 2, "layers": 1, "context_length": LIMIT})
        tokenize = open_clip.get_tokenizer(f"local-dir:{folder}")
        return model, tokenize, model.model.encode_text
    source, is_clip = FAMILIES["clip" if kind == "clip" else "siglip"](folder), kind == "clip"
    tokenizer = {"clip": clip_tokenizer, "siglip": siglip_tokenizer, "siglip2": gemma_tokenizer}[kind](folder)
    config = source.model.config
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": LIMIT, "eos_token_id": tokenizer.eos_token_id}
    config.text_config = type(config.text_config)(**SHAPE, **settings, bos_token_id=0)
    model = randomise(type(source.model)(config))
    model.logit_scale.data.fill_(2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def tokenize(texts):
        options = {"padding": True if is_clip else "max_length", "padding_side": "right", "max_length": LIMIT}
        texts = [text.lower() if kind == "siglip2" else text for text in texts]
        return tokenizer(texts, truncation=True, return_tensors="pt", **options).input_ids

    return source, tokenize, lambda ids: model.get_text_features(ids).pooler_output


@pytest.fixture(scope="session")
def searchable(tmp_path_factory):
    """A kind's export with its text tower, and what `with_text` returns. Tests must not change the files."""

    @functools.cache
    def export(kind):
        folder = tmp_path_factory.mktemp(kind)
        source, *rest = with_text(kind, folder)
        graph = vit_deploy.export(**source.load_args, out=folder / "out/vit", target="cpu", text=True, max_batch=4).onnx
        return graph, source, *rest

    return export
