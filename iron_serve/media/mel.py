"""The log-mel spectrogram that the audio tower reads."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE = 16_000
FRAME, HOP, FFT = 320, 160, 512
BINS = 128
FLOOR = 1e-3
FRAMES_PER_TOKEN = 4
FEWEST_SAMPLES = FRAME // 2 + 1


def token_count(samples: np.ndarray) -> int:
    frames = (len(samples) - FEWEST_SAMPLES) // HOP + 1
    return -(-frames // FRAMES_PER_TOKEN)


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Return float32 [frames, BINS]. The first frame is centred on the first sample; none ends on the last."""
    frames = sliding_window_view(np.pad(samples[:-1], (FRAME // 2, 0)), FRAME)[::HOP]
    spectrum = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1], FFT))
    # Not a matrix product: BLAS's threads would spin afterwards, on the cores that the kernels need.
    bands = [(spectrum[:, lines] * weights).sum(axis=1) for lines, weights in _filters()]
    return np.log(np.stack(bands, axis=1) + FLOOR).astype(np.float32)


@cache
def _filters() -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the spectral lines and weights of triangles that are evenly spaced on the HTK mel scale."""
    corners = np.geomspace(700, 700 + RATE / 2, BINS + 2) - 700
    triangles = [np.interp(np.fft.rfftfreq(FFT, 1 / RATE), corners[i : i + 3], (0, 1, 0)) for i in range(BINS)]
    return [(triangle.nonzero()[0], triangle[triangle > 0]) for triangle in triangles]
