"""A mock of the Hugging Face Hub on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


@contextmanager
def mock_hub(repositories, cache):
    """`repositories` maps a name to its files, or to an HTTP status. Yields the environment and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
            files = repositories.get(f"{owner}/{name}", 404)
            if isinstance(files, int):
                return self.send_error(files)
            listing = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            body = files[rest[-1]] if rest else json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield (
                {
                    "HF_ENDPOINT": url,
                    "HF_HOME": str(cache),
                    "HF_HUB_CACHE": str(cache),
                    "HF_TOKEN": "",
                    "TQDM_POSITION": "-1",  # shows progress without a terminal
                    "HF_HUB_DISABLE_TELEMETRY": "1",
                },
                requests,
            )
        finally:
            server.shutdown()
