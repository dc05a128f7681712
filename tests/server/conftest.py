from contextlib import ExitStack

import pytest

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.loading import load_service
from iron_serve.settings import Settings
from iron_serve.weights.packed import load_weights
from tests.support.scripted import ScriptedModel
from tests.support.servers import in_thread


@pytest.fixture
def serve_scripted(tiny_folders):
    """Start servers whose `model` is scripted and whose context is 512."""
    weights = load_weights(tiny_folders["e2b"], 8)

    def serve(access=None, **engine_options):
        engine = Engine(ScriptedModel(), 10**6, **engine_options)
        service = Service(["fake"], engine, Tokenizer(weights.tokenizer, weights.text.controls), weights.text)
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
