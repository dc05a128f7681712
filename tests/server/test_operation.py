"""Metrics, the log, idle unloading and readers who stop reading."""

import asyncio
import gc
import logging
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from iron_serve.chat import generation
from iron_serve.chat.conversation import Options
from iron_serve.errors import RequestError
from iron_serve.loading import load_service
from iron_serve.settings import Settings
from iron_serve.weights.packed import Weights
from tests.support.servers import in_thread, wait_until
from tests.support.talkers import endless, scripted_service


def metrics(client):
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    return {(s.name.removeprefix("iron_serve_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_and_the_log_count_and_never_quote(tiny_folders, caplog):
    caplog.set_level(logging.INFO, "iron_serve.server.metrics")
    with in_thread(lambda: load_service(Settings(str(tiny_folders["e2b"])))) as client:
        for _ in range(2):
            client.complete("secret" * 5, max_tokens=40, logit_bias={"9": 100})
        client.http.get("/secret")
        wait_until(lambda: caplog.text.count("/v1/completions 200") == 2 and "(no route) 404" in caplog.text)
        got = metrics(client)
        assert "CPU" in client.http.get("/health").json()["device"]
    assert [got["tokens_total", kind] for kind in ("prompt", "cached", "generated")] == [62, 30, 80]
    assert (
        got["requests_total", "/v1/completions", "200"]
        == got["first_token_seconds_count",]
        == got["per_token_seconds_count",]
        == 2
    )
    assert got["drafted_total",] >= got["drafts_accepted_total",] > 0
    assert min(got["memory_bytes",], got["cache_bytes",]) > 0
    assert "31 prompt tokens (30 cached) at" in caplog.text
    assert "secret" not in caplog.text + str(got)


def held_weights():
    return sum(type(thing) is Weights for thing in gc.get_objects())


def test_an_idle_model_is_freed_and_comes_back(tiny_folders, tmp_path):
    folder = shutil.copytree(tiny_folders["e2b"], tmp_path / "model")
    gc.collect()
    before = held_weights()
    with in_thread(lambda: load_service(Settings(str(folder), idle_unload=0.05))) as client:

        def ask_once_unloaded():
            wait_until(lambda: not metrics(client)["loaded",])
            assert (held_weights(), metrics(client)["cache_bytes",]) == (before, 0)
            assert client.sdk.models.list().data[0].id == "model"
            return client.complete("hello", seed=1, max_tokens=8)

        first = ask_once_unloaded().json()["choices"]
        wait_until(lambda: not metrics(client)["loaded",])
        folder.rename(tmp_path / "away")
        assert ask_once_unloaded().status_code == 503
        (tmp_path / "away").rename(folder)
        assert ask_once_unloaded().json()["choices"] == first


def test_a_reader_who_stops_is_let_go_and_holds_nobody_up(tiny_folders, monkeypatch):
    monkeypatch.setattr(generation, "MOST_UNREAD", 50)
    service = scripted_service(tiny_folders["e2b"])
    service.engine.model.script, service.engine.model.delay = endless(""), 0.002

    async def scenario():
        unread, read = [await service.generate(["a"], Options(max_tokens=count)) for count in (8000, 300)]
        assert len((await read.whole())[0].text) == 300
        assert len(unread.sequences[0].tokens) < 300
        with pytest.raises(RequestError, match="50 tokens behind"):
            await unread.whole()

    asyncio.run(scenario())
    service.engine.close()
