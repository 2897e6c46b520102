import hashlib
import json
import shutil
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest
import safetensors.torch

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.models.network import Network
from clinmm.pretrained import embedder, store
from clinmm.pretrained.embedding import embed
from clinmm.pretrained.store import folder_of, install, with_encoders
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study, parse_study, study_text
from clinmm.study.pretrained import DENSENET, MINI_LM
from tests.pretrained.tiny import write_bert
from tests.support import clinmm

COMMIT = "a1" * 20


def study(*settings):
    return load_study("pneumonia", ["model.without=knowledge", *settings])


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


@pytest.fixture
def hub(bert, tmp_path, monkeypatch):
    """A Hub on loopback with one model, which also has a pickle and code. Yields the paths that were asked for."""
    files = {path.name: path.read_bytes() for path in bert.iterdir()} | {"pytorch_model.bin": b"x", "model.py": b"x"}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(path := urlsplit(self.path).path)
            if "/tree/" in path:
                listing = [{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in files.items()]
            else:
                listing = {"id": "example/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            content = files.get(path.rpartition("/")[2]) or json.dumps(listing).encode()
            self.send_response(200 if "example/tiny" in path else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield asked
        server.shutdown()


def test_a_download_takes_only_safetensors_and_text_and_a_copy_gives_the_same_pin(hub, bert):
    done = clinmm("encoder", "example/tiny")
    assert done.returncode == 0, done.stderr
    table = tomllib.loads(done.stdout)["notes"]
    assert table == {"encoder": "example/tiny", "revision": COMMIT, "sha256": install(str(bert)).sha256, "width": 8}
    fetched = {path.rpartition("/")[2] for path in hub if "/resolve/" in path}
    assert fetched == {"config.json", "model.safetensors", "vocab.txt"}


@pytest.mark.parametrize("named", ["example/tiny", "a folder on site"])
def test_a_site_fetches_and_opens_nothing_that_a_study_names(bert, sites, named, cache, monkeypatch):
    digest = install(str(bert)).sha256
    shutil.rmtree(cache)
    monkeypatch.setattr(store, "_download", lambda *_: pytest.fail("a download"))
    name = named if "/" in named else bert
    offered = study(f"notes={{encoder = '{name}', sha256 = '{digest}', width = 8}}")
    with pytest.raises(ClinmmError, match="If you trust it, run `clinmm encoder NAME"):
        load_cohort(find_sites(sites)[0], offered)


def test_the_default_encoders_are_pinned_in_the_studys_text():
    default = study("notes={}", "images={}")
    assert (default.notes.encoder, default.images.encoder) == (MINI_LM, DENSENET)
    for table in (default.notes, default.images):
        assert f'revision = "{table.revision}"\nsha256 = "{table.sha256}"' in study_text(default)
    assert parse_study(study_text(default), "saved") == default


@pytest.mark.parametrize("settings", [["notes.encoder=example/tiny"], ["notes={revision = 'main'}"]])
def test_no_model_is_made_for_an_encoder_that_is_not_pinned(settings):
    with pytest.raises(ClinmmError, match="sites could differ"):
        Network(study(*settings))


def test_a_simulation_pins_a_folder_and_keeps_its_path_out_of_the_study(copy, densenet):
    pinned = with_encoders(study(f"notes.encoder={copy}", f"images.encoder={densenet}", "images.pixels=64"))
    assert (pinned.notes, pinned.images.width, pinned.images.pixels) == (install(str(copy)), 1024, 64)
    assert str(copy.parent) not in study_text(pinned)
    with pytest.raises(ClinmmError, match="does not read images"):
        with_encoders(study(f"images.encoder={copy}"))
    with pytest.raises(ClinmmError, match="and not the study's"):
        with_encoders(study(f"notes.encoder={copy}", f"notes.sha256='{'0' * 64}'"))


def test_the_pin_follows_the_weights_and_not_line_endings(bert, copy, tmp_path):
    (copy / "config.json").write_bytes((bert / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    assert install(str(copy)).sha256 == install(str(bert)).sha256
    assert install(str(write_bert(tmp_path / "other", seed=1))).sha256 != install(str(bert)).sha256


def test_an_encoder_that_changed_after_it_was_installed_is_refused(bert, tmp_path):
    table = install(str(bert))
    (folder_of(table) / "vocab.txt").write_text("[UNK]\n")
    with pytest.raises(ClinmmError, match="clinmm encoder"):
        embed(table, [], tmp_path)


def configure(**changes):
    def change(folder):
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return change


def drop_a_weight(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["embeddings.word_embeddings.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled ones can run"),
        (configure(auto_map={"AutoModel": "model.Own"}), "needs no code of its own"),
        (configure(model_type="gpt2"), "model_type is one of"),
        (configure(architecture="densenet121"), "not the weights of a DenseNet-121"),
        (lambda folder: (folder / "config.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "vocab.txt").unlink(), "Copy the model's tokenizer too"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "cannot be loaded"),
        (drop_a_weight, "the weights lack embeddings.word_embeddings"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_an_unsafe_or_broken_encoder_is_refused(copy, change, message):
    change(copy)
    with pytest.raises(ClinmmError, match=message):
        embed(install(str(copy)), [], copy)


def test_code_beside_the_weights_is_neither_kept_nor_run(copy, tmp_path):
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (copy / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    table = install(str(copy))
    assert embed(table, ["cough"], tmp_path)[0].shape == (8,)
    assert not [*folder_of(table).glob("*.py"), *tmp_path.glob("ran")]


@pytest.mark.parametrize("extra", ["notes", "images"])
def test_a_missing_extra_comes_with_its_install_command(bert, densenet, tmp_path, monkeypatch, extra):
    table = install(str(bert if extra == "notes" else densenet))
    monkeypatch.setattr(embedder, "find_spec", lambda module: None)
    with pytest.raises(ClinmmError, match=rf'pip install .*"\.\[{extra}\]"'):
        embed(table, [], tmp_path)


def test_a_cache_that_cannot_be_made_names_the_remedy(bert, cache):
    cache.write_text("a file")
    with pytest.raises(ClinmmError, match="Set CLINMM_CACHE"):
        install(str(bert))
