"""Files as people save them give the results of clean ones."""

import json
import os
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from firstword import FirstwordError
from firstword.cli import app
from firstword.files import decode_text
from support.checkpoints import TEMPLATE
from support.commands import FIRSTWORD, require

ROWS = [
    {"id": 1, "prompt": "thé", "max_tokens": 9.0},
    {"id": 2, "messages": [{"role": "user", "content": "a"}]},
]
FILES = {
    "rows.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "schema.json": json.dumps({"enum": ["é", "ü"]}, indent=1, ensure_ascii=False) + "\n",
    "template.jinja": TEMPLATE + "\n",
    "text.txt": "the café\nis open\n" * 9,
}
WAYS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}
# In a text or a template these changes are content, so such a file stays as it is.
UNCHANGED = {"blank lines": ["text.txt", "template.jinja"], "no final newline": ["text.txt"]}


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def results(model, folder, save, unchanged=()):
    """Saves a model's JSON files and a user's files, and runs each command that reads them."""
    shutil.copytree(model, folder)
    configs = {path.name: path.read_text() for path in folder.glob("*.json")}
    for name, text in (FILES | configs).items():
        (folder / name).write_bytes(text.encode() if name in unchanged else save(text))
    files = "--input", folder / "rows.jsonl", "--output", folder / "out"
    flags = "--schema", folder / "schema.json", "--chat-template", folder / "template.jinja"
    call("run", folder, "--seed", 0, *files, *flags)
    rows = map(json.loads, (folder / "out").read_text().splitlines())
    quality = json.loads(call("eval", folder, "--text", folder / "text.txt", "--json"))
    sizes = json.loads(call("plan", folder / "config.json", "--hardware", "h100", "--json"))
    answers = [(row["prompt_token_ids"], row["token_ids"]) for row in rows]
    return answers, quality["perplexity"], sizes["weight_bytes"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_way_of_saving(tiny_llama, tmp_path, way):
    clean = results(tiny_llama, tmp_path / "clean", str.encode)
    folder = tmp_path / "mon modèle (2)"
    assert results(tiny_llama, folder, WAYS[way], UNCHANGED.get(way, ())) == clean


def test_another_encoding_is_named(tiny_llama, tmp_path):
    with pytest.raises(FirstwordError, match=r"schema.json is not valid UTF-8 .* Save it as UTF-8"):
        results(tiny_llama, tmp_path / "model", lambda text: text.encode("cp1252", "replace"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["no BOM", "BOM"])
def test_short_texts_in_every_encoding(encoding, bom):
    for text in ("", "a", "é", "ab", "abc", "a語"):
        assert decode_text((bom + text).encode(encoding), "text", FirstwordError) == text


@pytest.mark.slow
def test_a_read_only_mount(tiny_llama, tmp_path):
    require(shutil.which("unshare") and os.geteuid() == 0, "unshare, and root")
    folder = shutil.copytree(tiny_llama, tmp_path / "read only")
    command = [*FIRSTWORD, "run", folder, "a", "--seed=0", "--max-tokens=5", "--cache-dir"]
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', folder]
    done = subprocess.run([*mounted, *command, folder / "cache"], capture_output=True, check=True)
    assert done.stdout == subprocess.check_output([*command, tmp_path / "cache"])
    assert b"Read-only file system" in done.stderr
