import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from language_models import END, continuation, model, prompt_of, publish, saying


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_answer_goes_to_stdout_and_its_speed_to_stderr(command):
    status, out, err = command("generate", publish("."), "--max-tokens", 6, "hello")
    assert (status, out) == (0, continuation(prompt_of("hello"), 6) + "\n")
    rate = r"[\d,.]+ tokens/s"
    assert re.match(rf"Prompt: 11 tokens, {rate}\. Answer: 6 tokens, {rate}\. It reached", err)


def test_a_seed_repeats_a_sample(command):
    words = "generate", publish("."), "hi", "--max-tokens=20", "--temperature=5", "--top-p=.9"
    first, second, third = (command(*words, "--seed", seed).out for seed in (1, 1, 2))
    assert first == second != third


def test_each_piped_line_is_a_turn(command, monkeypatch):
    pipe(monkeypatch, "\ufeffhé\r\n\r\nso\r\n/clear\r\nhé".encode())
    status, out, err = command("generate", publish("."), "--max-tokens", 4)
    first = continuation(prompt_of("hé"), 4)
    assert status == 0 and "(12 cached)" in err
    assert out.splitlines() == [first, continuation(prompt_of("hé", first, "so"), 4), first]


def test_a_dash_takes_all_of_stdin_as_the_question(command, monkeypatch):
    pipe(monkeypatch, b"one\r\ntwo\r\n")
    out = command("generate", publish("."), "-", "--max-tokens", 4).out
    assert out == continuation(prompt_of("one\ntwo"), 4) + "\n"


def test_the_terminal_obeys_nothing_that_the_model_says(command):
    publish(".", model(successors=saying(*"\x1b[2J\x9b\t\u200d\r\n".encode(), END)))
    assert command("generate", ".", "hi").out == "\\x1b[2J\\x9b\t\u200d\n\n"


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["absent", "hi"], 1, "does not exist"),
        ([".", "0123456789"], 1, "context of 16"),
        ([".", "hi", "--top-p", "2"], 2, "--top-p: must be a number from 0 to 1"),
        ([".", "hi", "--max-tokens", "many"], 2, "must be a whole number"),
    ],
)
def test_a_failure_is_one_message(command, words, status, cause):
    publish(".", config={"max_position_embeddings": 16})
    outcome = command("generate", *words)
    assert (outcome.status, outcome.out) == (status, "") and cause in outcome.err


def test_at_a_terminal_ctrl_c_stops_only_the_answer(tmp_path):
    # With no table of positions to run out of, it goes on for ever.
    endless = model(inputs=["attention_mask"], successors=saying(*b"AbA"))
    keyboard, terminal = pty.openpty()
    words = [sys.executable, "-m", "graphkiln", "generate", publish(tmp_path, endless)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, stdin=terminal, text=True, **pipes) as process:
        try:
            for line in b"hello\n", b"/clear\nagain\n":
                os.write(keyboard, line)
                assert process.stdout.read(4) == "AbAb"
                process.send_signal(signal.SIGINT)
                process.stdout.readline()
                while "Stopped." not in (said := process.stderr.readline()):
                    assert said
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
