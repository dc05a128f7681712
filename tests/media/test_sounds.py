import io
import socket

import av
import numpy as np
import pytest

from iron_serve.errors import RequestError
from iron_serve.media import sounds
from iron_serve.media.attachment import Attachment
from iron_serve.media.mel import RATE
from tests.media.samples import PART, refusal
from tests.support.tiny_towers import image_file, picture, sound, wav_file

CODECS = {
    "24-bit WAV": ("wav", "pcm_s24le", 96000, "stereo"),
    "float WAV": ("wav", "pcm_f32le", 44100, "mono"),
    "telephone WAV": ("wav", "pcm_mulaw", 8000, "mono"),
    "MP3": ("mp3", "libmp3lame", 44100, "stereo"),
    "FLAC": ("flac", "flac", 22050, "5.1"),
    "Ogg": ("ogg", "libopus", 48000, "mono"),
    "Ogg Vorbis": ("ogg", "vorbis", 44100, "stereo"),
    "M4A": ("ipod", "aac", 44100, "stereo"),
    "WebM": ("webm", "libopus", 48000, "stereo"),
    "AAC": ("adts", "aac", 48000, "mono"),
    "AIFF": ("aiff", "pcm_s16be", 44100, "stereo"),
    "CAF": ("caf", "alac", 44100, "mono"),
}


def read(data, most_seconds=60):
    return sounds.read_sound(Attachment("audio", data, PART), most_seconds)


def tone(rate, channels=1, seconds=1, pitch=440):
    wave = 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)
    return np.repeat((wave * 32768).astype(np.int16)[:, None], channels, axis=1)


def encoded(container, codec, rate, layout, seconds=1, **options):
    samples = tone(rate, av.AudioLayout(layout).nb_channels, seconds)
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
    frame.rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)  # FFmpeg's Vorbis is
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_is_the_tone(samples, seconds=1):
    middle = samples[RATE // 4 : -RATE // 4]
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.07 * seconds)  # a codec's padding
    assert np.abs(np.fft.rfft(middle, RATE)).argmax() == 440
    assert middle.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.07)


@pytest.mark.parametrize("name", CODECS)
def test_each_format_gives_the_sound(name):
    assert_is_the_tone(read(encoded(*CODECS[name])))


@pytest.mark.parametrize("channels", [1, 2, 3, 8, 12])
@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 192000])
def test_any_rate_and_channel_count_gives_the_same_samples(rate, channels):
    samples = read(wav_file(tone(rate, channels), rate))
    assert len(samples) == RATE
    np.testing.assert_allclose(samples[100:-100], tone(RATE)[100:-100, 0] / 32768, atol=1e-3)


def test_channels_are_averaged():
    left = np.hstack([tone(RATE), 0 * tone(RATE)])
    np.testing.assert_array_equal(read(wav_file(left)), left[:, 0] / 65536)


def test_a_pitch_too_high_for_16_khz_does_not_alias():
    assert read(wav_file(tone(48000, pitch=12000), 48000))[100:-100].std() < 1e-3


def test_a_wav_written_to_a_pipe_has_no_length():
    data = bytearray(wav_file(tone(RATE)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert_is_the_tone(read(bytes(data)))


@pytest.mark.parametrize("tail", [b"TAG" + bytes(125), bytes(3000), b"\r\n"], ids=["ID3v1", "zeros", "line end"])
def test_what_follows_an_mp3_is_ignored(tail):
    assert_is_the_tone(read(encoded(*CODECS["MP3"]) + tail))


def test_joined_mp3s_may_differ_in_rate():
    first, second = (encoded("mp3", "libmp3lame", *form) for form in ((44100, "stereo"), (32000, "mono")))
    assert_is_the_tone(read(first + second), seconds=2.1)


def test_a_browsers_recording_declares_no_length_yet_keeps_to_the_limit():
    data = encoded(*CODECS["WebM"], seconds=4, live="1")
    with av.open(io.BytesIO(data)) as container:
        assert container.duration is None
    assert_is_the_tone(read(data), seconds=4)
    with refusal("longer than 2 seconds"):
        read(data, 2)


def test_a_declared_length_is_refused_before_decoding(monkeypatch):
    monkeypatch.delattr(av, "AudioResampler")
    with refusal("longer than 60 seconds"):
        read(wav_file(np.zeros(100_000, np.int16), 1))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not a sound", "supported type: WAV, MP3"),
        (image_file(picture(9, 9)), "supported type"),
        (encoded(*CODECS["M4A"])[:2000], "damaged"),
        (wav_file(tone(RATE))[:44], "too short"),
        (wav_file(tone(RATE)[:160]), "too short"),
        (wav_file(tone(RATE), 2_000_000), "sample rate"),
        (encoded(*CODECS["float WAV"])[:-4000] + b"\xff" * 4000, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sound_is_refused(data, cause):
    with refusal(cause):
        read(data)


@pytest.mark.parametrize("name", CODECS)
def test_a_damaged_sound_is_read_or_refused(name):
    whole, random, refused = np.frombuffer(encoded(*CODECS[name], seconds=0.1), np.uint8), np.random.default_rng(0), 0
    for _ in range(40):
        data = whole.copy()
        data[random.integers(random.choice([60, len(data)]), size=4)] = random.integers(256, size=4)
        try:
            assert np.isfinite(read(data[: random.integers(1, 4 * len(data))].tobytes())).all()
        except RequestError:
            refused += 1
    assert refused


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(wav_file(tone(RATE)))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/a.wav"
        stream = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in "ffconcat version 1.0\nfile a.wav\n", stream:
            with refusal("supported type"):
                read(playlist.encode())
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_a_long_recording_is_cut_in_its_pauses():
    samples = np.resize(tone(RATE)[:, 0], 70 * RATE) / np.float32(32768)
    for pause in 10, 27, 55:
        samples[pause * RATE : pause * RATE + RATE // 2] = 0
    pieces = sounds.windows(samples)
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert np.cumsum([len(piece) for piece in pieces]) / RATE == pytest.approx([27.25, 55.25, 70], abs=0.2)


@pytest.mark.parametrize(("extra", "count"), [(0, 1), (1, 2)])
def test_no_window_is_too_long_or_too_short(extra, count):
    samples = sound(30 * RATE + extra).astype(np.float32)
    samples[-RATE // 5 - 1 :] = 0
    pieces = sounds.windows(samples)
    assert len(pieces) == count and all(RATE // 10 <= len(piece) <= 30 * RATE for piece in pieces)


def test_a_title_in_a_windows_code_page_is_no_obstacle():
    plain = wav_file(tone(RATE))
    tags = b"LIST" + (18).to_bytes(4, "little") + b"INFOINAM" + (6).to_bytes(4, "little") + "Cafés\0".encode("cp1252")
    body = plain[8:36] + tags + plain[36:]
    np.testing.assert_array_equal(read(b"RIFF" + len(body).to_bytes(4, "little") + body), read(plain))
