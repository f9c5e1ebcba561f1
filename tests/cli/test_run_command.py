import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from firstword import LLM, SamplingParams
from firstword.cli.terminal import printable
from support.checkpoints import GPT2, SMOL
from support.commands import FIRSTWORD, assert_short_error, firstword

pytestmark = pytest.mark.slow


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


def test_ctrl_c_stops_the_answer_and_not_the_chat():
    ours, theirs = pty.openpty()
    command = [*FIRSTWORD, "run", SMOL, "--temperature=0"]
    process = subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        read_until(b">>> ")
        os.write(ours, b"Write a very long story.\n")
        read_until(b" the ")
        process.send_signal(signal.SIGINT)
        assert b"TTFT" not in read_until(b">>> ")
        os.write(ours, b"/clear\n")
        read_until(b">>> ")
        os.write(ours, b"What is the capital of France?\n")
        assert b"Paris" in read_until(b">>> ")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_escape_sequences_stay_text():
    assert printable("a\x1b[2J\x9b\n\tb") == "a\\x1b[2J\\x9b\n\tb"


def test_running_imports_no_pytorch(tiny_llama):
    code = (
        "import sys, firstword; firstword.LLM(sys.argv[1]).generate('the');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_llama]) == b"set()\n"
