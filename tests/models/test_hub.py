"""The real hub client against a hub on the loopback interface, which fails in every usual way."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from tests.models.helpers import assert_same_parameters, rewrite_tensors
from trust_jax.errors import InputError
from trust_jax.models import hub
from trust_jax.models.detector import load_detector
from trust_jax.models.segmenter import load_segmenter

OLD, NEW = "a" * 40, "b" * 40
FAULTS = ["silent", "trickle", "refused", "portal", 403, 503]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urllib.parse.urlsplit(self.path).path
        server.requests.append(path)
        if server.fault and server.faulty_paths in path:
            return self.fail(server.fault)
        owner, name, action, revision, *file = path.removeprefix("/api/models").split("/")[1:]
        if not (commits := server.models.get(f"{owner}/{name}")):
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = list(commits)[-1] if revision == "main" else revision
        if commit not in commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            body = (commits[commit] / file[0]).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
            return self.reply(200, body, headers)
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": commit}
            for path in sorted(commits[commit].iterdir())
        ]
        answer = files if action == "tree" else {"id": f"{owner}/{name}", "sha": commit}
        return self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def fail(self, fault):
        if fault == "silent":
            self.server.is_over.wait()
        if fault == "trickle":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not self.server.is_over.wait(0.05):
                self.wfile.write(b"z")
        self.reply(fault if isinstance(fault, int) else 403 if fault == "silent" else 200, b"<p>\n")

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models, self.requests, self.is_over = models, [], threading.Event()
        self.fault, self.faulty_paths = None, ""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def break_down(self, fault, paths=""):
        self.fault, self.faulty_paths = fault, paths
        hub._PATIENCE.update(dict.fromkeys(hub._PATIENCE, 0.3))
        if fault == "refused":
            self.close()

    def close(self):
        self.is_over.set()
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segformer")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 64}')
    return folder


@pytest.fixture
def server(checkpoint, segformer, tmp_path, monkeypatch):
    server = Hub({"our/detr": {OLD: checkpoint("small-detr")}, "our/segformer": {OLD: segformer}})
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # The client reads HF_ENDPOINT and the like when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hub, "_PATIENCE", dict.fromkeys(hub._PATIENCE, 30))
    yield server
    server.close()
    for thread in threading.enumerate():  # No abandoned download may outlive the patches.
        if thread.name == hub.__name__:
            thread.join()


@pytest.fixture
def retrained(edited):
    return rewrite_tensors(edited("small-detr"), lambda t: {name: t[name] * 2 for name in t})


def refusal(model, load=load_detector, **options):
    with pytest.raises(InputError) as raised:
        load(model, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_only_a_model_that_is_not_cached_needs_the_hub(server, checkpoint, fault):
    load_detector("our/detr")
    load_segmenter("our/segformer", revision=OLD)
    server.break_down(fault)

    detector = load_detector("our/detr")
    assert detector.origin.revision == OLD
    assert_same_parameters(detector, load_detector(checkpoint("small-detr")))
    assert load_segmenter("our/segformer", revision=OLD).spec.shape == (64, 64)
    message = refusal("our/other")
    assert "Check the network" in message and message.endswith("no network: our/detr.")
    assert refusal("our/other", load_segmenter).endswith(f": our/segformer (revision {OLD}).")


def test_a_timeout_of_years_is_accepted(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert load_detector("our/detr").origin.revision == OLD


def test_a_new_commit_is_followed_and_an_old_one_can_be_asked_for(server, retrained):
    load_detector("our/detr")
    server.models["our/detr"][NEW] = retrained
    assert_same_parameters(load_detector("our/detr"), load_detector(retrained))
    assert load_detector("our/detr", revision=OLD).origin.revision == OLD
    server.break_down("refused")
    assert load_detector("our/detr").origin.revision == NEW


@pytest.mark.parametrize("fault", ["silent", 403])
def test_a_failed_update_leaves_the_cached_commit_in_use(server, retrained, fault):
    load_detector("our/detr")
    server.models["our/detr"][NEW] = retrained
    server.break_down(fault, "model.safetensors")
    assert load_detector("our/detr").origin.revision == OLD
    server.break_down("refused")
    assert load_detector("our/detr").origin.revision == OLD


def test_a_failed_update_is_reported(server, retrained, caplog):
    load_detector("our/detr")
    server.models["our/detr"][NEW] = retrained
    server.fault, server.faulty_paths = 403, "model.safetensors"
    load_detector("our/detr")
    assert "newer commit could not be fetched" in caplog.text


def test_an_interrupted_download_is_not_offered_and_is_finished_later(server):
    server.fault, server.faulty_paths = 403, "model.safetensors"
    message = refusal("our/detr")
    assert "HTTP 403" in message and "are cached" not in message
    server.fault = None
    assert load_detector("our/detr").origin.revision == OLD


def test_a_slow_download_is_awaited_while_it_grows(tmp_path, monkeypatch):
    finish = threading.Event()

    def wait(futures, _, real=hub.concurrent.futures.wait):
        (tmp_path / str(count := len(list(tmp_path.iterdir())))).write_text("more")
        if count == 3:
            finish.set()
        return real(futures, None if finish.is_set() else 0)

    monkeypatch.setattr(hub.concurrent.futures, "wait", wait)
    hub._unless_stalled(finish.wait, tmp_path, 0)
    assert finish.is_set()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(server):
    assert "model_type='segformer' is not supported" in refusal("our/segformer")
    assert not any("safetensors" in path for path in server.requests)


def test_each_cause_has_its_way_forward(server, monkeypatch):
    assert "Check its name" in refusal("our/detrr")
    assert "no revision 'v2'" in refusal("our/detr", revision="v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal("our/detr")


def test_what_is_no_model_is_refused_without_asking_the_hub(server, tmp_path, monkeypatch):
    load_detector("our/detr")
    server.requests.clear()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.pt").touch()
    for name in ["yolo11n.pt", "best.pt", "runs/last.pt", "rtdetr", "./gone", "a/b/c", tmp_path]:
        message = refusal(name)
        assert "not a folder with a config.json" in message and message.endswith(": our/detr.")
    assert not server.requests
