"""As much of the Hub's HTTP API as pushing and pulling a model needs, on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import transformers.utils.hub
import yaml
from huggingface_hub import constants

REPO = r"(?P<repo>[^/]+/[^/]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repo -> list of (id, message, {path: bytes})
        self.blobs = {}

    def files(self, repo):
        return self.commits[repo][-1][2]

    def commit(self, repo, message, files):
        history = self.commits.setdefault(repo, [])
        history.append((hashlib.sha1(f"{repo}{len(history)}".encode()).hexdigest(), message, files))
        return history[-1][0]


class Handler(BaseHTTPRequestHandler):
    routes = (
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("POST", f"/api/models/{REPO}/preupload/.*", "preupload"),
        ("POST", f"/api/models/{REPO}/commit/.*", "commit"),
        ("POST", f"/{REPO}.git/info/lfs/objects/batch", "lfs_batch"),
        ("PUT", "/blobs/(?P<oid>.*)", "lfs_upload"),
        ("GET", "/api/whoami-v2", "whoami"),
        ("GET", f"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", "tree"),
        ("GET", f"/api/models/{REPO}(/revision/(?P<revision>.*))?", "info"),
        ("GET|HEAD", f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.*)", "resolve"),
    )

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for methods, pattern, name in self.routes:
            if self.command in methods and (match := re.fullmatch(pattern, unquote(urlsplit(self.path).path))):
                if "repo" in match.groupdict() and match["repo"] not in self.server.commits:
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return getattr(self, name)(**match.groupdict())
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def snapshot(self, repo, revision):
        history = self.server.commits[repo]
        return next((commit for commit in history if commit[0] == revision), history[-1])

    def whoami(self):
        self.reply({"name": "me", "type": "user", "orgs": []})

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization'] or 'me'}/{request['name']}"
        if not (exists := repo in self.server.commits):
            self.server.commit(repo, "initial commit", {})
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def validate(self):
        if header := re.match(r"---\n(.*?)\n---", json.loads(self.body)["content"], re.S):
            try:
                yaml.safe_load(header[1])
            except yaml.YAMLError as error:
                return self.reply({"errors": [{"message": str(error)}]}, 400)
        return self.reply({})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith((".safetensors", ".bin", ".pt", ".png")) else "regular" for path in paths]
        files = [
            {"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in zip(paths, modes, strict=True)
        ]
        self.reply({"files": files})

    def lfs_batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def lfs_upload(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, repo):
        header, *changes = map(json.loads, self.body.splitlines())
        files = dict(self.server.files(repo))
        for change in changes:
            value = change["value"]
            if change["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif change["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            else:
                del files[value["path"]]
        commit = self.server.commit(repo, header["value"]["summary"], files)
        self.reply({"commitOid": commit, "commitUrl": f"{self.server.url}/{repo}/commit/{commit}"})

    def info(self, repo, revision):
        commit, _, files = self.snapshot(repo, revision)
        self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": path} for path in files]})

    def tree(self, repo, revision, folder):
        files = {path: data for path, data in self.snapshot(repo, revision)[2].items() if path.startswith(folder)}
        if not files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        oids = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        return self.reply(
            [{"type": "file", "path": path, "size": len(files[path]), "oid": oids[path]} for path in files]
        )

    def resolve(self, repo, revision, path):
        commit, _, files = self.snapshot(repo, revision)
        if path not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(files[path], headers={"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[path]).hexdigest()})


@contextmanager
def running_hub(home, monkeypatch):
    clients = (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api())
    with Hub() as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_TOKEN": "test", "HF_HUB_DISABLE_XET": 1}
        for name, value in {**variables, "HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        # This process read those variables when it imported the client.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        for client in clients:
            monkeypatch.setattr(client, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
