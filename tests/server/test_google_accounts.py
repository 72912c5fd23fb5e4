"""Which account reaches Google Cloud Storage, for each place where the daemon may have credentials."""

import json
import os
import pickle
import subprocess
import sys

import pytest
from google.oauth2.credentials import Credentials

from tests.support.gcs import MACHINE, GCSServer
from tunerd_server.telemetry.redaction import Redactor
from tunerd_server.tenants.file import daemons_own_files

# The libraries are imported first, since some read the environment only then.
PROGRAM = """
import sys
from pathlib import Path
import gcsfs, google.auth
from tunerd_proto.internal import TenantAccounts
from tunerd_server.worker.accounts import use_accounts
from tunerd_trainer.storage.paths import Storage

for line in sys.stdin:
    if (key := line.strip()) != "admin":
        use_accounts(TenantAccounts(gcs_credentials_file=key))
        try:
            sys.exit(f"google-auth found {google.auth.default()}")
        except google.auth.exceptions.DefaultCredentialsError:
            pass
    print(Storage(Path()).read(sys.argv[1]), flush=True)
"""


@pytest.fixture
def gcs():
    with GCSServer() as server:
        yield server
        server.shutdown()
    assert not server.strays


@pytest.mark.slow_unless(source=["metadata"])
@pytest.mark.parametrize("source", ["variable", "gcloud", "metadata"])
def test_a_tenant_never_gets_the_daemons_account(source, gcs, tmp_path):
    gcs.put(bucket := gcs.bucket(), "x", b"x")
    (tmp_path / ".gcs_tokens").write_bytes(pickle.dumps({("", "read_only"): Credentials("ya29.cached")}))
    env = os.environ | gcs.env | {"HOME": str(tmp_path), "CLOUDSDK_CONFIG": str(tmp_path), "NO_GCE_CHECK": "false"}
    if source == "variable":
        env["GOOGLE_APPLICATION_CREDENTIALS"] = str(gcs.write_key(tmp_path / "daemon.json", "daemon"))
    if source == "gcloud":
        gcs.write_key(tmp_path / "application_default_credentials.json", "daemon")
    command = [sys.executable, "-c", PROGRAM, f"gs://{bucket}/x"]

    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        for key in ("admin", "", gcs.write_key(tmp_path / "red.json", "red")):
            gcs.metadata_requests.clear()
            print(key, file=job.stdin, flush=True)
            assert job.stdout.readline() == "b'x'\n"
            assert key == "admin" or not [path for path in gcs.metadata_requests if "service-accounts" in path]

    assert gcs.accounts == [MACHINE if source == "metadata" else "daemon", None, "red"]


def test_googles_secrets_are_masked_and_their_files_are_the_daemons(gcs, tmp_path, monkeypatch):
    key = gcs.write_key(tmp_path / "key.json", "daemon")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    lines = json.loads(key.read_text())["private_key"].splitlines()[1:-1]

    masked = Redactor({}).text(f"{key.read_text()} ya29.a0-secret_token ?X-Goog-Signature=secret")

    assert not [secret for secret in (*lines, "secret") if secret in masked]
    assert key in daemons_own_files()
