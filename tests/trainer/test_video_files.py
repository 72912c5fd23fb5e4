"""Videos as people save them give the frames that were put in. Unusable ones are named, with the reason."""

import io
import socket
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.scans import delimited, in_parquet, png, write_files
from tests.support.shards import tar_of
from tests.support.videos import LOSSLESS, encoded, gif, moving_square, numbered
from tunerd import load_spec
from tunerd_trainer.core.buckets import Canvas
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data import video_files
from tunerd_trainer.data.contact_sheet import GAP, SIDE, draw_contact_sheet
from tunerd_trainer.data.reading import read_frames
from tunerd_trainer.data.samples import View, covering_views
from tunerd_trainer.data.scanner import Scanner
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.data.videos import open_video
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.defaults import fill_datasets
from tunerd_trainer.storage.paths import Storage

CLEAN = moving_square(9, (64, 32), step=4)
BT709, YCGCO, BT2020, LIMITED, FULL = 1, 8, 9, 1, 2


@pytest.fixture
def scan(tmp_path):
    def scan(files, path="", family="wan", **keys):
        write_files(tmp_path / "data", files)
        defaults = {"frames": 9, "fps": 16, "clip_start": "0", "resolution": "64x32", "caption": "a square"}
        (dataset,) = load_spec({"datasets": [{"path": tmp_path / "data" / path, **defaults | keys}]}).datasets
        fill_datasets([dataset], "", None)
        layout = SimpleNamespace(canvas=Canvas(8, 32, frame_multiple=4), family=FAMILIES[family])
        return Scanner(layout, tmp_path / "cache", Reporter()).scan(dataset, "datasets", 0)

    return scan


@pytest.fixture
def frames_of(tmp_path):
    def frames_of(sample, **view):
        (frames,) = read_frames(Storage(tmp_path), View(sample, "", **view).crops())
        return np.stack(frames).astype(int)

    return frames_of


def tagged(**tags):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in tags.items()]


def in_colours(matrix, span, **more):
    colours = {"dst_colorspace": matrix, "dst_color_range": span}
    return encoded(CLEAN, colours=colours, prepare=tagged(colorspace=matrix, color_range=span), **more)


def with_matrix(stored, a, b, c, d):
    """Writes the display matrix into the track's header, as a phone does."""
    data = encoded(stored)
    start = data.index(b"tkhd") + 44
    return data[:start] + struct.pack(">9i", *(n << 16 for n in (a, b, 0, c, d, 0, 0, 0)), 1 << 30) + data[start + 36 :]


def error_of(found, expected):
    return np.abs(found - expected).mean(axis=(1, 2, 3)).max()


SAVED = {
    "h264.mp4": lambda: encoded(CLEAN),
    "UPPER.MOV": lambda: encoded(CLEAN, container="mov"),
    "vp9.webm": lambda: encoded(CLEAN, container="webm", codec="libvpx-vp9"),
    "recorded-live.webm": lambda: encoded(CLEAN, container="webm", codec="libvpx-vp9", muxing={"live": "1"}),
    "h264.mkv": lambda: encoded(CLEAN, container="matroska"),
    "really-mkv.mp4": lambda: encoded(CLEAN, container="matroska"),
    "fragmented.mp4": lambda: encoded(CLEAN, muxing={"movflags": "frag_keyframe+empty_moov"}),
    "hevc-10-bits.mp4": lambda: encoded(CLEAN, codec="libx265", pixels="yuv420p10le"),
    "prores.mov": lambda: encoded(CLEAN, container="mov", codec="prores_ks", pixels="yuv422p10le"),
    "full-range.mp4": lambda: in_colours(BT709, FULL),
    "full-range-10-bits.mp4": lambda: in_colours(BT709, FULL, pixels="yuv420p10le"),
    "limited-range.mp4": lambda: in_colours(BT709, LIMITED),
    "longer-sound.mp4": lambda: encoded(CLEAN, sound=3),
    "longer-sound.mkv": lambda: encoded(CLEAN, container="matroska", sound=3),
    "late-start.mkv": lambda: encoded(CLEAN, container="matroska", times=5 + np.arange(9) / 16),
    "upright-phone.mp4": lambda: with_matrix(np.rot90(CLEAN, 1, (1, 2)), 0, 1, -1, 0),
    "other-side.mp4": lambda: with_matrix(np.rot90(CLEAN, -1, (1, 2)), 0, -1, 1, 0),
    "upside-down.mp4": lambda: with_matrix(CLEAN[:, ::-1, ::-1], -1, 0, 0, -1),
    "mirrored.mp4": lambda: with_matrix(CLEAN[:, :, ::-1], -1, 0, 0, 1),
    "narrow-pixels.mp4": lambda: encoded(
        CLEAN.repeat(2, axis=2), prepare=tagged(sample_aspect_ratio=av.AVRational(1, 2))
    ),
    "animated.gif": lambda: gif(CLEAN, [60, 60, 70, 60, 60, 60, 70, 60, 60]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_video_as_people_save_it_gives_its_frames(name, scan, frames_of):
    scanned = scan({name: SAVED[name]()})

    assert scanned.skips == []
    (sample,) = scanned.samples
    assert (sample.source, sample.shape) == ((64, 32), (64, 32, 9))
    frames = frames_of(sample)
    assert error_of(frames, CLEAN) < 3 < error_of(frames[1:], CLEAN[:-1])
    assert np.abs(frames - CLEAN)[:, [2, -2]].max() <= 4  # Away from the edges, which chroma subsampling blurs.


def test_odd_sizes_are_scaled_and_cropped_as_an_image_is(scan, frames_of):
    odd = moving_square(9, (71, 33))
    Image.fromarray(odd[4]).save(still := io.BytesIO(), "PNG")

    video, image = scan({"a.mkv": encoded(odd, **LOSSLESS), "b.png": still.getvalue()}).samples

    for view in ({}, {"place": 0, "flipped": True}):
        assert np.array_equal(frames_of(video, **view)[4], frames_of(image, **view)[0])


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), BT709), ((640, 480), 5)])
def test_a_file_that_names_no_colour_matrix_is_read_as_players_do(size, matrix, scan, frames_of):
    green = np.full((1, size[1], size[0], 3), (30, 200, 60), np.uint8)
    data = encoded(green, colours={"dst_colorspace": matrix, "dst_color_range": LIMITED})

    (sample,) = scan({"a.mp4": data}, frames=1).samples

    assert np.abs(frames_of(sample) - green[0, 0, 0]).max() <= 3


@pytest.mark.parametrize(("transfer", "signals"), [(18, (0.38, 0.75, 0.9, 1)), (16, (0.38, 0.58, 0.68, 0.75))])
def test_hdr_has_the_greys_of_sdr_and_keeps_its_highlights(transfer, signals, scan, frames_of):
    """ITU-R BT.2408 gives HLG's and PQ's signals for a grey card, which has 26 of white's 203 nits, and for white."""
    greys = (np.repeat(signals, 16) * 65535).astype(np.uint16)
    tags = tagged(color_trc=transfer, color_primaries=BT2020, colorspace=BT2020)
    data = encoded([np.tile(greys[:, None], (32, 1, 3))], pixels="yuv420p10le", given="rgb48le", prepare=tags)

    (sample,) = scan({"iphone.mov": data}, frames=1).samples

    card, white, bright, brightest = frames_of(sample)[0, 16, 8::16, 1]
    assert card == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert 220 < white < bright < brightest < 255


@pytest.mark.parametrize(("container", "codec", "pixels"), [("mov", "png", "rgba"), ("webm", "libvpx-vp9", "yuva420p")])
def test_transparent_pixels_show_the_background(container, codec, pixels, scan, frames_of):
    data = encoded(np.zeros((9, 32, 64, 4), np.uint8), container=container, codec=codec, pixels=pixels, given="rgba")

    (sample,) = scan({f"a.{container}": data}, background="#ff0000").samples

    assert (frames_of(sample) == (255, 0, 0)).all()


@pytest.mark.parametrize(
    ("fps", "start", "expected"),
    [
        (32, "0", [0, 2, 4, 6, 8]),
        (30, "0", [0, 2, 3, 5, 7]),
        (8, "0", [0, 0, 1, 1, 2]),
        (16, "2.5", [40, 41, 42, 43, 44]),
    ],
)
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_each_frame_is_the_one_on_screen_at_its_time(fps, start, expected, container, scan, frames_of):
    data = encoded(numbered(48, (64, 32)), fps, container, options={"x264-params": "keyint=6:open-gop=1:scenecut=0"})

    scanned = scan({"a.mp4": data}, frames=5, clip_start=start)

    assert np.round(frames_of(scanned.samples[0]).mean(axis=(1, 2, 3)) / 5).tolist() == expected
    assert any("repeat frames" in note for note in scanned.notes) == (fps < 16)


def test_a_variable_frame_rate_is_played_by_its_timestamps(scan, frames_of):
    data = encoded(numbered(8, (64, 32)), times=[0, 0.02, 0.04, 0.06, 0.3, 0.32, 0.49, 0.6])

    (sample,) = scan({"screen.mp4": data}).samples

    assert np.round(frames_of(sample).mean(axis=(1, 2, 3)) / 30).tolist() == [0, 3, 3, 3, 3, 4, 5, 5, 6]


def test_frames_that_an_editor_trimmed_off_are_not_shown(scan, frames_of):
    data = encoded(numbered(12, (64, 32)), times=(np.arange(12) - 3) / 16)  # The muxer writes an edit list.

    (sample,) = scan({"trimmed.mp4": data}).samples

    assert np.round(frames_of(sample).mean(axis=(1, 2, 3)) / 20).tolist() == list(range(3, 12))


def cut_without_encoding(data, seconds, container):
    """As `ffmpeg -ss SECONDS -c copy` does: from the keyframe before. An MP4's edit list hides the frames between."""
    with av.open(io.BytesIO(data)) as source, av.open(cut := io.BytesIO(), "w", container) as file:
        stream = file.add_stream_from_template(video := source.streams.video[0])
        source.seek(offset := round(seconds / video.time_base), stream=video)
        for packet in (each for each in source.demux(video) if each.size):
            packet.pts, packet.dts, packet.stream = packet.pts - offset, packet.dts - offset, stream
            file.mux(packet)
    return cut.getvalue()


@pytest.mark.parametrize(("container", "cut"), [("mp4", 21), ("matroska", 16)])
@pytest.mark.parametrize("settings", ["open-gop=1:bframes=3:b-adapt=0", "open-gop=0"])
def test_a_file_that_was_cut_without_encoding_begins_at_the_cut(container, cut, settings, scan, frames_of):
    frames = moving_square(48, (64, 32), step=1)
    whole = encoded(frames, options={"x264-params": f"keyint=16:scenecut=0:{settings}"})

    (sample,) = scan({"cut.mp4": cut_without_encoding(whole, cut / 16, container)}).samples

    earlier, error, later = (error_of(frames_of(sample), frames[first:][:9]) for first in (cut - 1, cut, cut + 1))
    assert error < min(3, earlier, later)


def test_random_starts_reach_from_the_first_frame_to_the_last(scan, frames_of):
    (sample,) = scan({"a.mp4": encoded(numbered(21, (64, 32)))}, frames=5, clip_start="random").samples

    clips = [frames_of(sample, start=view.start).mean(axis=(1, 2, 3)) / 11 for view in covering_views(sample)]

    assert np.round(clips).tolist() == [list(range(first, first + 5)) for first in (0, 4, 8, 12, 16)]


def test_a_shorter_video_gives_the_longest_clip_that_it_can_or_is_named(scan):
    files = {f"{count:02}.mp4": encoded(numbered(count)) for count in (4, 5, 8, 9, 40)} | {"still.png": png(0)}
    files["still.gif"] = gif(numbered(1), 100)

    strict, lenient = scan(files), scan(files, min_frames=5)

    assert [each.shape.frames for each in strict.samples] == [9, 9, 1, 1]
    assert [each.shape.frames for each in lenient.samples] == [5, 5, 9, 9, 1, 1]
    assert "`frames` asks for 9 frames, and its 0.50 s give 8 at 16 fps; set `min_frames`" in strict.skips[-1].reason
    assert [skip.name[-6:] for skip in lenient.skips] == ["04.mp4"]
    assert any("only 0.6 s are used" in note and "40.mp4" in note for note in strict.notes)


def noise(count):
    return np.random.default_rng(0).integers(0, 256, (count, 32, 64, 3), dtype=np.uint8)


def overwritten(data):
    return data[: len(data) // 3] + bytes(len(data) // 4) + data[len(data) // 3 + len(data) // 4 :]


def only_sound():
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux([*stream.encode(silence), *stream.encode()])
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.mp4", lambda: b"", "the file is empty"),
        ("a.mp4", lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.mp4", lambda: b"<html>Please log in</html>", "not a video in a known format"),
        ("a.mp4", lambda: encoded(noise(40))[:40_000], "damaged or incomplete"),
        ("a.mkv", lambda: encoded(noise(40), container="matroska")[:40_000], "cut off after"),
        ("a.mp4", lambda: overwritten(encoded(noise(9))), "damaged"),
        ("a.mp4", only_sound, "no video track"),
        ("a.mov", lambda: encoded(noise(9), container="mov", codec="svq1", pixels="yuv410p"), "convert it to H.264"),
        ("a.mp4", lambda: encoded(CLEAN, prepare=tagged(colorspace=YCGCO)), "convert it to BT.709"),
        ("a.avi", lambda: encoded(noise(9), container="avi"), "convert it to MP4"),
    ],
)
def test_an_unusable_video_is_named_with_its_reason(name, content, reason, scan):
    scanned = scan({name: content(), "good.mp4": encoded(CLEAN)})

    (skip,) = scanned.skips
    assert (skip.name.endswith(name), len(scanned.samples)) == (True, 1)
    assert reason in skip.reason


@settings(max_examples=60)
@given(st.sampled_from(["h264.mp4", "vp9.webm", "animated.gif"]), st.floats(0.02, 1), st.binary(min_size=1, max_size=8))
def test_any_damage_is_a_reason_or_still_decodes(name, place, junk):
    data, span = SAVED[name](), SimpleNamespace(times=lambda *_: [0.01, 0.2, 0.5])
    start = int(place * len(data))
    try:
        video = open_video(Location(name), data[:start] + junk + data[start + len(junk) :], 16)
        size = video and video.size_of(span)
    except ValueError as error:
        reason = str(error)
    else:
        reason = "the video is whole"
        assert not video or len(list(video.pictures(span, size, "white"))) == 3
    assert reason.startswith(("the video", "the file"))


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("MAX_FRAME_PIXELS", 64 * 32 - 1, "frames have more than 2,047 pixels"),
        ("MAX_PACKETS", 5, "more than 5 packets"),
        ("MAX_DECODED_PIXELS", 64 * 32 * 8, "takes too long to decode"),
    ],
)
def test_decoding_is_bounded(limit, value, reason, scan, monkeypatch):
    monkeypatch.setattr(video_files, limit, value)

    assert reason in scan({"a.mp4": encoded(CLEAN)}).skips[0].reason


def test_a_clip_late_in_a_long_video_decodes_only_from_a_keyframe_near_it(scan, monkeypatch):
    monkeypatch.setattr(video_files, "MAX_DECODED_PIXELS", 64 * 32 * 30)
    data = encoded(moving_square(200, (64, 32)), options={"g": "8"})

    assert len(scan({"a.mp4": data}, clip_start="11").samples) == 1


def referring_to(path):
    """A QuickTime reference movie, whose one track says that its data is in the file `path`."""

    def box(kind, content):
        return struct.pack(">I", 8 + len(content)) + kind + content

    data, name = encoded(CLEAN, container="mov"), str(path).encode()
    record = bytes(4 + 10 + 28 + 12 + 64 + 16) + struct.pack(">2H", 1, 1) + bytes(16)
    alias = box(b"alis", record + struct.pack(">2H", 2, len(name)) + name + bytes(len(name) % 2) + b"\xff\xff\0\0")
    start = data.index(b"url ", data.rindex(b"dref")) - 4
    changed = bytearray(data[:start] + alias + data[start + 12 :])
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        place = data.rindex(parent) - 4
        struct.pack_into(">I", changed, place, struct.unpack_from(">I", data, place)[0] + len(alias) - 12)
    return bytes(changed)


def test_a_file_cannot_make_the_decoder_open_another_file_or_an_address(scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (secret := tmp_path / "secret.mov").write_bytes(encoded(CLEAN, container="mov"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp4"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
        files = {"address.mp4": playlist(address), "file.mp4": playlist(secret), "reference.mov": referring_to(secret)}
        files["concat.mp4"] = "ffconcat version 1.0\nfile secret.mov\n"

        scanned = scan(files)

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (scanned.samples, len(scanned.skips)) == ([], 4)
    with av.open(io.BytesIO(files["concat.mp4"].encode())) as plain:  # Without the guard, such a file does work.
        assert next(iter(plain.streams.video)).width == 64


def frame_files(folder, frames=CLEAN):
    def as_png(frame):
        Image.fromarray(frame).save(data := io.BytesIO(), "PNG")
        return data.getvalue()

    return {f"{folder}/frame{number}.png": as_png(frame) for number, frame in enumerate(frames, 7)}


def test_a_folder_with_a_caption_beside_it_is_a_video_in_the_order_of_its_numbers(scan, frames_of):
    stills = {"photos/1.png": png(1), "photos/1.txt": "a still", "photos.txt": "not for a clip"}

    still, clip = scan(
        frame_files("walk") | {"walk.txt": "walking", "walk/.DS_Store": "x"} | stills, caption=""
    ).samples

    assert [(each.captions, each.shape.frames) for each in (still, clip)] == [(("a still",), 1), (("walking",), 9)]
    assert np.array_equal(frames_of(clip), CLEAN)


def test_folders_of_frames_without_captions_are_stills_with_a_note_until_the_key_says_otherwise(scan):
    files = frame_files("walk") | frame_files("run")

    assert any("frame_folders: true`: run, walk" in note for note in scan(files).notes)
    assert [len(scan(files, frame_folders=each).samples) for each in (False, True)] == [18, 2]
    assert [each.shape.frames for each in scan(files, "walk", frame_folders=True).samples] == [9]
    assert any("frame_folders: true`: walk" in note for note in scan(files, "walk").notes)


@pytest.mark.parametrize(
    ("beside", "keys"),
    [
        ({"walk.v2.txt": "walking"}, {"frames": 1}),
        ({"walk.v2.txt": "walking"}, {"caption": "for all"}),
        ({"walk.txt": "of another name"}, {}),
        ({"walk.v2.txt": "of the image", "walk.v2.png": png(0)}, {}),
    ],
)
def test_a_folder_stays_stills_unless_a_caption_file_is_read_for_it(beside, keys, scan):
    scanned = scan(frame_files("walk.v2") | beside, **{"caption": "", "default_caption": "a square"} | keys)

    assert [each.clip for each in scanned.samples if "frame" in each.target.location.path] == [None] * 9


def test_stills_that_are_probably_not_meant_are_named(scan):
    files = {"a.mp4": encoded(CLEAN), "a.png": png(0), "b.png": png(1)}

    from_text, from_image = (" ".join(scan(files, family=family).notes) for family in ("wan", "wan-i2v"))

    assert from_text.endswith("named as a video is, and are trained on as well: a.png.")
    assert "first frame: a.png, b.png." in from_image.replace(from_text, "")


def test_a_videos_mask_is_an_image_with_its_name_and_never_its_alpha(scan, tmp_path):
    write_files(tmp_path / "masks", {"a.mp4.png": png(0, (64, 32))})

    (masked,) = scan({"a.mp4": encoded(CLEAN)}, masks=tmp_path / "masks").samples

    assert masked.assets[1].role == "mask"
    assert "works only on images" in scan({}, alpha_mask=True).skips[0].reason


@pytest.mark.parametrize(
    "table",
    [
        "a.mp4,a square\n",
        "My clips\nvideo;caption\na.mp4;a square\n",
        "clip,file_name,caption\n7,a.mp4,a square\n",
        "video,file_name,caption\nwhole-film.mp4,a.mp4,a square\n",
        "file_name,clip,caption\nthumbnail.png,a.mp4,a square\n",
        "image,video,caption\nthumbnail.png,a.gif,a square\n",
    ],
)
def test_a_tables_videos_are_found_whatever_its_other_columns(table, scan):
    files = {"a.mp4": encoded(CLEAN), "a.gif": SAVED["animated.gif"](), "clips.csv": table}

    (sample,) = scan(files, "clips.csv", caption="").samples

    assert (sample.captions, sample.shape.frames) == (("a square",), 9)


def test_stray_quotes_cannot_swallow_a_videos_row(scan):
    table = 'video,caption\na.mp4,"one\nb.mp4,two"\n'

    with pytest.raises(ProblemError, match="quote in line 2"):
        scan({"a.mp4": encoded(CLEAN), "clips.csv": table}, "clips.csv", caption="")


def test_a_folder_is_named_for_a_frame_that_is_damaged_of_another_size_or_changed(scan, frames_of, tmp_path):
    files = frame_files("a") | frame_files("b") | frame_files("c") | {"a/frame9.png": "x", "b/frame9.png": png(0)}

    scanned = scan(files, frame_folders=True)
    (tmp_path / "data" / "c" / "frame9.png").unlink()

    damaged, mixed = (skip.reason for skip in scanned.skips)
    assert ("frame9.png is unusable" in damaged, "differ in size: 64x32 and 32x32" in mixed) == (True, True)
    with pytest.raises(ProblemError, match="has changed or been removed"):
        frames_of(scanned.samples[0])


@pytest.mark.parametrize(
    "name", ["captions.csv", "embedded.parquet", "00000.tar", "plain.tar"], ids=["table", "bytes", "shard", "archive"]
)
def test_tables_shards_and_archives_have_videos_too(name, scan, frames_of):
    data = encoded(CLEAN, **LOSSLESS)
    files = {
        "captions.csv": delimited(("image", "video_path", "caption"), [("thumbnail.png", "a.mkv", "a square")]),
        "embedded.parquet": in_parquet(video=[data], caption=["a square"]),
        "00000.tar": tar_of([("a.mkv", data), ("a.png", png(0)), ("a.txt", b"a square")]),
        "plain.tar": tar_of([("a.mkv", data), ("a.txt", b"a square")]),
    }

    (sample,) = scan({name: files[name], "a.mkv": data}, name, caption="").samples

    assert (sample.captions, np.array_equal(frames_of(sample), CLEAN)) == (("a square",), True)


def test_the_contact_sheet_shows_a_strip_from_the_first_frame_to_the_last(scan, tmp_path):
    samples = scan({"a.mkv": encoded(numbered(9, (64, 32)), **LOSSLESS), "b.png": png(0)}).samples

    sheet = Image.open(io.BytesIO(draw_contact_sheet(Storage(tmp_path), samples)))

    greys = [sheet.getpixel((GAP + cell * (SIDE + GAP) + SIDE // 2, SIDE))[0] for cell in range(4)]
    assert greys == [26 * number for number in (0, 2, 5, 8)]
