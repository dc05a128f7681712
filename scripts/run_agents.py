"""Have Codex CLI, Claude Code and opencode each finish a task that needs one tool call, against a scripted model.

    npm install --prefix CLIENTS @openai/codex @anthropic-ai/claude-code opencode-ai
    unshare --net sh -c 'ip link set lo up && python -m scripts.run_agents CLIENTS GEMMA4'

GEMMA4 is a folder with Google's tokenizer.json and chat_template.jinja. Linux x86-64 only. Each client gets an empty
environment, a scratch home and a dummy key, and the script refuses to run where there is any network but loopback.
"""

import argparse
import json
import logging
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.weights.config import GEMMA4_TEXT, TextConfig
from tests.support.scripted import ScriptedModel, gemma_syntax
from tests.support.servers import in_thread

CONTEXT = 65536
TASK = "What does note.txt say?"
Launch = tuple[list[str | Path], dict[str, str]]


def codex(modules: Path, home: Path, url: str) -> Launch:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "gemma4"\nmodel_provider = "iron"\nmodel_context_window = {CONTEXT}\n'
        f'[model_providers.iron]\nname = "iron-serve"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
    )
    program = next(modules.glob("@openai/codex-linux-x64/vendor/*/*/codex"))
    return [program, "exec", "--skip-git-repo-check", TASK], {}


def claude(modules: Path, home: Path, url: str) -> Launch:
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "ANTHROPIC_MODEL": "gemma4",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "gemma4",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return [modules / "@anthropic-ai/claude-code-linux-x64/claude", "-p", TASK], settings


def opencode(modules: Path, home: Path, url: str) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
        "models": {"gemma4": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    (home / "work/opencode.json").write_text(json.dumps({"model": "iron/gemma4", "provider": {"iron": provider}}))
    return [modules / "opencode-linux-x64/bin/opencode", "run", TASK], {}


# How each is started, and the call with which its model reads a file.
CLIENTS: dict[str, tuple[Callable[[Path, Path, str], Launch], str]] = {
    "codex": (codex, "exec_command{cmd:«cat NOTE»}"),
    "claude": (claude, "Read{file_path:«NOTE»}"),
    "opencode": (opencode, "read{filePath:«NOTE»}"),
}


def run(name: str, modules: Path, tokenizer: Tokenizer, text: TextConfig, home: Path) -> bool:
    launch, call = CLIENTS[name]
    note, secret = home / "work/note.txt", secrets.token_hex(8)
    note.parent.mkdir()
    note.write_text(secret)

    def respond(tokens: list[int]) -> list[int]:
        """The secret can reach the answer only through the client's tool."""
        prompt = b"".join(map(tokenizer.spelling, tokens)).decode(errors="replace")
        if "<|tool_response>" in prompt:
            reply = f"The note says {secret}." if secret in prompt else f"No luck: {prompt[-600:]!r}".replace("<", "(")
        elif "<|tool>" in prompt:
            reply = gemma_syntax(f"[THINK]Read it.\n[END]Looking.[CALL {call.replace('NOTE', str(note))}[END CALL]")
        else:
            reply = "A title"
        return tokenizer.encode(("Done.\n<channel|>" if prompt.endswith("<|channel>thought\n") else "") + reply)

    model = ScriptedModel(262144, CONTEXT)
    model.respond = respond
    with in_thread(lambda: Service(["gemma4"], Engine(model, 10**6), tokenizer, text)) as server:
        words, settings = launch(modules, home, server.url)
        environment = {"HOME": str(home), "PATH": "/usr/bin:/bin", **settings}
        result = subprocess.run(
            words, env=environment, cwd=note.parent, input="", capture_output=True, text=True, timeout=240
        )
    passed = result.returncode == 0 and f"The note says {secret}." in result.stdout
    print(f"{name}: {'finished' if passed else 'FAILED'}; prompts of {[len(p) for p in model.prompts]} tokens")
    if not passed:
        print(result.stdout[-2000:], result.stderr[-2000:], sep="\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", type=Path)
    parser.add_argument("gemma4", type=Path)
    parser.add_argument("--only", choices=CLIENTS)
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this in a network namespace that has only loopback.")
    logging.basicConfig(level=logging.WARNING)
    tokenizer = Tokenizer(arguments.gemma4 / "tokenizer.json", ())
    template = (arguments.gemma4 / "chat_template.jinja").read_text(encoding="utf-8")
    text = TextConfig(template=template, controls=tuple(tokenizer.controls), **GEMMA4_TEXT)
    tokenizer, results = Tokenizer(arguments.gemma4 / "tokenizer.json", text.controls), []
    for name in [arguments.only] if arguments.only else CLIENTS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            results.append(run(name, arguments.clients.resolve() / "node_modules", tokenizer, text, Path(home)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
