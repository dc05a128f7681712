"""From an audio file to mono samples at 16 kHz, in windows that the audio tower can take."""

import io
from collections.abc import Iterator
from itertools import chain, groupby
from typing import TYPE_CHECKING

import numpy as np

from iron_serve.media.attachment import Attachment
from iron_serve.media.mel import FEWEST_SAMPLES, RATE

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

FORMATS = "WAV, MP3, FLAC, Ogg, M4A, WebM, AAC, AIFF, CAF, AMR"
# FFmpeg also knows playlists, whose entries it would open.
_ONLY_THESE_BYTES = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac,aiff,caf,amr", "protocol_whitelist": "none"}
MOST_RATE = 768_000

WINDOW = 30 * RATE
PAUSE = RATE // 5
PAUSES = 25  # a window ends in the quietest of its last so many stretches of that length


def read_sound(file: Attachment, most_seconds: float) -> np.ndarray:
    import av

    try:
        container = av.open(io.BytesIO(file.data), "r", container_options=_ONLY_THESE_BYTES)
    except (av.FFmpegError, OSError, ValueError):
        raise file.refusal(f"is damaged, or not a file of a supported type: {FORMATS}") from None
    try:
        with container:
            samples = np.concatenate([np.zeros(0, np.float32), *_decode(file, container, most_seconds)])
    except (av.FFmpegError, OSError, ValueError) as error:
        raise file.refusal(f"cannot be decoded: {getattr(error, 'strerror', error)}") from error
    if len(samples) < FEWEST_SAMPLES:
        raise file.refusal("is too short: it holds a hundredth of a second at most")
    if not np.isfinite(samples).all():
        raise file.refusal("holds samples that are not finite")
    return samples


def _decode(file: Attachment, container: "InputContainer", most_seconds: float) -> Iterator[np.ndarray]:
    import av

    if not container.streams.audio:
        raise file.refusal("has no sound track")
    too_long = file.refusal(f"is longer than {most_seconds:.0f} seconds")
    if (container.duration or 0) / av.time_base > most_seconds + 1:  # a declared length includes the codec's padding
        raise too_long
    seconds = 0.0  # a browser's recording declares no length
    for (rate, _, _), run in groupby(_frames(container), lambda f: (f.rate, f.layout.name, f.format.name)):
        if not 0 < rate <= MOST_RATE:
            raise file.refusal(f"has a sample rate of {rate} Hz, but the limit is {MOST_RATE}")
        resampler = av.AudioResampler("flt", rate=RATE)  # FFmpeg's own mix to mono would make stereo 3 dB louder
        for frame in chain(run, [None]):
            seconds += frame.samples / rate if frame else 0
            if seconds > most_seconds + 1:
                raise too_long
            for part in resampler.resample(frame):
                yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1)


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # which often has tags or padding between and after its frames
                raise


def windows(samples: np.ndarray) -> list[np.ndarray]:
    """Cut a recording into pieces of at most 30 s, at quiet moments so that words stay whole."""
    pieces = []
    while len(samples) > WINDOW:
        start = WINDOW - PAUSES * PAUSE
        loudness = np.abs(samples[start:WINDOW]).reshape(PAUSES, PAUSE).mean(axis=1)
        cut = start + int(loudness.argmin()) * PAUSE + PAUSE // 2
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
