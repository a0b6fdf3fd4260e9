"""A real S3 server on 127.0.0.1: MinIO."""

import contextlib
import hashlib
import http.client
import json
import os
import subprocess
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from examples import cpu_vllm
from tests.support import systems

BUCKET = "adapters"
_USER = "tester"
_PASSWORD = "not-a-secret"


@dataclass
class Storage:
    port: int

    @property
    def variables(self):
        """Without credentials, the libraries would ask a cloud's metadata service. Here that too is this server."""
        url = f"http://127.0.0.1:{self.port}"
        credentials = {"AWS_ACCESS_KEY_ID": _USER, "AWS_SECRET_ACCESS_KEY": _PASSWORD}
        metadata = dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], url.removeprefix("http://"))
        return (
            credentials
            | metadata
            | dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "GOOGLE_BASE_URL"], url)
            | dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
        )

    def allow_anyone(self, prefix):
        """Google's XML protocol is close to S3's, but has other signatures."""
        resources = [f"arn:aws:s3:::{BUCKET}", f"arn:aws:s3:::{BUCKET}/{prefix}/*"]
        rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:*"], "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.put(f"{BUCKET}?policy=", policy)

    def put(self, path, text):
        command = ["curl", "--fail", "--silent", "--noproxy", "*", "--request", "PUT", "--data", text]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{_USER}:{_PASSWORD}"]
        command += ["--header", f"x-amz-content-sha256: {hashlib.sha256(text.encode()).hexdigest()}"]
        subprocess.run([*command, f"http://127.0.0.1:{self.port}/{path}"], check=True)

    def client(self, url):
        from obstore.store import S3Store

        settings = {"access_key_id": _USER, "secret_access_key": _PASSWORD, "client_options": {"allow_http": True}}
        return S3Store.from_url(url, endpoint=f"http://127.0.0.1:{self.port}", **settings)

    def keys(self, url):
        return sorted(each["path"] for each in self.client(url).list().collect())

    def put_folder(self, folder, url):
        for path in (each for each in folder.rglob("*") if each.is_file()):
            self.client(url).put(path.relative_to(folder).as_posix(), path)


@contextlib.contextmanager
def server(folder):
    (folder / "data" / BUCKET).mkdir(parents=True)
    running = cpu_vllm.Server(cpu_vllm.free_port(), "/minio/health/cluster")
    command = [systems.program("minio"), "server", "--address", f"127.0.0.1:{running.port}"]
    command += ["--certs-dir", folder / "certs", folder / "data"]
    variables = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "MINIO_CI_CD": "1"}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with cpu_vllm.running(command, running, cwd=folder, log=folder / "log", **variables):
        yield Storage(running.port)


@contextlib.contextmanager
def watched(storage):
    """A proxy that notes each request and the size of its reply. `refuses(method, path)` fails one.

    `delivers(path, content)` gives the part of a reply that is sent, and may wait first.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = proxy.refusal
            headers = [("Content-Length", "0")]
            content = b""
            is_lacking = proxy.lacks_conditions and "If-None-Match" in self.headers
            if not (is_lacking or proxy.refuses(self.command, self.path)):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", storage.port)) as connection:
                    sent = {name: value for name, value in self.headers.items() if not value.startswith("Bearer")}
                    connection.request(self.command, self.path, body, sent)
                    reply = connection.getresponse()
                    status = reply.status
                    headers = reply.getheaders()
                    content = reply.read()
            proxy.seen.append((self.command, self.path, len(content)))
            self.send_response_only(status)
            for name, value in headers:
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(proxy.delivers(self.path, content))

        do_PUT = do_POST = do_DELETE = do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        proxy.seen = []
        proxy.refusal = 507
        proxy.lacks_conditions = False
        proxy.refuses = lambda method, path: False
        proxy.delivers = lambda path, content: content
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
