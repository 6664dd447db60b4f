"""A proxy in front of a real server, for the faults that no real server here has."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Refuse(Exception):
    def __init__(self, status, message="refused"):
        self.status, self.message = status, message


class HangUp(Exception):
    pass


@dataclass
class Call:
    path: str
    body: dict
    headers: dict
    answers: list = field(default_factory=list)

    @property
    def completes(self):
        return self.path == "/completion"


class Proxy(ThreadingHTTPServer):
    """`before(call)` may change the request or raise; `after(call, answer)` may change each answer or event."""

    def __init__(self, upstream, before=None, after=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.upstream, self.before, self.after = upstream, before, after
        self.http = httpx.Client(timeout=120, trust_env=False, verify=False, headers={"Connection": "close"})
        self.calls = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        self.http.close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call, proxy = Call(self.path, json.loads(raw or "{}"), dict(self.headers)), self.server
        proxy.calls.append(call)
        key = {name: value for name, value in call.headers.items() if name.lower() == "authorization"}
        try:
            if proxy.before:
                proxy.before(call)
            with (
                contextlib.suppress(ConnectionError, httpx.NetworkError),
                proxy.http.stream(
                    self.command, proxy.upstream + call.path, json=call.body or None, headers=key
                ) as response,
            ):
                self._relay(call, response)
        except Refuse as refusal:
            self._send(refusal.status, {"error": {"message": refusal.message}})
        except HangUp:
            pass

    do_POST = do_GET

    def _relay(self, call, response):
        if not response.is_success:
            self._send(response.status_code, json.loads(response.read()))
        elif not call.body.get("stream"):
            self._send(200, self._changed(call, json.loads(response.read())))
        else:
            self.send_response(200)
            self.end_headers()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    line = f"data: {json.dumps(self._changed(call, json.loads(line[6:])))}"
                self.wfile.write(f"{line}\n".encode())

    def _changed(self, call, answer):
        if self.server.after:
            self.server.after(call, answer)
        call.answers.append(answer)
        return answer

    def _send(self, status, answer):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def openai_only(call):
    if not call.path.startswith("/v1/"):
        raise Refuse(404, "Not Found")


def without_timings(call, answer):
    answer.pop("timings", None)
