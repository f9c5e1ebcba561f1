import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from firstword import LLM, SamplingParams
from firstword.cli.terminal import printable
from support.checkpoints import GPT2, SMOL, tiny_tokenizer
from support.commands import FIRSTWORD, assert_short_error, firstword

pytestmark = pytest.mark.slow

READY = "\x1b[?2004h"  # the chat asks the terminal to mark pasted text whenever it starts to read


def test_the_answer_goes_to_stdout_and_timings_to_stderr(smol):
    question = "What is the capital of France?"
    done = firstword("run", SMOL, question, "--temperature", 0)
    expected = smol.chat([{"role": "user", "content": question}], SamplingParams(temperature=0))
    assert done.stdout == expected.text + "\n"
    assert "Paris" in done.stdout
    assert all(word in done.stderr for word in ("q8 weights", "TTFT", "tokens/s"))


def test_flags_and_piped_input_equal_the_library(tiny_llama):
    flags = "--json --seed 3 --temperature 0.8 --top-k 9 --top-p 0.9 --min-p 0.01 --max-tokens 20"
    done = firstword(
        *("run", tiny_llama, "--system", "be", "--stop", "zz", "--no-prefix-cache", *flags.split()),
        stdin="the é",
        FIRSTWORD_WEIGHTS="full",
    )
    with LLM(tiny_llama, weights="full") as llm:
        expected = llm.chat(
            [{"role": "system", "content": "be"}, {"role": "user", "content": "the é"}],
            SamplingParams(seed=3, temperature=0.8, top_k=9, top_p=0.9, min_p=0.01, max_tokens=20),
        )
    printed = json.loads(done.stdout)
    assert set(printed.pop("timings")) > {"queue_s", "prefill_s", "ttft_s", "tpot_s", "total_s"}
    assert printed == {key: getattr(expected, key) for key in printed} and len(printed) == 4
    assert printed["prompt_token_ids"].count(1) == 1
    assert "full weights" in done.stderr


def test_piped_input_beside_a_prompt_gets_a_notice(tiny_llama):
    for piped in ("more", ""):
        done = firstword("run", tiny_llama, "the", "--max-tokens=1", stdin=piped)
        assert ("piped input is ignored" in done.stderr) == bool(piped)


def test_a_model_without_a_template_continues_the_prompt():
    done = firstword("run", GPT2, "One, two, three,", "--temperature=0", "--max-tokens=1")
    assert done.stdout == " four\n"
    assert "no chat template" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["the", "--weights", "q3"], ["weights", "q3", "q8"]),
        (["the", "--threads", "0"], ["threads"]),
        (["the", "--kv-memory", "lots"], ["512MiB"]),
        (["the", "--temperature", "nan"], ["temperature"]),
        (["the", "--chat-template", "absent.jinja"], ["absent.jinja"]),
        (["a" * 100, "--raw", "--max-context", "50"], ["102 tokens", "50 tokens"]),
        ([], ["empty"]),
    ],
)
def test_mistakes_get_a_short_error(tiny_llama, arguments, words):
    assert_short_error(firstword("run", tiny_llama, *arguments), *words)


def test_a_closed_pipe_ends_quietly():
    command = [*FIRSTWORD, "run", GPT2, "1, 2, 3,", "--temperature=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert b"Error" not in process.stderr.read()


@contextlib.contextmanager
def chatting(*arguments):
    """Gives the process, and a function that types some text and then reads up to another."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*FIRSTWORD, "run", *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def exchange(typed, until=READY):
        os.write(ours, typed.encode())
        seen = b""
        while until.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode(errors="replace")

    try:
        exchange("")
        yield process, exchange
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_ctrl_c_stops_the_answer_and_not_the_chat():
    with chatting(SMOL, "--temperature=0") as (process, exchange):
        exchange("Write a very long story.\r", until=" the ")
        process.send_signal(signal.SIGINT)
        assert "TTFT" not in exchange("")
        exchange("/clear\r")
        assert "Paris" in exchange("What is the capital of France?\r")
        exchange("/exit\r", until="")
        assert process.wait(60) == 0


def test_pasted_lines_commands_and_history(tiny_llama, tmp_path):
    arguments = tiny_llama, "--json", "--max-tokens=1", "--cache-dir", tmp_path
    (tmp_path / "note").write_text("the note\n")

    def prompt_in(printed):
        [line] = re.findall(r'{"text.*}', printed)
        return tiny_tokenizer().decode(json.loads(line)["prompt_token_ids"])

    with chatting(*arguments) as (_, exchange):
        assert "/clear" in (printed := exchange("/help\r")) and "TTFT" not in printed
        exchange(f"/file {tmp_path / 'note'}\r")
        pasted = exchange("\x1b[200~one\rtwo\r/exit\x1b[201~\r")
        assert "the note\n\none\ntwo\n/exit" in prompt_in(pasted)
    with chatting(*arguments) as (_, exchange):
        exchange("\x1b[A", until="two")
        assert "one\ntwo\n/exit" in prompt_in(exchange("\r"))
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0


def test_files_and_piped_input_join_the_prompt(tiny_llama, tmp_path):
    (note := tmp_path / "note").write_text("one\r\n", encoding="utf-16")
    flags = "--json", "--max-tokens=1", "--raw", "--file", note
    done = firstword("run", tiny_llama, "why", *flags, "--file=-", stdin="two")
    prompt = tiny_tokenizer().decode(json.loads(done.stdout)["prompt_token_ids"])
    assert prompt.strip() == f"{note}:\none\n\ntwo\n\nwhy" and "ignored" not in done.stderr
    note.write_bytes(b"%PDF-1.7")
    assert_short_error(firstword("run", tiny_llama, "why", *flags), "not plain text")


def test_an_adapter_as_the_model_or_as_a_flag(tiny_llama, tiny_adapters):
    flags = "the", "--temperature=0", "--max-tokens=9"
    expected = firstword("run", tiny_adapters["all"], *flags).stdout
    assert (
        firstword("run", tiny_llama, *flags, f"--lora=a={tiny_adapters['all']}").stdout == expected
    )
    assert firstword("run", tiny_llama, *flags).stdout != expected


def test_escape_sequences_stay_text():
    assert printable("a\x1b[2J\x9b\n\tb") == "a\\x1b[2J\\x9b\n\tb"


def test_running_imports_no_pytorch(tiny_llama):
    code = (
        "import sys, firstword; firstword.LLM(sys.argv[1]).generate('the');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_llama]) == b"set()\n"
