"""One interface to a video file and to a folder of frames. PyAV is imported only when a file needs it."""

import io
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from PIL import Image

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.core.clips import MAX_FRAMES, Span
from tunerd_trainer.data.images import decode
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.storage.interface import printable


class Video(Protocol):
    """Its methods raise ValueError if the part of the video that they read is damaged."""

    seconds: float
    frame_count: int

    def size_of(self, span: Span) -> Size:
        """Decodes all of the span, to find any damage."""

    def pictures(self, span: Span, bucket: Size, background: str, at_most: int = MAX_FRAMES) -> Iterator[Image.Image]:
        """The span's frames, or `at_most` evenly spaced ones. Each may be a resized copy, made for `bucket`."""


def open_video(location: Location, data: bytes, fps: float) -> Video | None:
    """None for an image, and for a file of one frame in an image's format. A folder's frames are played at `fps`."""
    if location.is_frame_folder:
        return FrameFolder(data, fps)
    from tunerd_trainer.data.video_files import container_of

    if not (container := container_of(data)):
        return None
    video = EncodedVideo(data)
    return None if container == "gif" and video.frame_count == 1 else video


class EncodedVideo:
    def __init__(self, data: bytes) -> None:
        from tunerd_trainer.data.video_files import VideoFile
        from tunerd_trainer.data.video_frames import FrameConverter

        self._file, self._converter_for = VideoFile(data), FrameConverter
        self.seconds, self.frame_count = self._file.seconds, self._file.frame_count

    def size_of(self, span: Span) -> Size:
        frames = self._file.frames_at(span.times())
        converter = self._converter_for(first := next(frames), self._file.pixel_aspect)
        converter.picture(first, Size(1, 1), "white")
        for _ in frames:
            pass
        return converter.size

    def pictures(self, span: Span, bucket: Size, background: str, at_most: int = MAX_FRAMES) -> Iterator[Image.Image]:
        frames = self._file.frames_at(span.times(at_most))
        converter = self._converter_for(first := next(frames), self._file.pixel_aspect)
        return (converter.picture(frame, bucket, background) for frame in chain([first], frames))


class FrameFolder:
    """`data` is as `frame_folders.packed_frames` gives it."""

    def __init__(self, data: bytes, fps: float) -> None:
        self._archive, self._fps = zipfile.ZipFile(io.BytesIO(data)), fps
        self._frames = self._archive.infolist()
        self.seconds, self.frame_count = len(self._frames) / fps, len(self._frames)

    def size_of(self, span: Span) -> Size:
        first, *others = {Size(*each.size): None for each in self.pictures(span, Size(1, 1), "white")}
        if others:
            raise ValueError(f"the folder's frames differ in size: {first} and {others[0]}")
        return first

    def pictures(self, span: Span, bucket: Size, background: str, at_most: int = MAX_FRAMES) -> Iterator[Image.Image]:
        for frame in (self._frames[int(time * self._fps)] for time in span.times(at_most)):
            try:
                yield decode(frame.filename, self._archive.read(frame), background)
            except ValueError as error:
                raise ValueError(f"its frame {printable(frame.filename)} is unusable: {error}") from error
