"""The text tower, from strings to embeddings, against its source library."""

import asyncio
import json
import random
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import vit_deploy
from tests.artefacts import write_artefact
from tests.export.helpers import needs_rtx
from tests.text.conftest import with_text
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import text
from vit_deploy.sources.libraries import tokenizers

KINDS = ["clip", "siglip", "siglip2", "open_clip"]
QUERIES = ["A Dog, running!", "naïve CAFÉ", "犬 🐕", "", "the quick brown fox"]
# Latin with its accents and combining marks, Greek, Cyrillic, Arabic, spaces, kana, Han, full-width forms and emoji.
BLOCKS = [(0x20, 0x7F)] * 6 + [(0x9, 0xB), (0xA0, 0x180), (0x300, 0x310), (0x391, 0x3CA), (0x410, 0x450)]
BLOCKS += [(0x627, 0x64B), (0x2000, 0x2030), (0x3041, 0x3097), (0x4E00, 0x9FA5), (0xFF01, 0xFF5F), (0x1F300, 0x1F650)]


def random_texts(count, seed=0):
    chance = random.Random(seed)

    def word():
        block = chance.choice(BLOCKS)
        return "".join(chr(chance.randrange(*block)) for _ in range(chance.randint(1, 4)))

    return [chance.choice(["", " "]).join(word() for _ in range(chance.randint(1, 4))) for _ in range(count)]


@pytest.mark.slow(after=1)
@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_texts_get_the_librarys_ids_and_embeddings(searchable, kind):
    graph, _, tokenize, encode = searchable(kind)
    with vit_deploy.load(graph) as model:
        for each in random_texts(400):
            assert model.text.token_ids([each]).tolist() == tokenize([each]).tolist(), ascii(each)
        expected = encode(tokenize(QUERIES)).numpy()
        np.testing.assert_allclose(model.embed_text(QUERIES), expected, atol=1e-4)
        np.testing.assert_allclose(asyncio.run(model.aembed_text(QUERIES[0])), expected[:1], atol=1e-4)
        np.testing.assert_allclose(np.linalg.norm(model.embed_text(QUERIES, normalize=True), axis=1), 1, atol=1e-5)
        assert model.embed_text([]).shape == (0, expected.shape[1])
    assert torch.pdist(torch.tensor(expected)).min() > 0.01


@pytest.mark.parametrize("kind", ["clip", "siglip2"])
@pytest.mark.slow(after=1)
def test_labels_at_run_time_score_as_a_zero_shot_head_does(searchable, kind):
    from tests.export.test_zero_shot import our_logits
    from vit_deploy.artefact.metrics import scores_of
    from vit_deploy.reference.loading import load_checkpoint

    (graph, source, *_), labels, templates = searchable(kind), ["Cat", "rocket", "fox"], ["a {}", "the {}"]
    checkpoint = load_checkpoint(**source.load_args, zero_shot=labels, templates=templates)
    pixels = torch.stack([source.preprocess(Image.open(path).convert("RGB")) for path in PHOTOS])
    expected = scores_of(our_logits(checkpoint, pixels), checkpoint.model.arch.scoring)
    with vit_deploy.load(graph) as model:
        ranked = model.classify(PHOTOS, labels=labels, template=templates)
        assert (
            asyncio.run(model.aclassify(PHOTOS[0], labels=labels, template=templates))[0][0].label == ranked[0][0].label
        )
    np.testing.assert_allclose(
        [[p.score for p in sorted(row, key=lambda p: p.index)] for row in ranked], expected, atol=1e-4
    )


def test_the_tower_loads_on_first_use_and_labels_are_embedded_once_in_a_bounded_cache(searchable, monkeypatch):
    opened, embedded, session, embed = [], [], text.ort.session, text.TextEncoder.embed
    with vit_deploy.load(searchable("siglip")[0]) as model:
        monkeypatch.setattr(text.ort, "session", lambda *args, **more: opened.append(1) or session(*args, **more))
        monkeypatch.setattr(text.TextEncoder, "embed", lambda *args: embedded.append(args[1][0][-2]) or embed(*args))
        monkeypatch.setattr(text, "MAX_PROMPTS", 4)
        model.embed(PHOTOS[0])
        assert not opened
        for labels in ("ab", "ab", "cd", "ab", "ef", "ab", "cd"):
            model.classify(PHOTOS[0], labels=list(labels))
    assert (opened, "".join(embedded)) == ([1], "acec")
    with pytest.raises(BadInput, match="closed"):
        model.embed_text("cat")


@torch.no_grad()
def test_bad_texts_are_refused_and_a_long_one_is_cut_only_if_asked(searchable, tmp_path):
    graph, _, tokenize, encode = searchable("clip")
    with vit_deploy.load(graph) as model:
        long = "cat " * 31
        np.testing.assert_allclose(model.embed_text(long, truncate=True), encode(tokenize([long])), atol=1e-4)
        assert model.embed_text("cat " * 30).shape == (1, 24)
        for call, message in (
            (lambda: model.embed_text(["cat", long]), "reads 32 tokens, and this is longer: 'cat cat"),
            (lambda: model.embed_text(["cat", b"dog"]), "Text 1 is a bytes"),
            (lambda: model.embed_text("\ud800"), "not valid Unicode"),
            (lambda: model.classify(PHOTOS[0]), "Pass the labels"),
            (lambda: model.classify(PHOTOS[0], labels="cat"), "a list of texts"),
            (lambda: model.classify(PHOTOS[0], labels=["cat"]), "two or more"),
            (lambda: model.classify(PHOTOS[0], labels=["cat", "dog", ""]), "Label 2 .* is blank"),
            (lambda: model.classify(PHOTOS[0], labels=[" \u200b", "dog"]), "Label 0 .* is blank"),
            (lambda: model.classify(PHOTOS[0], labels=["a", "b"], template="a photo"), "has no {}"),
        ):
            with pytest.raises(BadInput, match=message):
                call()
    with vit_deploy.load(write_artefact(tmp_path)) as model, pytest.raises(BadInput, match=r"export --model .* --text"):
        model.embed_text("cat")


def test_only_one_batch_of_texts_is_held_as_tokens(searchable, monkeypatch):
    class Batch(list):
        pass

    def counting(*arguments, **options):
        most.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref(batch := Batch(encode(*arguments, **options))))
        return batch

    batches, most, encode = [], [], text.TextEncoder._encode
    with vit_deploy.load(searchable("clip")[0]) as model:
        texts = [f"{'dog ' * (number % 5)}{'cat ' * 40}" for number in range(70)]
        expected = model.embed_text(texts[:5], truncate=True)
        monkeypatch.setattr(text.TextEncoder, "_encode", counting)
        np.testing.assert_allclose(model.embed_text(texts, truncate=True), np.tile(expected, (14, 1)), atol=1e-4)
    assert len(most) == 5 and max(most) <= 1


def test_the_files_move_and_are_checked_together(searchable, tmp_path):
    graph = shutil.copytree(searchable("siglip")[0].parent, tmp_path / "moved") / "vit.onnx"
    assert vit_deploy.verify(graph)
    manifest = json.loads((path := graph.with_name("vit.onnx.json")).read_text())
    manifest["text"]["cleaning"].remove("lower")
    path.write_text(json.dumps(manifest))
    assert "text tower failed its self-check" in vit_deploy.verify(graph).failures[0]
    with vit_deploy.load(graph) as model, pytest.raises(BadInput, match="replaced since the model was loaded"):
        graph.with_name("vit.tokenizer.json").write_text("{}")
        model.embed_text("cat")
    with pytest.raises(BadInput, match=r"vit\.tokenizer\.json does not match its manifest"):
        vit_deploy.load(graph)


@needs_rtx
def test_a_plan_in_another_folder_takes_the_text_tower_along(searchable, tmp_path):
    built = vit_deploy.build(searchable("siglip")[0], out=tmp_path / "vit.plan", target="rtx")
    assert vit_deploy.artefact.manifest.read_manifest(built.plan).text.graph_file == "vit.text.onnx"


@pytest.mark.slow
def test_a_tokenizer_that_differs_fails_the_export(tmp_path, monkeypatch):
    source, convert = with_text("siglip", tmp_path)[0], tokenizers.from_transformers
    monkeypatch.setattr(tokenizers, "from_transformers", lambda *args, **more: (convert(*args, **more)[0], ()))
    with pytest.raises(CheckFailed, match="Our tokens for"):
        vit_deploy.export(**source.load_args, out=tmp_path / "out/vit", target="cpu", text=True)
    assert not list(tmp_path.glob("out/*"))


def test_it_needs_neither_pytorch_nor_transformers(searchable):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'open_clip', 'onnx']))\n"
        "import vit_deploy; print(vit_deploy.load(sys.argv[1]).embed_text(['a cat']).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, searchable("open_clip")[0]], text=True) == "(1, 24)\n"


def test_a_release_of_tokenizers_with_another_interface_is_named(searchable, monkeypatch):
    graph = searchable("siglip")[0]
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with vit_deploy.load(graph) as model, pytest.raises(MachineLacks, match=r"(?s)this is 1\.0\.1.*\[text\]"):
        model.embed_text("cat")


def test_the_openai_package_embeds_texts_and_images(searchable):
    import base64

    import httpx2
    import openai

    from tests.serving.in_process import served

    picture = base64.b64encode(PHOTOS[0].read_bytes()).decode()
    with vit_deploy.load(searchable("siglip")[0]) as model, served(model, key="k", max_queue=4) as server:
        url = str(server.get("/health").url.join("/v1"))
        options = {"base_url": url, "max_retries": 0, "http_client": httpx2.Client(trust_env=False)}
        client = openai.OpenAI(api_key="k", **options)

        def embed(given, **more):
            reply = client.embeddings.create(model="vit", input=given, **more)
            assert [each.index for each in reply.data] == list(range(len(reply.data)))
            return [each.embedding for each in reply.data]

        texts, image = model.embed_text(["a cat", "a fox"], True), model.embed(PHOTOS[0], True)
        np.testing.assert_allclose(embed(["a cat", "a fox"]), texts, atol=1e-6)
        np.testing.assert_allclose(embed("a cat", encoding_format="float", dimensions=32), texts[:1], atol=1e-6)
        np.testing.assert_allclose(
            embed([f"data:image/png;base64,{picture}"], extra_body={"modality": "image"}), image, atol=1e-6
        )
        np.testing.assert_allclose(embed([{"image": picture}, {"text": "a fox"}]), [*image, texts[1]], atol=1e-6)
        assert [each.id for each in client.models.list()] == ["vit"]
        for given, more, status, message in (
            ("a cat", {"dimensions": 8}, 400, "32 dimensions"),
            ([{"image": "http://127.0.0.1:9/cat.png"}], {}, 400, "never fetches"),
            ([{"image": str(PHOTOS[0])}], {}, 400, "never fetches"),
            ([{"image": "AAAA"}], {}, 400, "input 0"),
            ([{}], {}, 400, "either a text or an image"),
            ([[1, 2]], {}, 400, "not as token ids"),
            ("a cat", {"extra_body": {"late_chunking": True}}, 400, "late_chunking"),
            ("cat " * 40, {}, 400, "reads 32 tokens"),
            (["cat"] * 5, {}, 413, "up to 4"),
        ):
            with pytest.raises(openai.APIStatusError) as caught:
                embed(given, **more)
            assert caught.value.status_code == status and message in caught.value.body["message"]
        assert len(embed("cat " * 40, extra_body={"truncate": True})) == 1
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(api_key="wrong", **options).models.list()

        key = {"Authorization": "Bearer k"}
        for labels in ("labels=cat,fox", "labels=cat&labels=fox"):
            (ranked,) = server.post(f"/classify?{labels}", content=PHOTOS[0].read_bytes(), headers=key).json()[
                "predictions"
            ]
            assert ranked == [pytest.approx(vars(each)) for each in model.classify(PHOTOS[0], labels=["cat", "fox"])[0]]
