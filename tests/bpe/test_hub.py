"""Loading by name, against a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from kernelproof import Tokenizer
from kernelproof.bpe.vocab.decoders import name_of

NAME, CONFIG, LEGACY = "org/model", "tokenizer_config.json", "special_tokens_map.json"
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {name_of(bytes([byte])): byte for byte in range(256)}, "merges": []},
    "pre_tokenizer": {"type": "ByteLevel"},
    "added_tokens": [{"content": "<a>", "id": 256}, {"content": "<b>", "id": 257}],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        commit = hashlib.sha1(json.dumps(hub.files).encode()).hexdigest()
        hub.asked.append(file := path.rpartition("/")[2])
        content = hub.files.get(file)
        if "/tree/" in path:
            content = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
        elif path.startswith("/api/"):
            content = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in hub.files]}
        status = hub.faults.get(file) or hub.faults.get((self.command, file)) or (404 if content is None else 200)
        if status == "hang up":
            return
        body = json.dumps(content).encode() if status == 200 else b""
        self.send_response(status)
        headers = {"Content-Length": len(body)}
        if status == 200:
            headers |= {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        elif status == 404 and content is None and not hub.is_mirror:
            headers |= {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    """A mirror's 404 has none of the hub's headers."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"tokenizer.json": TOKENIZER, CONFIG: {"model_max_length": 8}, LEGACY: {"eos_token": "<a>"}}
        server.faults, server.asked, server.is_mirror = {}, [], request.param == "mirror"
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("KERNELPROOF_CACHE", str(tmp_path / "ours"))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        thread = threading.Thread(target=server.serve_forever, args=(0.001,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def load(**options):
    tok = Tokenizer.from_pretrained(NAME, "cpu", **options)
    return tok.model_max_length, tok.eos_token


@pytest.mark.parametrize("fault", [503, 500, 429, 403, 401, "hang up"])
@pytest.mark.parametrize("file", [CONFIG, LEGACY])
def test_a_failed_download_is_not_a_missing_file(hub, file, fault):
    for failing in (file, ("GET", file)):
        hub.faults = {failing: fault}
        with pytest.raises(ValueError, match=f"^the hub gave no {file}"):
            load()
    with pytest.raises(ValueError, match=f"only part of {NAME}: it has no {file}"):
        load(local_files_only=True)
    hub.faults = {}
    assert load() == (8, "<a>")


def test_a_missing_file_is_asked_for_again_only_of_a_mirror(hub):
    del hub.files[LEGACY]
    assert load() == (8, None)
    hub.asked.clear()
    assert load() == (8, None)
    assert set(hub.asked) == {"tokenizer.json", *[LEGACY, "added_tokens.json"] * hub.is_mirror}
    assert load(local_files_only=True) == (8, None)


def test_a_proxys_404_is_not_remembered(hub, tmp_path):
    hub.faults = {LEGACY: 404}
    load()
    assert not list((tmp_path / "hub").rglob(LEGACY))
    hub.faults = {LEGACY: 503}
    with pytest.raises(ValueError, match=f"gave no {LEGACY}"):
        load()
    hub.faults = {}
    assert load() == load(local_files_only=True) == (8, "<a>")


def test_a_hub_that_is_down_is_not_blamed_on_the_name(hub):
    hub.faults = {"tokenizer.json": 503}
    with pytest.raises(ValueError, match=r"(?s)^the hub gave no tokenizer\.json .*503"):
        load()


def test_a_complete_cache_needs_no_connection(hub):
    load()
    hub.shutdown()
    hub.server_close()
    assert load() == (8, "<a>")


def test_a_stale_cache_is_brought_up_to_date(hub):
    assert load() == (8, "<a>")
    (old,) = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    del hub.files[LEGACY]
    assert load() == (8, None)
    hub.files |= {CONFIG: {"model_max_length": 16}, LEGACY: {"eos_token": "<b>"}}
    assert load() == load(local_files_only=True) == (16, "<b>")
    assert load(revision=old.refs["main"].commit_hash) == (8, "<a>")


def test_two_revisions_are_never_mixed(hub):
    load()
    hub.files[CONFIG], hub.faults = {"model_max_length": 16}, {CONFIG: 503}
    with pytest.raises(ValueError, match=f"gave no {CONFIG}"):
        load()
    hub.files[LEGACY], hub.faults = {"eos_token": "<b>"}, {"tokenizer.json": 503}
    with pytest.raises(ValueError, match="changed on the hub"):
        load()


def test_a_complete_cache_needs_no_hub(hub, monkeypatch):
    load()
    for fault in (503, "hang up"):
        hub.faults = {"tokenizer.json": fault}
        assert load() == (8, "<a>")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # whose import is slow
    assert load(local_files_only=True) == (8, "<a>")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load() == (8, "<a>")


def test_a_model_with_only_tekkens_file(hub):
    vocab = [{"rank": byte, "token_bytes": b64encode(bytes([byte])).decode()} for byte in range(256)]
    config = {"pattern": "gpt2", "default_vocab_size": 276, "default_num_special_tokens": 20}
    hub.files = {"tekken.json": {"config": config, "vocab": vocab}}
    hub.faults = {"tokenizer.json": 503}
    with pytest.raises(ValueError, match=r"gave no tokenizer\.json"):
        load()
    hub.faults = {}
    assert load()[1] == load(local_files_only=True)[1] == "</s>"
    hub.shutdown()
    hub.server_close()
    assert load()[1] == "</s>"


def test_a_file_that_the_cache_lacks_is_not_passed_over(hub):
    hub.files |= {"tekken.json": {}, "config.json": {"model_type": "gpt2"}}
    huggingface_hub.hf_hub_download(NAME, "tekken.json")
    with pytest.raises(ValueError, match=r"gave no tokenizer\.json"):
        load(local_files_only=True)
    load()
    with pytest.raises(ValueError, match=r"it has no config\.json"):
        load(local_files_only=True, add_prefix_space=True)
    assert Tokenizer.from_pretrained(NAME, "cpu", add_prefix_space=True).encode("a") == [32, 97]


def test_a_cache_that_hf_download_filled(hub):
    huggingface_hub.snapshot_download(NAME, allow_patterns="tokenizer*")
    with pytest.raises(ValueError, match=f"it has no {LEGACY}"):
        load(local_files_only=True)
    huggingface_hub.snapshot_download(NAME, allow_patterns="*.json")
    assert load(local_files_only=True) == (8, "<a>")
