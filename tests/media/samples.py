"""The golden file's media as attachments, and what the towers make of them."""

from contextlib import contextmanager

import pytest

from iron_serve.errors import RequestError
from iron_serve.media.attachment import Attachment
from tests.support import tiny_towers
from tests.support.logits import relative_error

HIDDEN = tiny_towers.CONFIG["text_config"]["hidden_size"]
NAMES = [*tiny_towers.IMAGES, *tiny_towers.SOUNDS]
PART = "messages[0].content[1]"


def attachment(name):
    if name in tiny_towers.IMAGES:
        return Attachment("image", tiny_towers.file(name), PART, tiny_towers.IMAGES[name][2])
    return Attachment("audio", tiny_towers.file(name), PART)


def finish(encoding):
    while True:
        try:
            next(encoding)
        except StopIteration as done:
            return done.value


def soft_tokens(towers, name):
    [[item]] = towers.prepare([attachment(name)])
    return finish(item.encode())


def soft_error(towers, name):
    return relative_error(soft_tokens(towers, name)[tiny_towers.KEPT], tiny_towers.golden()[f"{name} soft"])


@contextmanager
def refusal(cause, status=400):
    with pytest.raises(RequestError, match=cause) as caught:
        yield
    assert PART in str(caught.value) and (caught.value.status, caught.value.param) == (status, PART)
