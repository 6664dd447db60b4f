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
        self.damaged = False
        # A download that starts at byte 0 stops after this many, until `release` is set.
        self.stall_after = None
        self.release = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)|/([^/]+/[^/]+)/(?:resolve/\w+|cdn)/(.+)", path)
        repo = found and (found[1] or found[2])
        if repo not in hub.repos:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif found[1]:
            siblings = [self._entry(name, data) for name, data in hub.repos[repo].items()]
            self._send(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode(), {})
        elif repo in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[repo]}":
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "/cdn/" in path:
            self._send_file(found[3], hub.repos[repo][found[3]])
        else:
            self._redirect(f"/{repo}/cdn/{found[3]}", hub.repos[repo][found[3]])

    do_HEAD = do_GET

    def _entry(self, name, data):
        size = self.server.hub.claimed_size or len(data)
        lfs = {"size": size, "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 134}
        return {"rfilename": name, "size": size, "lfs": lfs}

    def _redirect(self, path, data):
        """As the hub does for every large file."""
        linked = {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        self._send(302, b"", {"Location": f"http://{self.headers['Host']}{path}", "X-Repo-Commit": COMMIT, **linked})

    def _send_file(self, name, data):
        hub, headers = self.server.hub, {}
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        if self.command == "GET":
            hub.fetched.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[start:-1] + bytes([data[-1] ^ 1]) if hub.damaged else data[start:]
        self._send(206 if start else 200, body, headers, None if start else hub.stall_after)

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
