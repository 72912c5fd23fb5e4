"""moto's S3 server on the loopback address, with a switch for each of its faults."""

import logging
import re
import threading
import uuid

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
ERRORS = {400: "KMS.DisabledException", 403: "AccessDenied", 503: "SlowDown"}


class S3Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = KEYS | {"AWS_ENDPOINT_URL": url}
        self.fault = lambda method, path: None  # Gives the status with which a request fails.
        self.requests, self.key_ids, self.bytes_served = [], [], 0
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="test", aws_secret_access_key="test"
        )

    def bucket(self, folder=None):
        """A new bucket, with the folder's files under data/."""
        self.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
        for path in folder.rglob("*.*") if folder else ():
            self.client.put_object(Bucket=name, Key=f"data/{path.relative_to(folder)}", Body=path.read_bytes())
        return name

    def objects(self, bucket, prefix):
        keys = [each["Key"] for each in self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ())]
        return {key.removeprefix(prefix): self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def close(self):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        self.requests.append(request := (environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        self.key_ids += re.findall(r"Credential=([^/]+)", environ.get("HTTP_AUTHORIZATION", ""))
        if not (status := self.fault(*request)):
            body = b"".join(self._moto(environ, start_response))
            self.bytes_served += len(body)
            return [body]
        start_response(f"{status} Fault", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{ERRORS[status]}</Code><Message>{ERRORS[status]}</Message></Error>"
        return [] if request[0] == "HEAD" else [body.encode()]
