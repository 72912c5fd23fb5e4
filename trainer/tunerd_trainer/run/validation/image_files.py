"""The files of a validation: a PNG for an image, and an MP4 that browsers play for a clip."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from PIL import Image

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.clips import Span
from tunerd_trainer.data.videos import EncodedVideo

CLIP_SUFFIX = ".mp4"
SCORED_FRAMES = 4  # A clip is scored, and shown to trackers, by this many evenly spaced frames.


def write_frames(frames: Sequence[Image.Image], folder: Path, stem: str, fps: float) -> str:
    """Returns the file's name."""
    if len(frames) == 1:
        frames[0].save(folder / f"{stem}.png")
        return f"{stem}.png"
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

    with (folder / f"{stem}{CLIP_SUFFIX}").open("w+b") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "yuv420p"
        encoder = stream.codec_context
        encoder.thread_count = 1  # So that the same frames give the same file, and a drift of 0.
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        for frame in map(av.VideoFrame.from_image, frames):
            yuv = VideoReformatter().reformat(
                frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
    return f"{stem}{CLIP_SUFFIX}"


def scored_frames(path: Path) -> list[Image.Image]:
    if path.suffix != CLIP_SUFFIX:
        with Image.open(path) as image:
            return [image.convert("RGB")]
    video = EncodedVideo(path.read_bytes())
    whole = Span(0, video.frame_count, video.frame_count / video.seconds)
    return list(video.pictures(whole, Size(1, 1), "white", SCORED_FRAMES))
