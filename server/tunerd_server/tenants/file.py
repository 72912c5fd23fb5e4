"""Reads and checks the file that --tenants names."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import constants

from tunerd_proto.names import ADMIN, DAEMON, TENANT_NAME
from tunerd_proto.strict_yaml import StrictLoader
from tunerd_proto.units import byte_count, seconds
from tunerd_proto.v1 import Problem
from tunerd_server.tenants.retention import KeepRule, Retention, label_rule
from tunerd_server.tenants.tenant import Tenant, why_unreadable
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import AllowedPaths, root_error

BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
CREDENTIAL_PLACES = ("~/.aws", "~/.netrc", "~/.config/gcloud", "~/.gcs_tokens")
CREDENTIAL_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"),
)
EXAMPLE = "tenants: {vision: {token_file: vision.token, allow_paths: [/data/vision]}}"


def read_tenants(path: Path, inherited: Retention) -> list[Tenant]:
    """Raises with every problem in the file. `inherited` is the daemon's retention, which a tenant's keys refine."""
    tenants, problems = [], []
    for name, values in _entries(path).items():
        fields = {}
        for key, value in values.items():
            try:
                fields[key] = _reader(key, path.absolute().parent)(value)
            except ValueError as error:
                problems.append(Problem(code="BAD_TENANTS", field=f"tenants.{name}.{key}", reason=str(error)))
        if "token_file" not in values:
            reason, fix = "The tenant has no token_file.", "Make one with: openssl rand -hex 32"
            problems.append(Problem(code="BAD_TENANTS", field=f"tenants.{name}", reason=reason, fix=fix))
        count, age = (
            fields.pop("keep_runs", inherited.default.count),
            fields.pop("keep_runs_for", inherited.default.seconds),
        )
        retention = Retention(KeepRule(count, age), (*inherited.labelled, *fields.pop("keep_labelled", ())))
        tenants.append(replace(Tenant(name, retention=retention), **fields))
    if problems:
        raise ProblemError(problems)
    return tenants


def require_apart(tenants: Sequence[Tenant], state_folders: Sequence[Path], secrets: Sequence[Path]) -> None:
    """A tenant that could name the state folder or a secret in a spec could read it, as a dataset or a caption."""
    if problems := [each for tenant in tenants for each in _exposures(tenant, state_folders, secrets)]:
        raise ProblemError(problems)


def daemons_own_files() -> list[Path]:
    """Where libraries keep the daemon's own credentials, and the models that those have fetched."""
    named = filter(None, map(os.environ.get, CREDENTIAL_VARIABLES))
    paths = (constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH, *CREDENTIAL_PLACES, *named)
    return [Path(os.path.expanduser(path)) for path in paths]  # noqa: PTH111


def _exposures(tenant: Tenant, state_folders: Sequence[Path], secrets: Sequence[Path]) -> Iterator[Problem]:
    for root in (root for root in tenant.allow_paths if "://" not in root):
        exposed = [path for path in (*state_folders, *secrets) if AllowedPaths([root]).allows(str(path))]
        exposed += [folder for folder in state_folders if AllowedPaths([str(folder)]).allows(root)]
        for path in [path for path in exposed if path not in tenant.secret_files][:1]:
            reason = f"{root} would let the tenant read in {path}, which is the daemon's or another tenant's."
            fix = "Allow a folder that has only models and data, or move those files out of it."
            yield Problem(code="BAD_TENANTS", field=f"tenants.{tenant.name}.allow_paths", reason=reason, fix=fix)


def _entries(path: Path) -> dict[str, dict[str, Any]]:
    try:
        document = yaml.load(path.read_bytes(), StrictLoader)
    except OSError as error:
        raise refusal("BAD_TENANTS", f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, and the file may be a token file.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise refusal("BAD_TENANTS", f"{path}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise refusal("BAD_TENANTS", f"{path} is not a YAML file in UTF-8.", f"For example: {EXAMPLE}") from None
    if not isinstance(document, dict) or [*document] != ["tenants"] or not isinstance(document["tenants"], dict):
        reason = f"{path} must have the one key `tenants`, with each tenant's name under it."
        raise refusal("BAD_TENANTS", reason, f"For example: {EXAMPLE}")
    for name, values in document["tenants"].items():
        if not TENANT_NAME.fullmatch(name or "") or name in (ADMIN, DAEMON):
            fix = f"Use up to 40 lower-case letters, digits, dashes and underscores, other than {ADMIN} and {DAEMON}."
            raise refusal("BAD_TENANTS", f"{name!r} cannot be a tenant's name.", fix)
        if not isinstance(values, dict):
            raise refusal("BAD_TENANTS", f"Tenant {name} needs keys under it.", f"For example: {EXAMPLE}")
    return dict(document["tenants"])


def _reader(key: str, folder: Path) -> Callable[[Any], Any]:
    secret = partial(_secret_file, folder)
    scalars: dict[str, Callable[[str], Any]] = {
        "token_file": secret,
        "read_token_file": secret,
        "hub_token_file": secret,
        "aws_credentials_file": secret,
        "gcs_credentials_file": partial(_service_account_key, folder),
        "wandb_key_file": secret,
        "s3_endpoint": _endpoint,
        "max_devices": partial(_whole_number, 1),
        "max_queue": partial(_whole_number, 1),
        "max_disk": _size_with_unit,
        "max_run_time": _time_with_unit,
        "max_priority": partial(_whole_number, 0),
        "may_preempt": _boolean,
        "keep_runs": partial(_whole_number, 0),
        "keep_runs_for": _time_with_unit,
    }
    lists: dict[str, Callable[[str], Any]] = {"allow_paths": partial(_location, folder), "keep_labelled": label_rule}
    if key in scalars:
        return lambda value: scalars[key](_text(value))
    if key in lists:
        return lambda value: tuple(lists[key](_text(each)) for each in (value if isinstance(value, list) else [value]))
    known = [*scalars, *lists]
    close = difflib.get_close_matches(str(key), known, n=1)
    raise ValueError("There is no such key. " + (f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."))


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("It needs a single value. For the default, leave the key out.")
    return value.strip()


def _whole_number(low: int, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < low:
        raise ValueError(f"{text!r} is not a whole number of at least {low}.")
    return int(text)


def _time_with_unit(text: str) -> float:
    if text[-1].isdigit():
        raise ValueError(f"{text!r} has no unit. Give a time such as 90s, 30m, 12h or 7d.")
    return seconds(text)


def _size_with_unit(text: str) -> int:
    if text[-1].isdigit():
        raise ValueError(f"{text!r} has no unit. Give a size such as 500GB or 1.5TiB.")
    return byte_count(text)


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false.")
    return BOOLEANS[text.lower()]


def _endpoint(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError("It must begin with https:// or http://.")
    return text


def _location(folder: Path, text: str) -> str:
    if fault := root_error(text):
        raise ValueError(fault)
    return text if "://" in text else str(folder / Path(text).expanduser())


def _service_account_key(folder: Path, text: str) -> Path:
    path = _secret_file(folder, text)
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(path.read_text("utf-8"))["type"] == "service_account":
            return path
    raise ValueError("It must name a service account's JSON key, as `gcloud iam service-accounts keys create` writes.")


def _secret_file(folder: Path, text: str) -> Path:
    """The error does not quote `text`, which may be the secret itself."""
    try:
        (path := folder / Path(text).expanduser()).read_text("utf-8")
    except (OSError, ValueError) as error:
        why = why_unreadable(error)
        raise ValueError(f"The file that it names cannot be read: {why}. A relative path starts at {folder}.") from None
    return path
