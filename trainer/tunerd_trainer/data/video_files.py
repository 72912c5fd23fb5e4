"""Decodes a video file's bytes through PyAV. Every failure is a ValueError that says what is wrong with the file."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any, NoReturn

import av

from tunerd_proto.dataset_files import SIGNATURE

MAX_FRAME_PIXELS, MAX_PACKETS = 8192 * 4352, 1_000_000
MAX_DECODED_PIXELS = 2**35  # For one clip: 4,000 frames of 4K. A count, since a time limit would vary by machine.
# The first bytes choose the demuxer. FFmpeg's own guess could be a playlist, which names other files and addresses.
CONTAINERS = {"mov": rb"....(ftyp|moov|mdat|wide|free|skip)", "matroska": rb"\x1a\x45\xdf\xa3", "gif": rb"GIF8[79]a"}
DECODERS = "h264,hevc,libdav1d,vp8,vp9,mpeg4,mpeg2video,mjpeg,prores,dnxhd,cfhd,ffv1,png,qtrle,gif,rawvideo"
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's transparency.
DECODER_OPTIONS = {
    "codec_whitelist": ",".join([DECODERS, *ALPHA_DECODERS.values()]),
    "max_pixels": str(MAX_FRAME_PIXELS),
    "err_detect": "crccheck+explode",
}
MIN_FOUND_SHARE = 0.9  # Of the duration in the header, which may be rounded or count a little silence.


def container_of(data: bytes) -> str:
    """The name of FFmpeg's demuxer, or "" if `data` is not a video. HEIC and AVIF images begin as an MP4 does."""
    found = next((name for name, start in CONTAINERS.items() if re.match(start, data, re.DOTALL)), "")
    return "" if found == "mov" and SIGNATURE.match(data) else found


class VideoFile:
    """Times are in seconds from the first frame. They come from the packets, since a header may lack them."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with self._opened() as (container, stream):
            self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
            self._keyframes, times, end = _timeline(container, stream)
        self.frame_count, self._origin = len(times), min(times)
        self.seconds = end - self._origin

    def frames_at(self, times: Sequence[float]) -> Iterator[Any]:
        """PyAV's frame that is on screen at each of the ascending `times`."""
        wanted, shown = [self._origin + time for time in reversed(times)], None
        for frame in self._decode_from(wanted[-1]):
            while shown is not None and wanted and frame.time > wanted[-1]:
                wanted.pop()
                yield shown
            if not wanted:
                return
            shown = frame
        if shown is None:
            raise ValueError("the video is damaged: none of its frames can be decoded")
        yield from [shown] * len(wanted)

    def _decode_from(self, time: float) -> Iterator[Any]:
        # Frames after a keyframe may refer to those before it, so decoding begins one keyframe earlier. What that one's
        # own frames refer to is then missing, which is no damage. Nor is it in the part that was trimmed off a file.
        first, needed = [0, 0, *(number for number, start in self._keyframes if start <= time)][-2:]
        pixels = 0
        with self._opened() as (container, stream):
            decoder = _decoder_for(stream)
            for number, packet in islice(enumerate(container.demux(stream)), first, None):
                frames, may_fail = [], number < needed or _is_trimmed_off(packet, self._keyframes)
                with suppress(av.InvalidDataError) if may_fail else nullcontext():
                    frames = decoder.decode(packet)
                pixels += max(1, len(frames)) * decoder.width * decoder.height
                if pixels > MAX_DECODED_PIXELS:
                    raise ValueError("the clip takes too long to decode; save the video again at a smaller size")
                if any(frame.time is None or (frame.is_corrupt and number >= needed) for frame in frames):
                    raise ValueError("the video is damaged: a frame is incomplete")
                yield from frames

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        options = DECODER_OPTIONS | {"protocol_whitelist": "none", "max_streams": "100"}
        try:
            with av.open(
                io.BytesIO(self._data),
                "r",
                container_of(self._data),
                options,
                metadata_errors="ignore",
                io_open=_refuse_to_open,
            ) as container:
                yield container, _picture_stream(container)
        except MemoryError:  # The machine's fault, not the file's.
            raise
        except (av.FFmpegError, OSError, EOFError) as error:
            cause = str(getattr(error, "strerror", None) or error).lower()
            raise ValueError(f"the video is damaged or incomplete ({cause})") from error


def _picture_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None or av.stream.Disposition.attached_pic in stream.disposition:
        raise ValueError("the file has no video track")
    if not (decoder := stream.codec_context) or decoder.name not in DECODERS.split(","):
        raise ValueError("the video's codec is not supported; convert it to H.264")
    if decoder.width * decoder.height > MAX_FRAME_PIXELS:
        raise ValueError(f"the video's frames have more than {MAX_FRAME_PIXELS:,} pixels")
    return stream


def _decoder_for(stream: Any) -> Any:
    decoder = stream.codec_context
    if decoder.name in ALPHA_DECODERS and "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE")):
        decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    decoder.options, decoder.thread_count = dict(DECODER_OPTIONS), 1  # With threads, damage may go unreported.
    return decoder


def _timeline(container: Any, stream: Any) -> tuple[list[tuple[int, float]], list[float], float]:
    """Each keyframe's packet number and time, each frame's time, and when the last frame ends. Decodes nothing."""
    keyframes, spans, own_packets, file_end = [], [], 0, 0.0
    for count, packet in enumerate(container.demux()):
        if count > MAX_PACKETS:
            raise ValueError(f"the video has more than {MAX_PACKETS:,} packets; cut it into shorter files")
        is_own = packet.stream.index == stream.index
        if packet.pts is not None:
            start, duration = (float((each or 0) * packet.time_base) for each in (packet.pts, packet.duration))
            file_end = max(file_end, start + duration)
            keyframes += [(own_packets, start)] if is_own and packet.is_keyframe else []
            spans += [(start, duration)] if is_own and not _is_trimmed_off(packet, keyframes) else []
        own_packets += is_own
    if not spans:
        raise ValueError("the video has no frames")
    (first, _), (last, duration) = min(spans), max(spans)
    end = last + (duration or (last - first) / max(1, len(spans) - 1))
    if (found := max(end, file_end)) < MIN_FOUND_SHARE * (declared := (container.duration or 0) / av.time_base):
        raise ValueError(f"the video is cut off after {found:.2f} of its {declared:.2f} s")
    return keyframes, [start for start, _ in spans], end


def _is_trimmed_off(packet: Any, keyframes: Sequence[tuple[int, float]]) -> bool:
    """A cut that encodes nothing leaves some packets in: marked, without a time, or timed before the first keyframe."""
    if packet.pts is None:
        return bool(packet.size)
    return bool(packet.is_discard or (keyframes and float(packet.pts * packet.time_base) < keyframes[0][1]))


def _refuse_to_open(*request: object) -> NoReturn:
    raise ValueError("the video refers to another file, which is never opened; save it as one self-contained file")
