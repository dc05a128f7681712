import io
import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from iron_serve.chat.conversation import Options
from iron_serve.chat.events import Delta, Piece
from iron_serve.cli.terminal.display import ReplyDisplay
from iron_serve.cli.terminal.session import Session
from tests.support.talkers import endless, prompt_text, script, scripted_service

CHAT = [sys.executable, "-m", "iron_serve", "chat", "--threads", "1"]
OUR_CONTROLS = re.compile(r"\x1b\[([\d;]*m|\?25[hl]|2K|1A)|\r")  # styles, the cursor, and redrawing lines


@pytest.fixture
def chat(tiny_folders, monkeypatch, capsys):
    """Return a function that types lines into a chat, and returns what it wrote to each stream."""
    service = scripted_service(tiny_folders["e2b"], context=1024)
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def converse(*lines, terminal=False, system=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        for stream in sys.stdout, sys.stderr:
            monkeypatch.setattr(stream, "isatty", lambda: terminal)
        with closing(Session(service, Options(), system)) as session:
            session.converse()
        return capsys.readouterr()

    converse.model = service.engine.model
    return converse


def test_turns_build_on_each_other_until_cleared(chat):
    chat.model.script = script("Answer")
    out, err = chat(
        "One", "", '"""Two', "lines", '"""', "/think", "/clear", "/etc/hosts?", "/exit", "No", system="Rule"
    )
    _, second, third = map(prompt_text, chat.model.prompts)
    assert re.search("Rule.*One.*Answer.*Two\nlines", second, re.S)
    assert re.match("think.*Rule.*/etc/hosts", third, re.S)
    assert "One" not in third
    assert out == "Answer\n" * 3
    assert len(re.findall(r"[\d.]+ tok/s · 7 tokens · first after [\d.]+ s · prompt \d+", err)) == 3


def test_a_terminal_gets_markdown_and_dimmed_reasoning(chat):
    chat.model.script, chat.model.delay = script("**Bold** <div>\n\n- item\n\nThird\n\nLast", thought="Hm"), 0.01
    out, err = chat("Go", terminal=True)
    assert "\x1b[1mBold\x1b[0m <div>" in out
    assert "• item" in OUR_CONTROLS.sub("", out)
    assert "\x1b[2K" in out  # it was drawn before it was whole
    assert "\x1b[2;3mH" in err


@pytest.mark.parametrize("terminal", [True, False])
def test_a_model_cannot_command_the_terminal(chat, terminal):
    raw = "\x1b]0;title\x07 \x1b[2J \x9b2J \x08\x0e\x7f \rover"
    spelt_out = "&#27;[2J &#x9b; &#12; &#7; [a](http://x/%1b%07) <http://x/%1b[2J> [red]b[/red]"
    text = f"{raw}\n\n{spelt_out}\n\n```\n{raw}\n```\n\nEnd"
    chat.model.script = script(text, thought=raw)
    out, err = chat("Go", terminal=terminal)
    shown = OUR_CONTROLS.sub("", out + err) if terminal else out + err
    assert "End" in shown
    assert "[red]b[/red]" in shown
    assert all(character.isprintable() for character in shown.replace("\n", ""))


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(chat, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupted(index):
        if index == 20:
            signal.raise_signal(signal.SIGINT)
        return endless("Begun")(index)

    chat.model.delay = 0.01
    chat.model.respond = lambda prompt: script("Done") if "Again" in prompt_text(prompt) else interrupted
    out, err = chat("Go", "Again")
    assert re.fullmatch(r"Begun\.{1,500}\nDone\n", out)
    assert "Stopped" in err
    assert "Begun" in prompt_text(chat.model.prompts[1])


def test_a_message_that_does_not_fit_leaves_the_chat_usable(chat):
    chat.model.script = script("Fine")
    out, err = chat("x" * 2000, "\udcff", "Short")
    assert "maximum context length" in err
    assert out == "Fine\n"


def test_keys_are_not_echoed_into_a_drawing(monkeypatch):
    termios = pytest.importorskip("termios")
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard), os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        with closing(ReplyDisplay()) as display:
            display.show(Delta(0, (Piece("text", "Hello"),)))
            assert not termios.tcgetattr(stdin)[3] & termios.ECHO
        assert termios.tcgetattr(stdin)[3] & termios.ECHO


def piped(data, *arguments):
    return subprocess.run([*CHAT, *map(str, arguments)], input=data, capture_output=True, timeout=120)


def test_piped_input_is_one_message_and_only_the_answer_is_output(smollm2):
    result = piped(b"\xef\xbb\xbfWhat is the capital\r\nof France?\r\n", "--model", smollm2, "--temperature", 0)
    assert result.returncode == 0
    assert result.stdout.startswith(b"The capital of France is Paris.")
    assert result.stderr.count(b"tok/s") == 1
    assert b"tok/s" not in result.stdout


@pytest.mark.parametrize(("data", "cause"), [(b" \n", b"is empty"), ("Hi".encode("utf-16"), b"not UTF-8")])
def test_bad_input_gets_one_line(data, cause):
    result = piped(data, "--model", os.devnull)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line
