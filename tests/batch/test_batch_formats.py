"""Tables, a user's own columns, OpenAI's format, and output files that are damaged or in use."""

import errno
import fcntl
import json
import stat

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from firstword import LLM, FirstwordError, RequestError, SamplingParams
from firstword.batch import results
from firstword.cli import app

REVIEWS = [("a café, small", "5"), ('it said "no"\nand left', "1"), ("{stars}", "")]
CLEAN = 'review,n\n"a café, small",5\n"it said ""no""\nand left",1\n{stars},\n'
PADDED = 'review; n;\na café, small;5;\n"it said ""no""\nand left";1;\n{stars};;\n;;\n'
INDEXED = ',review,n\n0,"a café, small",5\n\n1,"it said ""no""\nand left",1\n2,{stars},'
SAVED = {
    "clean": CLEAN.encode(),
    "Excel's UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "semicolons": b"sep=;\n" + PADDED.encode(),
    "pandas": INDEXED.encode(),
}
TEMPLATE = '--template=Rate {review} as {"stars": {n}}'
GREEDY = {"temperature": 0, "max_tokens": 5}


@pytest.fixture
def run(tiny_llama, tmp_path):
    def run(data, *flags, name="in.jsonl"):
        if isinstance(data, list):
            data = "\n".join(map(json.dumps, data)).encode()
        (tmp_path / name).write_bytes(data)
        files = "--input", str(tmp_path / name), "--output", str(run.output)
        arguments = ["run", str(tiny_llama), *files, "--temperature=0", "--max-tokens=5", *flags]
        run.printed = CliRunner().invoke(app, arguments, catch_exceptions=False).output
        return [json.loads(line) for line in run.output.read_text().splitlines()]

    run.output = tmp_path / "out"
    return run


@pytest.fixture(scope="module")
def llm(tiny_llama, tiny_adapters):
    with LLM(tiny_llama, lora=tiny_adapters) as llm:
        yield llm


def ask(llm, text, **settings):
    return llm.chat([{"role": "user", "content": text}], SamplingParams(**GREEDY | settings))


@pytest.mark.parametrize("way", [*SAVED, "JSONL"])
def test_a_template_over_the_users_columns(run, llm, way):
    columns = [{"review": review, "n": n} for review, n in REVIEWS]
    rows = run(SAVED[way], TEMPLATE, name="in.CSV") if way in SAVED else run(columns, TEMPLATE)
    assert [(row["id"], row["input"]) for row in rows] == list(enumerate(columns, 1))
    for row, (review, n) in zip(rows, REVIEWS, strict=True):
        expected = ask(llm, f'Rate {review} as {{"stars": {n}}}')
        assert (row["prompt_token_ids"], row["text"]) == (expected.prompt_token_ids, expected.text)
        assert "choices" not in row  # with a template, n is only data


def test_mistakes_are_named(run):
    for flags, data, words in [
        ((), CLEAN, r"no prompt or messages.*review, n.*--template 'Summarize: \{review\}'"),
        (["--template={reveiw}"], CLEAN, r"\{reveiw\}.*review, n"),
        (["--template=Hello"], CLEAN, "uses no"),
        ([TEMPLATE], "review,review\na,b", "two columns called"),
    ]:
        with pytest.raises(RequestError, match=words):
            run(data.encode(), *flags, name="in.csv")
    with pytest.raises(FirstwordError, match="Save it as UTF-8"):
        run(CLEAN.encode("cp1252"), TEMPLATE, name="in.csv")
    assert not run.output.exists()
    with pytest.raises(FirstwordError, match=r"No row could be answered. Line 1: top_p"):
        run([{"prompt": "a", "top_p": 5}])
    good, bad = run(b"review,n\na,1\nb,2,3", TEMPLATE, name="in.csv")
    assert "text" in good and (bad["line"], "3 cells" in bad["error"]) == (3, True)
    with pytest.raises(FirstwordError, match="other settings"):
        run(b"review,n\na,1", "--template={review}", name="in.csv")


def test_raw_prompts_in_a_table_with_settings_and_ids(run):
    rows = run(
        b"id,prompt,max_tokens,topic\n2,the,2,x\n,the,,y\n,the,1,z", "--system=Hi", name="in.csv"
    )
    assert "--template" in run.printed
    assert [(row["id"], len(row["token_ids"])) for row in rows] == [("2", 2), ("row 2", 5), (3, 1)]
    assert rows[0]["input"] == {"topic": "x"}


def test_rows_name_adapters_only_if_some_are_loaded(run, llm, tiny_adapters):
    chat = [{"role": "user", "content": "the"}]
    assert run([{"messages": chat, "adapter": "usb"}])[0]["input"] == {"adapter": "usb"}
    run.output.unlink()
    flags = [f"--lora={name}={path}" for name, path in tiny_adapters.items()]
    names = ["some", None, "all"]
    rows = run([{"messages": chat, "adapter": name} for name in names], *flags)
    assert [row["token_ids"] for row in rows] == [
        ask(llm, "the", adapter=x).token_ids for x in names
    ]
    with pytest.raises(FirstwordError, match="other settings"):
        run([{"messages": chat}], f"--lora=all={tiny_adapters['some']}", flags[1])


def test_openais_format_is_answered_in_kind_and_resumes(run, llm):
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": "the"}], "max_tokens": 3}
    bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "the", "n": 2}),
        ("/v1/responses", {"input": "the"}),
        ("/v1/chat/completions", chat | {"top_p": 7}),
        ("/v1/embeddings", {"input": "the"}),
    ]
    rows = [
        {"custom_id": f"r{i}", "method": "POST", "url": url, "body": body}
        for i, (url, body) in enumerate(bodies)
    ]
    first = run(rows)
    assert [row["custom_id"] for row in first] == [row["custom_id"] for row in rows]
    assert all(row["error"] is None and row["response"]["status_code"] == 200 for row in first[:3])
    replies = [row["response"] and row["response"]["body"] for row in first]
    message = ChatCompletion.model_validate(replies[0]).choices[0].message
    assert message.content == ask(llm, "the", max_tokens=3).text
    assert len(Completion.model_validate(replies[1]).choices) == 2
    assert replies[2]["output"][0]["content"][0]["text"] == ask(llm, "the").text
    assert "top_p" in first[3]["error"]["message"] and replies[3] is None
    assert "firstword embed" in first[4]["error"]["message"]
    assert run(rows) == first and "0 answered, 3 already done" in run.printed


def test_a_body_overrides_a_flag_even_with_the_default_value(run, llm):
    body = {"messages": [{"role": "user", "content": "the"}]}
    rows = [{"custom_id": str(stop), "body": body | {"stop": stop}} for stop in ([], None)]
    whole = ask(llm, "the").text
    replies = [row["response"]["body"] for row in run(rows, "--stop", whole[:1])]
    assert whole and [reply["choices"][0]["message"]["content"] for reply in replies] == [whole, ""]


def test_a_key_that_the_server_ignores_overrides_no_flag(run, llm, tiny_adapters):
    name, folder = next(iter(tiny_adapters.items()))
    body = {"messages": [{"role": "user", "content": "the"}], "adapter": name}
    [row] = run([{"custom_id": "a", "body": body}], f"--lora={name}={folder}")
    text = row["response"]["body"]["choices"][0]["message"]["content"]
    assert text == ask(llm, "the", adapter=name).text != ask(llm, "the").text


ROWS = [{"id": index, "prompt": "the"} for index in range(4)]


def test_a_second_run_on_one_output_is_refused(run, monkeypatch):
    add_answer, refusals = results.ResultsFile.add_answer, []

    def meanwhile(self, *arguments):
        add_answer(self, *arguments)
        with pytest.raises(FirstwordError, match="Another run is writing") as refusal:
            results.ResultsFile(run.output, "", "")
        refusals.append(refusal)

    run(ROWS[:1])
    run.output.write_text(run.output.read_text(), encoding="utf-16")  # so it is replaced at once
    monkeypatch.setattr(results.ResultsFile, "add_answer", meanwhile)
    assert len(run(ROWS)) == 4 and len(refusals) == 3
    with run.output.open() as file:  # the finished run has given up its lock
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(("cut", "whole_rows"), [(0, 3), (1, 3), (30, 2)])
def test_a_tail_of_zeros_is_dropped_and_the_mode_stays(run, cut, whole_rows):
    first = run(ROWS[:3])
    data = run.output.read_bytes()
    run.output.write_bytes(data[: len(data) - cut] + bytes(500))
    run.output.chmod(0o600)
    assert run(ROWS)[:2] == first[:2] and f"{whole_rows} already done" in run.printed
    assert stat.S_IMODE(run.output.stat().st_mode) == 0o600


def test_a_disk_without_room_for_a_second_copy(run, monkeypatch, caplog):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(ROWS[2:])
    monkeypatch.setattr(results, "replacing", full)
    assert [row["id"] for row in run(ROWS)][:2] == [2, 3] and "2 answered" in run.printed
    assert "has every result" in caplog.text
