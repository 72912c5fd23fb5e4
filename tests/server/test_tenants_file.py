import math

import pytest

from tunerd_proto.v1 import Run
from tunerd_server.api.callers import Caller, Tokens
from tunerd_server.tenants.file import read_tenants, require_apart
from tunerd_server.tenants.retention import KeepRule, Retention, label_rule
from tunerd_server.tenants.tenant import Tenant
from tunerd_trainer.problems import ProblemError

TEXT = """tenants:
  "007":
    token_file: keys/red  # for CI
    allow_paths: [data, "s3://red"]
    max_disk: 1.5 GiB
    max_run_time: 12h
    may_preempt: yes
    keep_runs: 3
    keep_labelled: ci=true:3d
"""
DAY = 86400


@pytest.fixture
def read(tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "red").write_text("red-token")

    def read(text, encoding="utf-8"):
        (tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
        return read_tenants(tmp_path / "tenants.yaml", Retention(KeepRule(10, DAY), (label_rule("a:1"),)))

    return read


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_file_is_read_however_it_was_saved_with_paths_from_its_folder(encoding, ending, read, tmp_path):
    assert read(TEXT.replace("\n", ending), encoding) == [
        Tenant(
            "007",
            token_file=tmp_path / "keys" / "red",
            allow_paths=(f"{tmp_path}/data", "s3://red"),
            max_disk=1.5 * 2**30,
            max_run_time=12 * 3600,
            may_preempt=True,
            retention=Retention(KeepRule(3, DAY), (KeepRule(1, key="a"), KeepRule(math.inf, 3 * DAY, "ci", "true"))),
        )
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("max_disk", "max_disks", "Did you mean max_disk?"),
        ("keep_runs: 3", "max_disk: 1GB", "line 8: max_disk is given twice"),
        ("12h", "12", "has no unit"),
        ("1.5 GiB", "500", "has no unit"),
        ("keep_runs: 3", "keep_runs:", "leave the key out"),
        ("keep_runs: 3", "keep_runs: -1", "at least 0"),
        ('"007"', "admin", "cannot be a tenant's name"),
        ('"007"', "../x", "cannot be a tenant's name"),
        ('"007"', "Red", "lower-case"),
        ("token_file", "read_token_file", "has no token_file"),
        ("keys/red", "hunter2-the-token-itself", "cannot be read"),
        ("s3://red", "az://red", "neither a folder"),
        ("s3://red", "hf://datasets/red/fox@main", "40 hexadecimal digits"),
        ("    allow_paths: [data", "    gcs_credentials_file: keys/red\n    allow_paths: [data", "JSON key"),
        ("ci=true:3d", "ci=true", "not a rule such as"),
        ("tenants:", "teams:", "the one key `tenants`"),
    ],
)
def test_a_mistake_is_named(old, new, words, read):
    with pytest.raises(ProblemError) as refused:
        read(TEXT.replace(old, new))

    assert words in str(refused.value)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("root", ["", "state", "state/runs/@blue", "keys", "link"])
def test_no_tenant_may_be_allowed_the_state_folder_or_anothers_secret(root, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "state")
    private = ([tmp_path / "state"], [tmp_path / "keys" / "blue"])
    require_apart([Tenant("red", allow_paths=(str(tmp_path / "state-2"),))], *private)

    with pytest.raises(ProblemError, match="would let the tenant read"):
        require_apart([Tenant("red", allow_paths=(str(tmp_path / root),))], *private)


def test_a_token_names_its_holder_moves_with_no_restart_and_is_never_two_tenants(tmp_path):
    red, blue = tmp_path / "red", tmp_path / "blue"
    red.write_text("one # name: nightly ci\ntwo # an old secret")
    blue.write_text("three")
    tokens = Tokens(tenants := [Tenant("red", red), Tenant("blue", blue)])
    assert [tokens.caller(f"Bearer {each}").principal for each in ("one", "two")] == ["red/nightly ci", "red"]

    red.write_text("one")
    blue.write_text("two")
    assert tokens.caller("Bearer two") == Caller("blue")

    blue.write_text("one")
    for attempt in (lambda: tokens.caller("Bearer two"), lambda: tokens.caller("Bearer one")):
        with pytest.raises(ProblemError, match="does not know"):
            attempt()
    with pytest.raises(ProblemError, match="in common"):
        Tokens(tenants)


def test_retention_keeps_a_run_while_any_of_its_rules_does_and_does_not_count_pinned_runs():
    retention = Retention(KeepRule(count=1), tuple(map(label_rule, ("sweep:1", "ci=a:b:100s", "stage=prod:forever"))))
    runs = {
        "pinned": {},
        "plain": {},
        "other-value": {"stage": "dev"},
        "trial": {"sweep": "x"},
        "older-trial": {"sweep": "y"},
        "chosen-trial": {"sweep": "y", "stage": "prod"},
        "ci": {"ci": "a:b"},
    }
    ended = [
        Run(id=name, labels=labels, pinned=name == "pinned", end_time={"seconds": 5}) for name, labels in runs.items()
    ]

    expiries = {run.id: expiry for run, expiry in retention.expiries(ended)}

    forever = dict.fromkeys(("plain", "trial", "chosen-trial"), math.inf)
    assert expiries == forever | {"other-value": 0, "older-trial": 0, "ci": 105}
