from hypothesis import given
from hypothesis import strategies as st

from iron_serve.chat.stops import StopFilter

WORDS = st.text("abc", max_size=4)


@given(st.lists(WORDS, max_size=8), st.lists(WORDS.filter(bool), max_size=3))
def test_any_split_gives_the_text_before_the_first_stop(pieces, stops):
    text, stop_filter, passed, fed = "".join(pieces), StopFilter(stops), "", ""
    for piece in pieces:
        passed, fed = passed + stop_filter.feed(piece), fed + piece
        if stop_filter.stopped:
            break
        assert passed == fed or any(stop.startswith(fed[len(passed) :]) for stop in stops)
    else:
        passed += stop_filter.feed("", last=True)
    ends = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    assert passed == next(ends, text)
