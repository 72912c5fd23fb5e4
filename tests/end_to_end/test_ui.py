"""Who can use the live page's server. `tests/system/test_browser.py` uses the page itself."""

import io
import json
import os
import subprocess
import urllib.error
import urllib.request
import zipfile
from urllib.parse import urlsplit

import pytest

from tests.support.daemon import cli, live_page
from tunerd_proto.v1 import RUN_STATE_PAUSED


def fetch(url, form=None, **headers):
    try:
        request = urllib.request.Request(
            url, form and form.encode(), {key.replace("_", "-"): value for key, value in headers.items()}
        )
        with urllib.request.urlopen(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def origin_of(url):
    return f"http://{urlsplit(url).netloc}"


def test_only_the_page_itself_can_read_or_drive_the_runs(daemon, spec_file):
    run = daemon.client.start(spec_file, paused=True)
    with live_page(daemon) as url:
        origin, form = origin_of(url), f"run={run.id}"
        refused = [
            fetch(f"{origin}/"),
            fetch(f"{origin}/wrong/resume", form, Origin=origin),
            fetch(url, Host=f"other.example:{urlsplit(url).port}"),
            fetch(f"{url}resume", form),
            fetch(f"{url}resume", form, Origin="http://other.example"),
            fetch(f"{url}resume", form, Origin="http://127.0.0.1:1"),
            fetch(url, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="iframe"),
        ]

        assert [status for status, _ in refused] == [403] * len(refused)
        assert fetch(f"{url}resume?{form}")[0] == 404
        assert fetch(f"{url}image?{form}&name=validations/../log.txt")[0] == 404
        assert [fetch(f"{url}{page}")[0] for page in ("run?run=nobody", f"run?{form}&step=x", "compare")] == [
            404,
            400,
            400,
        ]
        assert run.status().state == RUN_STATE_PAUSED
        assert run.id.encode() in fetch(url.rstrip("/"))[1]
        assert fetch(f"{url}resume", form, Origin=origin)[0] == 200
    assert run.wait().step == 4


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused_even_with_the_address(daemon):
    def status_as(user, url):
        _, port = urlsplit(url).netloc.split(":")
        request = f"GET {urlsplit(url).path} HTTP/1.0\\r\\nHost: 127.0.0.1:{port}\\r\\n\\r\\n"
        script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf '{request}' >&3; head -n 1 <&3"
        return subprocess.run(["bash", "-c", script], user=user, cwd="/", capture_output=True).stdout.split()[1]

    with live_page(daemon) as url:
        assert [status_as(user, url) for user in (0, 65534)] == [b"200", b"403"]


def test_a_pipeline_is_downloaded_as_an_archive_of_the_same_files(daemon, make_spec, tmp_path):
    (run := daemon.client.start(make_spec("method=full"))).wait()

    with live_page(daemon) as url:
        answer = json.loads(fetch(f"{url}export", f"run={run.id}", Origin=origin_of(url))[1])
        archive = zipfile.ZipFile(io.BytesIO(fetch(url + answer["file"])[1]))

    saved = run.download(tmp_path / f"{run.id}-step-4")
    expected = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in saved}
    assert {name: archive.read(name) for name in archive.namelist()} == expected


def test_a_clip_is_served_in_the_parts_that_a_player_asks_for(daemon, make_spec):
    run = daemon.client.start(make_spec("steps=1", "validation={prompts: [a fox], frames: 5}", family="wan"))
    clip = run.wait().last_validation.images[0].artifact

    with live_page(daemon) as url:
        address = f"{url}image?run={run.id}&name={clip.name}&sha256={clip.sha256}"
        (_, whole), *parts = (fetch(address, Range=f"bytes={each}") for each in ("x", "0-1", "100-", "99999999-"))

    assert len(whole) == clip.size_bytes
    assert parts == [(206, whole[:2]), (206, whole[100:]), (200, whole)]


def test_the_page_needs_a_daemon():
    assert cli("ui", "--server", "unix:/nonexistent/socket").returncode == 4
