import json

import pytest

from iron_serve.chat.service import Service
from iron_serve.engine.engine import Engine
from iron_serve.loading import load_service
from iron_serve.settings import Settings
from iron_serve.weights.config import SamplingDefaults
from tests.clients.protocols import PROTOCOLS
from tests.support import tiny
from tests.support.scripted import ScriptedModel, gemma_syntax
from tests.support.servers import in_thread, wait_until

TOOL_CONTROLS = {46: "<|tool>", 47: "<tool|>", 48: "<|tool_call>", 49: "<tool_call|>", 51: "<tool_response|>"}
TOOL_CONTROLS |= {52: '<|"|>', 98: "<|think|>"}


def add_tool_controls(folder):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["added_tokens"] += [spec["added_tokens"][0] | {"id": i, "content": c} for i, c in TOOL_CONTROLS.items()]
    spec["model"]["vocab"] = {TOOL_CONTROLS.get(i, token): i for token, i in spec["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(spec))


@pytest.fixture(scope="package")
def shared_server(gemma):
    tokenizer, text = gemma
    text = text.model_copy(update={"sampling": SamplingDefaults(temperature=0)})
    engine = Engine(ScriptedModel(262144, 512), 10**6, most_sequences=7)
    with in_thread(lambda: Service(["fake", "fixed-name"], engine, tokenizer, text)) as client:

        def write(reply):
            engine.model.script = tokenizer.encode(gemma_syntax(reply))
            return engine.model.script

        client.model, client.engine, client.write = engine.model, engine, write
        client.prompt = lambda index=-1: b"".join(map(tokenizer.spelling, engine.model.prompts[index])).decode()
        yield client


@pytest.fixture
def server(shared_server):
    """A scripted model with Google's tokenizer and template. `write` scripts it, and `prompt` tells what it saw."""
    model = shared_server.model
    model.script, model.prompts, model.steps = [], [], []
    yield shared_server
    model.gate.set()
    wait_until(lambda: not shared_server.engine.sequences)


@pytest.fixture(params=PROTOCOLS)
def api(request, server):
    return request.param(server)


@pytest.fixture(scope="package")
def random_gemma_folder(gemma4_file, tmp_path_factory):
    """A tiny Gemma 4 with random weights and Google's template."""
    config = tiny.CONFIGS["e2b"] | {"max_position_embeddings": 4096}
    folder = tiny.write_folder(tmp_path_factory.mktemp("random") / "fake", "e2b", config)
    (folder / "chat_template.jinja").write_bytes(gemma4_file("e2b/chat_template.jinja").read_bytes())
    add_tool_controls(folder)
    return folder


@pytest.fixture(scope="package")
def random_gemma(random_gemma_folder):
    """Served with the default cache and drafts."""
    with in_thread(lambda: load_service(Settings(str(random_gemma_folder), threads=1))) as client:
        yield client
