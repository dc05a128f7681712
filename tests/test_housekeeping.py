"""pull, list and rm; flags as variables; listening beyond this machine."""

import argparse
import os
import subprocess
import sys

import pytest

from iron_serve.cli import serve
from iron_serve.cli.environment import flags_from_environment
from iron_serve.errors import StartupError
from tests.support import tiny
from tests.support.hub import mock_hub
from tests.support.servers import COMMAND


def run(*words, **environment):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, env=os.environ | environment)


def test_pull_list_and_rm_touch_only_what_is_ours(tmp_path):
    mine = tiny.write_folder(tmp_path / "mine", "llama")
    files = {path.name: path.read_bytes() for path in mine.iterdir()}
    with mock_hub({"kept/model": files}, tmp_path / "hub") as (environment, requests):
        assert "is ready" in run("pull", "kept/model", **environment).stdout
        assert "is ready" in run("pull", mine).stdout
        assert {"kept/model", str(mine)} <= {line.partition("MB  ")[2] for line in run("list").stdout.splitlines()}
        assert [run("rm", name).returncode for name in ("kept/model", mine, mine)] == [0, 0, 1]
        assert not any(name in run("list").stdout for name in ("kept/model", str(mine)))
        requests.clear()
        run("pull", "kept/model", **environment)
        assert any("model.safetensors" in request for request in requests)
    assert {path.name: path.read_bytes() for path in mine.iterdir()} == files


def parsed(monkeypatch, *words, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"IRON_SERVE_{name}", value)
    serve.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args([*flags_from_environment(parser), *words])


def test_flags_as_variables(monkeypatch):
    variables = {"PORT": "1", "CACHE_SIZE": "1.5 GiB", "IDLE_UNLOAD": "10m", "ALIAS": "a, b", "ALLOW_NO_KEY": "True"}
    got = parsed(monkeypatch, "--port", "2", API_KEY="-k", HOST="", **variables)
    assert (got.port, got.cache_size, got.idle_unload, got.aliases) == (2, 3 * 2**29, 600, ["a", "b"])
    assert (got.allow_no_key, got.api_key, got.host) == (True, "-k", "127.0.0.1")
    with pytest.raises(StartupError, match="IRON_SERVE_ALLOW_NO_KEY"):
        parsed(monkeypatch, ALLOW_NO_KEY="maybe")


@pytest.mark.parametrize("words", [(), ("--api-key", "k"), ("--allow-no-key",)])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(words, monkeypatch):
    listener = argparse.Namespace(getsockname=lambda: ("0.0.0.0", 8000), close=lambda: None)
    monkeypatch.setattr("iron_serve.server.run.listen", lambda host, port: listener)
    arguments = parsed(monkeypatch, "--host", "0.0.0.0", *words)
    if words:
        assert serve.open_port(arguments)[1].key == ("k" if "k" in words else None)
    else:
        with pytest.raises(StartupError, match="--api-key"):
            serve.open_port(arguments)


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "--idle-unload" in result.stdout
    assert not any(name in result.stderr for name in ("numpy", "fastapi", "pydantic", "rich"))
