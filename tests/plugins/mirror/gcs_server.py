"""An imitation of Google Cloud Storage's JSON API on the loopback interface, with its rights."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "runs"
_PATH = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?/?")


class GCSServer(ThreadingHTTPServer):
    """One bucket, whose own metadata is always refused, as under the role "Storage Object User".

    Attributes:
        allowed: Only the names and listings that begin with this are allowed.
        refused: The requests for objects or listings that were answered with 403.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.allowed, self.refused = {}, "", []
        self.lock = threading.Lock()
        # Any other token makes gcsfs ask Google about it, and https makes it try gRPC.
        self.options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, method, url, headers, body):
        query = dict(parse_qsl(url.query))
        bucket, of_objects, name = _PATH.fullmatch(url.path).groups()
        if bucket != BUCKET:
            return _error(404, "The specified bucket does not exist.")
        if not of_objects:
            return _error(403, "The caller does not have storage.buckets.get access.")
        if method == "POST":
            name, data = _upload(headers, body)
        elif name:
            name = unquote(name)
        if not (name or query.get("prefix", "")).startswith(self.allowed):
            self.refused.append((method, url.path))
            return _error(403, "The caller does not have access to these objects.")
        if method == "POST":
            if query.get("ifGenerationMatch") == "0" and name in self.objects:
                return _error(412, "A precondition did not hold.")
            self.objects[name] = data
        elif not name:
            return 200, self._listing(query.get("prefix", ""), query.get("delimiter"))
        elif name not in self.objects:
            return _error(404, f"No such object: {bucket}/{name}")
        elif method == "DELETE":
            del self.objects[name]
            return 204, b""
        elif query.get("alt") == "media":
            first, last = re.fullmatch(
                r"bytes=(\d+)-(\d*)", headers["Range"] or "bytes=0-"
            ).groups()
            return 200, self.objects[name][int(first) : int(last) + 1 if last else None]
        return 200, self._described(name)

    def _described(self, name):
        size = str(len(self.objects[name]))
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": size}

    def _listing(self, prefix, delimiter):
        items, folders = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            if delimiter and delimiter in name[len(prefix) :]:
                folders.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self._described(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}


def _upload(headers, body):
    """The name and the bytes in a multipart upload."""
    boundary = b"--" + headers.get_param("boundary").encode()
    described, data = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
    return json.loads(described)["name"], data


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with self.server.lock:
            status, reply = self.server.answer(
                self.command, urlsplit(self.path), self.headers, body
            )
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
