from contextlib import ExitStack

import pytest

from iron_serve.loading import load_service
from iron_serve.settings import Settings
from tests.support.servers import in_thread
from tests.support.talkers import scripted_service


@pytest.fixture
def serve_scripted(tiny_folders):
    """Start servers whose `model` is scripted and whose context is 512."""

    def serve(access=None, **engine_options):
        service = scripted_service(tiny_folders["e2b"], 512, **engine_options)
        engine = service.engine
        client = stack.enter_context(in_thread(lambda: service, access))
        stack.callback(engine.model.gate.set)
        client.model, client.engine = engine.model, engine
        return client

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def server(serve_scripted):
    return serve_scripted()


@pytest.fixture(scope="session")
def tiny_server(tiny_folders):
    with in_thread(lambda: load_service(Settings(str(tiny_folders["e2b"]), threads=2, bits=16))) as client:
        yield client
