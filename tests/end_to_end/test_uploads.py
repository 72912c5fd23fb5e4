import hashlib
import os
import shutil

import grpc
import pytest

from tests.support.daemon import Daemon
from tests.support.data import write_images
from tests.support.layouts import LAYOUTS, REFUSED, each, under, zipped
from tests.support.scans import beside, scan_dataset, write_files
from tunerd import RefusedError, load_spec
from tunerd_proto.v1.data_pb2 import UploadedFile, UploadListing
from tunerd_proto.v1.service_pb2 import UploadFilesRequest
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub
from tunerd_trainer.problems import ProblemError


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def send(daemon, *pieces):
    with grpc.insecure_channel(daemon.address) as channel:
        TunerServiceStub(channel).UploadFiles(UploadFilesRequest(sha256=name, data=data) for name, data in pieces)


def bytes_sent(client, spec):
    seen = [0]
    client.upload(spec, on_bytes=lambda done, total: seen.append(done))
    return seen[-1]


def test_start_and_swap_with_upload_need_no_shared_disk_and_give_the_same_weights(daemon, spec_file, tmp_path):
    first, second = (write_images(tmp_path / name, seed=seed) for seed, name in enumerate(("one", "two"), 200))
    rows = (f"{path},{path.with_suffix('.txt').read_text()}" for path in sorted(second.glob("*.png")))
    (table := second / "table.csv").write_text("\n".join(["image,text", *rows]))
    runs = {"sent": ["--upload"], "in-place": []}
    for run_id, flags in runs.items():
        started = daemon.cli("start", spec_file, f"--set=datasets[0].path={first}", "--id", run_id, "--paused", *flags)
        swapped = daemon.cli("swap", run_id, spec_file, f"--set=datasets[0].path={table}", "--at-step=2", *flags)
        assert (started.returncode, swapped.returncode) == (0, 0), started.stderr + swapped.stderr
        if flags:  # Out of the daemon's sight, before it scans the first datasets or encodes them.
            moved = [folder.rename(f"{folder}-moved") for folder in (first, second)]
        daemon.client.run(run_id).resume()
        assert daemon.client.run(run_id).wait().dataset_revision == 2
        for folder in moved if flags else ():
            folder.rename(str(folder).removesuffix("-moved"))

    assert daemon.weights(daemon.client.run("sent")) == daemon.weights(daemon.client.run("in-place"))


def test_only_what_the_daemon_lacks_is_sent(daemon, make_spec, tmp_path):
    data = write_images(tmp_path / "data", seed=210)
    (data / "large.png").write_bytes(os.urandom(5 * 2**20))
    for name in (".env", "latents.npz"):
        (data / name).write_bytes(name.encode())
    spec = make_spec(f"datasets[0].path={data}")

    first, again = bytes_sent(daemon.client, spec), bytes_sent(daemon.client, spec)
    (data / "000.txt").write_text("a new caption")

    assert (first > 5 * 2**20, again) == (True, 0)
    assert 0 < bytes_sent(daemon.client, spec) < 5000  # The caption, and the list of files.
    assert not {sha256(b".env"), sha256(b"latents.npz")} & {path.name for path in daemon.state.rglob("*")}


@pytest.mark.parametrize("name", ["../outside.png", "/outside.png", "data/../../outside.png"])
def test_an_uploaded_name_cannot_leave_its_folder(name, daemon, images, make_spec):
    data = (images / "000.png").read_bytes()
    listing = UploadListing(files=[UploadedFile(name=name.encode(), sha256=sha256(data))]).SerializeToString()
    send(daemon, (sha256(data), data), (sha256(listing), listing))

    with pytest.raises(RefusedError, match="does not stay within the upload"):
        daemon.client.start(make_spec(f"datasets[0].path=upload://{sha256(listing)}", "datasets[0].caption=x"))
    with pytest.raises(grpc.RpcError, match="is not a SHA-256"):
        send(daemon, (name, data))
    assert not list(daemon.state.parent.rglob("outside.png"))


def test_an_uploaded_table_reaches_no_file_on_the_daemons_disk(daemon, images, make_spec):
    table = f"image,text\n{images}/000.png,x\n{'../' * 20}{images}/001.png,y".encode()
    listing = UploadListing(files=[UploadedFile(name=b"t.csv", sha256=sha256(table))]).SerializeToString()
    send(daemon, (sha256(table), table), (sha256(listing), listing))

    found = daemon.client.inspect(make_spec(f"datasets[0].path=upload://{sha256(listing)}/t.csv"))

    assert (found.images, len(found.skipped)) == (0, 2)


def test_a_table_goes_with_the_images_that_it_names_and_no_others(daemon, make_spec, tmp_path):
    outside, inside = (write_images(tmp_path / name, seed=seed) for seed, name in enumerate(("a", "b/images"), 220))
    (table := tmp_path / "b" / "t.csv").write_text("image,text\n../a/000.png,x\nimages\\001.PNG,y\n002,z\ngone.png,w")
    spec = make_spec(f"datasets[0].path={table}")

    found = daemon.client.inspect(daemon.client.upload(spec))

    stored = {path.name for path in (daemon.state / "cache" / "uploads").glob("*/*")}
    sent = {path for path in tmp_path.rglob("*.png") if sha256(path.read_bytes()) in stored}
    assert sent == {outside / "000.png", inside / "001.png", inside / "002.png"}
    assert (found.images, found.skipped) == (3, daemon.client.inspect(spec).skipped)


def test_a_broken_link_is_named_as_it_is_without_an_upload(daemon, make_spec, tmp_path):
    (write_images(tmp_path) / "000.png").unlink()
    (tmp_path / "000.png").symlink_to("nowhere")

    found = daemon.client.inspect(daemon.client.upload(make_spec(f"datasets[0].path={tmp_path}")))

    assert (found.images, [each.name for each in found.skipped]) == (6, [f"{tmp_path}/000.png"])


def test_bytes_that_do_not_match_their_checksum_are_not_kept_but_whole_files_before_them_are(daemon):
    whole, claimed = os.urandom(9), sha256(os.urandom(9))

    with pytest.raises(grpc.RpcError, match="do not match that checksum"):
        send(daemon, (sha256(whole), whole[:4]), ("", whole[4:]), (claimed, b"other"))

    names = [path.name for path in (daemon.state / "cache" / "uploads").glob("*/*")]
    assert sha256(whole) in names
    assert not [name for name in names if claimed in name]


def test_an_upload_outlasts_a_restart_and_one_beyond_the_limit_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(40):
        (tmp_path / "data" / f"{index}.png").write_bytes(os.urandom(2**20))
    spec, daemon, restarts = load_spec({"datasets": tmp_path / "data"}), Daemon(tmp_path, "--max-upload=41MiB"), []

    def restart_once(done, total):
        if done > total // 2 and not restarts:
            restarts.append(daemon.stop())
            daemon.start()

    try:
        daemon.client.upload(spec, on_bytes=restart_once)
        assert (restarts, bytes_sent(daemon.client, spec)) == ([0], 0)
        shutil.copytree(tmp_path / "data", tmp_path / "copy")
        (tmp_path / "copy").rename(tmp_path / "data" / "more")
        with pytest.raises(RefusedError, match="--max-upload"):
            daemon.client.upload(spec)
        with pytest.raises(grpc.RpcError, match="--max-upload"):
            send(daemon, (sha256(b""), b""), *[("", bytes(2**20))] * 42)
    finally:
        daemon.close()


def test_conditioning_images_and_a_tables_image_folder_go_too(daemon, images, other_images, make_spec, tmp_path):
    (tmp_path / "t.csv").write_text("image,text\n000.png,a fox\n001.png,an owl")
    dataset = f"{{path: {tmp_path}/t.csv, image_folder: {images}, conditioning: {other_images}, resolution: 32}}"
    spec = make_spec("method=controlnet", f"datasets=[{dataset}]", family="sd")

    uploaded = daemon.client.upload(spec)

    assert uploaded.datasets[0].conditioning.startswith("upload://")
    assert daemon.weights(daemon.client.start(uploaded)) == daemon.weights(daemon.client.start(spec))


def outcome(dataset, cache):
    """What a scan decides a run's weights by, or else its refusal."""
    try:
        samples = scan_dataset(dataset, cache).samples
    except ProblemError as error:
        return [(problem.code, problem.fix) for problem in error.problems]
    return [([(asset.role, asset.sha256) for asset in each.assets], each.captions, each.repeats) for each in samples]


def test_any_layout_gives_the_same_samples_or_the_same_fix_once_uploaded(daemon, make_spec, tmp_path):
    masked = beside() | {"a-masklabel.png": beside()["b.png"], "t.csv": "image,text\na.png,x"}
    cases = [
        *LAYOUTS.values(),
        *(case[:2] for name, case in REFUSED.items() if name != "a table of another name"),  # It is not sent.
        (masked, {}),
        (beside() | {"b.txt": "", "d.png": beside()["a.png"]}, {"default_caption": "a fox"}),
        (beside() | under("rejects", beside()), {"subfolders": False}),
        (under("rejects", beside()), {"subfolders": False}),
        (
            beside() | each("m/{}.png") | {"metadata.csv": "image,text,mask\na.png,x,m/a.png"},
            {"subfolders": False, "mask_column": "mask"},
        ),
        (masked, {"path": "t.csv"}),
        (under("in", beside()) | {"m.zip": zipped(each("masks/{}.png"))}, {"path": "in", "masks": "m.zip"}),
        (LAYOUTS["an imagefolder with two image columns"][0], {"caption": "x"}),
    ]
    for number, (files, settings) in enumerate(cases):
        write_files(folder := tmp_path / str(number), files)
        paths = {key: f"{folder}/{path}" for key, path in ({"path": ""} | settings).items() if key in ("path", "masks")}
        spec = make_spec(*(f"datasets[0].{key}={value}" for key, value in (settings | paths).items()))

        uploaded = daemon.client.upload(spec).datasets[0]

        assert outcome(uploaded, daemon.state / "cache") == outcome(spec.datasets[0], tmp_path / "cache"), list(files)


def test_an_uploaded_zip_with_kohyas_metadata_gives_the_clean_folders_weights(daemon, make_spec, tmp_path):
    write_files(tmp_path, under("clean", beside()) | {"d.zip": zipped(under("fox", LAYOUTS["kohya's metadata"][0]))})
    clean, packed = (make_spec(f"datasets[0].path={tmp_path / name}") for name in ("clean", "d.zip"))

    uploaded = daemon.client.upload(packed)

    assert daemon.weights(daemon.client.start(uploaded)) == daemon.weights(daemon.client.start(clean))


def test_images_in_subfolders_that_are_not_read_are_counted_but_not_sent(daemon, make_spec, tmp_path):
    write_files(tmp_path / "data", beside() | {"rejects/a.png": (private := f"private {tmp_path}")})
    spec = make_spec(f"datasets[0].path={tmp_path / 'data'}", "datasets[0].subfolders=false")

    found = scan_dataset(daemon.client.upload(spec).datasets[0], daemon.state / "cache")

    assert found.notes == ["Images that are passed over, since `subfolders` is false: 1."]
    assert not any(private.encode() in path.read_bytes() for path in daemon.state.glob("cache/uploads/*/*"))


def test_a_dataset_of_generated_class_images_has_nothing_to_upload(daemon, make_spec):
    spec = make_spec("datasets[1].generate=2", "datasets[1].caption=a fox", "datasets[1].prior_preservation=1")

    assert daemon.client.upload(spec).datasets[1] == spec.datasets[1]


@pytest.mark.parametrize("settings", [[], ["datasets[0].caption=a fox"]])
def test_only_what_the_dataset_uses_leaves_the_machine(settings, daemon, make_spec, tmp_path):
    data = write_images(tmp_path / "data" / "train", [(32, 32)] * 3, seed=(300 + len(settings)))
    (data / "000.txt").write_text(caption := f"a fox in {tmp_path}")
    (data / "001.png").rename(data / "001")
    private = ("id_rsa", "train/tax.pdf", "train/notes.txt", "train/pay.csv", "train/pay.parquet", "train/000.psd")
    for name in (*private, "test/a.png", "train/000-condlabel.png"):
        (file := data.parent / name).parent.mkdir(exist_ok=True)
        file.write_text(f"private {file}")
    (data.parent / "metadata.csv").write_text("file_name,text\ntrain/002.png,a fox\ntest/a.png,an owl")
    spec = make_spec(f"datasets[0].path={data.parent}", *settings)

    uploaded = daemon.client.upload(spec)

    stored = b"".join(path.read_bytes() for path in daemon.state.glob("cache/uploads/*/*"))
    assert [words.encode() in stored for words in (f"private {tmp_path}", "id_rsa", caption)] == [
        False,
        False,
        not settings,
    ]
    sent, local = (daemon.client.inspect(each) for each in (uploaded, spec))
    assert (sent.images, sent.datasets[0].skipped) == (3, local.datasets[0].skipped)
