"""Small videos of a moving square, saved in the ways that phones and editors do."""

import io
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from tests.support.data import CAPTIONS

LOSSLESS = {"container": "matroska", "codec": "ffv1", "pixels": "bgr0"}
SMOOTH_COLOURS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def moving_square(count, size=(32, 32), step=2, seed=0):
    """A white square moves right, on a background whose top and bottom halves have two colours."""
    (width, height), side = size, min(size) // 4
    background = np.random.default_rng(seed).integers(20, 160, (2, 1, 3), dtype=np.uint8)
    frames = np.tile(background[np.arange(height) * 2 // height], (count, 1, width, 1))
    for index, frame in enumerate(frames):
        left = index * step % (width - side)
        frame[side : 2 * side, left : left + side] = 255
    return frames


def square_position(frame):
    """The mean column of its brightest pixels."""
    brightness = np.asarray(frame, dtype=float).min(axis=2)
    return np.argwhere(brightness > 0.9 * brightness.max())[:, 1].mean()


def numbered(count, size=(32, 32)):
    """Each frame is a grey that tells its number."""
    return np.tile(np.arange(count, dtype=np.uint8)[:, None, None, None] * (240 // count), (1, size[1], size[0], 3))


def encoded(frames, fps=16, container="mp4", codec="libx264", pixels="yuv420p", **how):
    """`how` may have `times`, `colours` for the reformatter, `prepare` for the stream, `sound` and FFmpeg `options`."""
    quality = {"libx264": {"crf": "4"}, "libx265": {"x265-params": "crf=4:log-level=none"}}.get(codec, {})
    quality = {"crf": "4", "b": "0"} if codec == "libvpx-vp9" else quality
    with av.open(data := io.BytesIO(), "w", container, how.get("muxing", {})) as file:
        stream = file.add_stream(codec, Fraction(fps).limit_denominator(1001), quality | how.get("options", {}))
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        stream.codec_context.time_base = base = Fraction(1, 1000) if "times" in how else 1 / stream.average_rate
        how.get("prepare", lambda stream: None)(stream)
        sound = file.add_stream("aac", 8000, layout="mono") if "sound" in how else None
        for index, pixel_values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixel_values), how.get("given", "rgb24"))
            frame = VideoReformatter().reformat(frame, format=pixels, **how.get("colours", {}))
            frame.time_base, frame.pts = base, round(1000 * how["times"][index]) if "times" in how else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * how["sound"]), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*sound.encode(silence), *sound.encode()])
    return data.getvalue()


def gif(frames, milliseconds):
    first, *others = map(Image.fromarray, frames)
    first.save(data := io.BytesIO(), "GIF", save_all=True, append_images=others, duration=milliseconds)
    return data.getvalue()


def decoded(path):
    with av.open(path) as file:
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation=SMOOTH_COLOURS) for frame in file.decode(video=0)]
        )


def write_videos(folder, lengths=(9, 9, 9), size=(32, 32)):
    """Without loss, so that video n is `moving_square(length, size, seed=n)`."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, length in enumerate(lengths):
        (folder / f"clip-{index}.mkv").write_bytes(encoded(moving_square(length, size, seed=index), **LOSSLESS))
        (folder / f"clip-{index}.txt").write_text(CAPTIONS[index % len(CAPTIONS)])
    return folder
