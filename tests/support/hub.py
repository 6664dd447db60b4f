"""A small Hugging Face hub on loopback, for the real client: a repository's listing, and its files."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class Hub:
    """`repos` maps a name to its files' bytes. `fetched` gets the name and first byte of each download."""

    def __init__(self):
        self.repos = {}
        self.fetched = []
        self.tokens = {}
        self.claimed_size = None
        # Earlier commits by their id, each with `repos` as it was. `commit` is the main branch's.
        self.commit, self.history = COMMIT, {}
        # Called with a file's name once it has been asked for.
        self.on_fetch = lambda name: None
        # For `listing` and `file`: the status and headers of the answers that come before a proper one.
        self.refusals = {"listing": [], "file": []}
        # As on the real hub, a longer answer is refused.
        self.longest_answer = 2**62
        self.damaged = False
        # A download that starts at byte 0 stops after this many, until `release` is set.
        self.stall_after = None
        self.release = threading.Event()

    def push(self, repo, files):
        self.history[self.commit] = self.repos
        self.commit, self.repos = f"{len(self.history):040x}", self.repos | {repo: self.repos[repo] | files}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>.+))?", path)
        found = listing or re.fullmatch(r"/(?P<repo>[^/]+/[^/]+)/(resolve|cdn)/(?P<revision>\w+)/(?P<name>.+)", path)
        if not found or (repo := found["repo"]) not in hub.repos:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = hub.commit if found["revision"] in (None, "main") else found["revision"]
        if (repos := (hub.history | {hub.commit: hub.repos}).get(commit)) is None:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if refusals := hub.refusals["listing" if listing else "file"]:
            status, headers = refusals.pop(0)
            return self._send(status, b"{}", headers)
        if listing:
            # As on a mirror, it has no sizes and no hashes.
            siblings = [{"rfilename": name} for name in repos[repo]]
            return self._send(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode(), {})
        if repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if "/cdn/" in path:
            return self._send_file(found["name"], repos[repo][found["name"]])
        return self._redirect(f"/{repo}/cdn/{commit}/{found['name']}", commit, repos[repo][found["name"]])

    do_HEAD = do_GET

    def _redirect(self, path, commit, data):
        """As the hub does for every large file."""
        size = self.server.hub.claimed_size or len(data)
        linked = {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": size}
        self._send(302, b"", {"Location": f"http://{self.headers['Host']}{path}", "X-Repo-Commit": commit, **linked})

    def _send_file(self, name, data):
        hub, headers = self.server.hub, {}
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        start, end = int(first), int(last) + 1 if last else len(data)
        if end - start > hub.longest_answer:
            return self._send(400, b"", {})
        if self.command == "GET":
            hub.fetched.append((name, start))
            hub.on_fetch(name)
        if self.headers["Range"]:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        body = (data[:-1] + bytes([data[-1] ^ 1]) if hub.damaged else data)[start:end]
        return self._send(206 if headers else 200, body, headers, None if start else hub.stall_after)

    def _send(self, status, body, headers, stall_after=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stall_after])
            if stall_after:
                self.server.hub.release.wait()


@contextlib.contextmanager
def serving_hub(box):
    """A hub that the box's commands ask."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        del box.env["HF_HUB_OFFLINE"]
        box.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.hub.release.set()
            server.shutdown()
