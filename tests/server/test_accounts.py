"""What the libraries themselves resolve in a tenant's job, when the daemon has credentials of every kind."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
import botocore.session, huggingface_hub, wandb
from tunerd_proto.internal import TenantAccounts
from tunerd_server.worker.accounts import use_accounts

use_accounts(TenantAccounts(**json.loads(sys.argv[1])))
session = botocore.session.Session()
keys, endpoint = session.get_credentials(), session.create_client("s3").meta.endpoint_url
print(json.dumps([huggingface_hub.get_token(), keys and keys.access_key, endpoint, wandb.setup().settings.api_key]))
"""
AWS = "[default]\naws_access_key_id = {}\naws_secret_access_key = secret\n"


@pytest.mark.slow
@pytest.mark.parametrize("has_own", [True, False])
def test_a_job_has_its_tenants_credentials_or_none(has_own, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "credentials").write_text(AWS.format("daemon"))
    (tmp_path / "token").write_text("daemon")
    env = os.environ | dict.fromkeys(("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "daemon")
    env |= {"HOME": str(tmp_path), "HF_HOME": str(tmp_path), "WANDB_API_KEY": "d" * 40, "WANDB_MODE": "disabled"}
    env |= {"AWS_ENDPOINT_URL": "http://daemon.invalid"}
    own = {"hub_token_file": "red\n", "aws_credentials_file": AWS.format("red"), "wandb_key_file": "a" * 40}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    accounts = {name: name for name in own} | {"s3_endpoint": "http://red.invalid"} if has_own else {}

    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, json.dumps(accounts)], env=env, cwd=tmp_path)

    reds, nobodys = ["red", "red", "http://red.invalid", "a" * 40], [None, None, "http://daemon.invalid", None]
    assert json.loads(printed) == (reds if has_own else nobodys)
