"""The real Hub client against a small server on loopback, and finding a model again from a manifest."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from tests.reference.conftest import assert_matches, fine_tuned
from tests.reference.test_lora import adapt, outputs_of
from tests.reference.tiny import FAMILIES, randomise
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.reference.loading import load_checkpoint, reload_checkpoint

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves root/OWNER/NAME/COMMIT/FILE; main is the last commit."""
    root, downloads, limited = tmp_path / "served", [], []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if limited and limited[0] == self.command:
                limited.pop(0)
                self.send_response(429)
                self.send_header("RateLimit", f'"resolvers";r=0;t={240 if self.command == "HEAD" else 0}')
                self.send_header("Content-Length", "0")
                return self.end_headers()
            repository, _, rest = self.path.partition("?")[0].strip("/").partition("/resolve/")
            revision, _, name = rest.partition("/")
            commits = sorted(path.name for path in root.glob(f"{repository}/*"))
            commit = commits[-1] if commits and revision == "main" else revision
            file = root / repository / commit / name
            content = file.read_bytes() if file.is_file() else b""
            error = "RepoNotFound" if not commits else "RevisionNotFound" if commit not in commits else "EntryNotFound"
            self.send_response(200 if content else 404 if commits else 401)
            self.send_header(*(("ETag", hashlib.sha1(content).hexdigest()) if content else ("X-Error-Code", error)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET" and content:
                downloads.append(name)
                self.wfile.write(content)
            return None

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield SimpleNamespace(root=root, downloads=downloads, limited=limited)
        server.shutdown()


def manifest_of(checkpoint):
    """As much of a manifest as finds the model again."""
    specs = checkpoint.source.outputs
    return SimpleNamespace(
        format_version=4,
        source=checkpoint.origin,
        architecture=checkpoint.model.arch,
        preprocessing=checkpoint.preprocessing,
        outputs=Outputs(names=tuple(specs), judged=(), pool=checkpoint.model.arch.pool),
        specs=specs,
    )


def test_only_the_needed_files_are_downloaded_and_only_once(hub, monkeypatch, capfd):
    folder = hub.root / "me/vit" / FIRST
    source = FAMILIES["vit"](folder)
    torch.save(source.model.state_dict(), folder / "pytorch_model.bin")
    capfd.readouterr()
    checkpoint = load_checkpoint("me/vit")
    assert capfd.readouterr() == ("", "")
    assert_matches(checkpoint, source.expected)
    assert (checkpoint.origin.model, checkpoint.origin.revision) == ("me/vit", FIRST)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_checkpoint("me/vit").origin == checkpoint.origin
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "preprocessor_config.json"]


def test_timm_by_id_with_a_bin_file(hub):
    folder = hub.root / "timm/vit.tag" / FIRST
    source = FAMILIES["timm"](folder)
    (folder / "model.safetensors").unlink()
    torch.save(source.model.state_dict(), folder / "pytorch_model.bin")
    assert_matches(load_checkpoint("timm/vit.tag"), source.expected)


def test_own_weights_and_refusals_download_no_weights(hub, tmp_path):
    source = FAMILIES["vit"](hub.root / "me/vit" / FIRST)
    torch.save(source.model.state_dict(), tmp_path / "own.pt")
    assert_matches(fine_tuned("me/vit", weights=tmp_path / "own.pt"), source.expected)
    with pytest.raises(BadInput, match="not a multiple"):
        load_checkpoint("me/vit", size=(30, 30))
    assert hub.downloads == ["config.json", "preprocessor_config.json"]


def test_an_adapter_by_id_and_on_the_wrong_base(hub, monkeypatch):
    adapted = adapt(FAMILIES["vit"](hub.root / "me/vit" / FIRST).model)
    folder = hub.root / "me/adapter" / SECOND
    adapted.save_pretrained(folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "me/vit"}))
    shutil.copy(hub.root / "me/vit" / FIRST / "config.json", folder)  # as some trainers do
    assert_matches(load_checkpoint("me/adapter"), outputs_of(adapted))
    shutil.copytree(hub.root / "me/vit", hub.root / "me/other")
    with pytest.raises(BadInput, match="trained on me/vit, not me/other"):
        load_checkpoint("me/other", weights=folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches(load_checkpoint("me/adapter"), outputs_of(adapted))


def test_an_unknown_id_no_network_and_no_client(hub, monkeypatch):
    with pytest.raises(BadInput, match=r"does not serve it.*\n.*hf auth login"):
        load_checkpoint("me/typo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MachineLacks, match=r"Cannot download config\.json of google/vit-base-patch16-224"):
        load_checkpoint("b16")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MachineLacks, match=r"pip install .vit-deploy\[export\]"):
        load_checkpoint("b16")


def test_a_rate_limit_is_named_at_once_and_never_waited_out_in_silence(hub, notes):
    source = FAMILIES["vit"](hub.root / "me/vit" / FIRST)
    hub.limited[:] = ["HEAD"] * 9
    with pytest.raises(MachineLacks, match=r"HTTP 429.*\n.*hf auth login"):
        load_checkpoint("me/vit")
    assert len(hub.limited) == 8
    hub.limited[:] = ["GET"]
    assert_matches(load_checkpoint("me/vit"), source.expected)
    assert any("Rate limited" in note for note in notes)
    hub.limited[:] = ["HEAD"] * 9
    assert_matches(load_checkpoint("me/vit"), source.expected)  # from the cache


@pytest.mark.slow
def test_reloading_takes_the_recorded_revision_size_and_labels(hub):
    source = FAMILIES["vit"](hub.root / "me/vit" / FIRST)
    manifest = manifest_of(load_checkpoint("me/vit", size=(24, 40), class_names=list("abcde")))
    newer = FAMILIES["vit"](hub.root / "me/vit" / SECOND)
    randomise(newer.model, seed=1).save_pretrained(hub.root / "me/vit" / SECOND)
    assert load_checkpoint("me/vit").origin.revision == SECOND
    for again in (reload_checkpoint(manifest), reload_checkpoint(manifest, model="me/vit")):
        assert_matches(again, source.expected)
        assert (again.preprocessing.size, again.labels, again.origin) == ((24, 40), tuple("abcde"), manifest.source)
    with pytest.raises(BadInput, match="not the weights that the artefact was exported from"):
        reload_checkpoint(manifest, model=newer.model)


def test_reloading_after_a_move(tmp_path):
    source = FAMILIES["torchvision"](tmp_path / "old")
    manifest = manifest_of(load_checkpoint(**source.load_args))
    assert_matches(reload_checkpoint(manifest), source.expected)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(MachineLacks, match="original weights"):
        reload_checkpoint(manifest)
    with pytest.raises(MachineLacks, match="original model"):
        reload_checkpoint(manifest, weights=moved / "vit.pth")
    preset = moved / "tiny.toml"
    assert_matches(reload_checkpoint(manifest, model=preset, weights=moved / "vit.pth"), source.expected)
    preset.write_text(preset.read_text().replace("num_heads = 2", "num_heads = 4"))
    with pytest.raises(BadInput, match="heads is 4, and was 2"):
        reload_checkpoint(manifest, model=preset, weights=moved / "vit.pth")


def test_reloading_a_model_that_was_in_memory(tiny):
    source = tiny("timm")
    manifest = manifest_of(load_checkpoint(source.model))
    with pytest.raises(MachineLacks, match="in memory"):
        reload_checkpoint(manifest)
    assert_matches(reload_checkpoint(manifest, **source.load_args), source.expected)
