"""Makes a job's process act as its tenant towards the Hub, S3, Google Cloud and W&B, and never as the daemon."""

import os

import fsspec
from huggingface_hub import constants

from tunerd_proto.internal import TenantAccounts
from tunerd_server.tenants.tenant import read_secret
from tunerd_trainer.storage import gcs

CREDENTIAL_PREFIXES = (
    *("AWS_", "FSSPEC_", "HF_TOKEN", "HF_OIDC_", "HUGGING_FACE_HUB_TOKEN", "WANDB_"),
    *("CLOUDSDK_", "GCLOUD_", "GCSFS_", "GOOGLE_"),
)
# These say where a service is or how to behave, and not who is calling.
KEPT_PREFIXES = (
    "AWS_CA_BUNDLE",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "GOOGLE_CLOUD_UNIVERSE_DOMAIN",
    "WANDB_BASE_URL",
    "WANDB_MODE",
)


def use_accounts(accounts: TenantAccounts) -> None:
    for name in list(os.environ):
        if name.startswith(CREDENTIAL_PREFIXES) and not name.startswith(KEPT_PREFIXES):
            del os.environ[name]
    # Each library would fall back on the files of the daemon's user, and botocore on the machine's own role.
    os.environ.update(
        AWS_SHARED_CREDENTIALS_FILE=accounts.aws_credentials_file or os.devnull,
        AWS_CONFIG_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        NETRC=os.devnull,
    )
    _use_google_account(accounts.gcs_credentials_file)
    fsspec.config.conf.clear()
    constants.HF_TOKEN_PATH, constants.HF_HUB_CACHE = os.devnull, accounts.hub_cache  # Both were read at import.
    if accounts.s3_endpoint:
        os.environ.update(AWS_ENDPOINT_URL=accounts.s3_endpoint, AWS_ENDPOINT_URL_S3=accounts.s3_endpoint)
    for name, file in (("HF_TOKEN", accounts.hub_token_file), ("WANDB_API_KEY", accounts.wandb_key_file)):
        if file:
            os.environ[name] = read_secret(file)


def _use_google_account(key_file: str) -> None:
    os.environ[gcs.ONLY_KEY_VARIABLE] = key_file
    os.environ.update(
        # For any other library that asks google-auth. Its search ends at this variable, even if the file is no key.
        GOOGLE_APPLICATION_CREDENTIALS=os.devnull,
        CLOUDSDK_CONFIG=os.devnull,
        NO_GCE_CHECK="true",
        GOOGLE_API_USE_CLIENT_CERTIFICATE="false",  # The machine's certificate is an identity too.
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="true",  # It would ask the metadata server about the machine.
    )
