"""`firstword embed`, on texts and on files as people save them."""

import io
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from firstword import RequestError
from firstword.batch.texts import read_texts
from support.commands import assert_short_error, firstword
from support.encoders import MINI, RERANKER

TEXTS = ["Größe; naïve", 'He said "hi", and left', "東京 🙂"]
FILES = {
    "a.txt": "\n".join(TEXTS) + "\n\n",
    "a.jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "a.CSV": 'id,Text\n1,Größe; naïve\n2,"He said ""hi"", and left"\n3,東京 🙂\n,\n',
    "b.csv": 'text;id\n"Größe; naïve";1\n"He said ""hi"", and left";2\n東京 🙂;3',
    "c.csv": 'sep=;\ntext\n"Größe; naïve"\n"He said ""hi"", and left"\n東京 🙂',
    "b.tsv": 'text\nGröße; naïve\n"He said ""hi"", and left"\n東京 🙂',
    "a.tsv": "id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_gives_the_same_texts_however_it_was_saved(name, encoding, line_end):
    file = io.BytesIO(FILES[name].replace("\n", line_end).encode(encoding))
    for _ in range(2):  # the command reads its file more than once
        assert [each.text for each in read_texts(file, name, None)] == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "Größe".encode("cp1252"), "not valid UTF-8"),
        ("a.jsonl", b'"a"\n\n{"text": "b"', "Line 3 of a.jsonl is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "no text under 'text'. --field"),
        ("a.csv", b"id,body\n1,a", "--field chooses one: id, body"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d', "Line 4 of a.csv is not a valid row"),
        ("a.csv", b'id,text\n1,"open\n2,b', "Line 2 of a.csv is not a valid row"),
        ("a.json", b'["a"]', "Give .jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, data, message):
    with pytest.raises(RequestError, match=message):
        list(read_texts(io.BytesIO(data), name, None))


def test_no_row_of_a_table_is_lost():
    def texts(name, data):
        return [each.text for each in read_texts(io.BytesIO(data), name, None)]

    assert texts("a.tsv", b'id\ttext\n1\t"Open\n2\tb\n3\t5"') == ['"Open', "b", '5"']
    assert texts("a.csv", b'text\na\n""\nb\n\n') == ["a", "", "b"]
    assert texts("a.csv", b"") == []


@pytest.mark.slow
def test_texts_are_printed(mini):
    reply = json.loads(firstword("embed", MINI, *TEXTS, "--json").stdout)
    assert (reply["model"], reply["fingerprint"]) == (MINI, mini.fingerprint)
    assert_array_equal(reply["embeddings"], mini.embed(TEXTS))
    printed = firstword("embed", MINI, "--dimensions=8", stdin="two\nlines\n").stdout
    assert_array_equal(
        np.array([printed.split()], np.float32), mini.embed("two\nlines", dimensions=8)
    )


@pytest.mark.slow
def test_a_file_is_embedded_whole_or_not_at_all(mini, tmp_path):
    texts = [f"text {index}" for index in range(300)] + ["word " * 300]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "".join(json.dumps({"id": -i, "body": x}) + "\n" for i, x in enumerate(texts))
    )
    output.write_text("earlier")
    command = "embed", MINI, "--input", source, "--output", output, "--field=body"
    assert_short_error(firstword(*command), "Line 301", "302 tokens", "256", "--truncate")
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2

    assert firstword(*command, "--truncate").returncode == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    expected = mini.embed(texts, truncate=True)
    assert_array_equal([row["embedding"] for row in rows], expected)
    assert [rows[2][key] for key in ("line", "id", "fingerprint")] == [3, -2, mini.fingerprint]
    piped = "\n".join(texts[:5])
    done = firstword("embed", MINI, "--input=-", "--output", tmp_path / "out.npy", stdin=piped)
    assert mini.fingerprint in done.stderr
    assert_array_equal(np.load(tmp_path / "out.npy"), expected[:5])


@pytest.mark.slow
def test_commands_refuse_the_wrong_kind_of_model(tiny_llama):
    assert_short_error(firstword("embed", tiny_llama, "a"), "is a language model")
    assert_short_error(firstword("embed", RERANKER, "a"), "is a reranker")
    assert_short_error(firstword("run", MINI, "a"), "is an embedding model")
    assert_short_error(firstword("plan", MINI), "embeds or reranks")
    assert_short_error(firstword("eval", MINI), "embeds or reranks")
