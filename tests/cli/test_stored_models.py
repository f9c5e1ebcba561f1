"""`firstword list`, `rm` and `cache clear`, on a hub cache of their own."""

import hashlib
import json
import os

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from firstword import LLM, FirstwordError
from firstword.cli import app
from support.checkpoints import copy_of
from support.commands import firstword
from support.gguf_files import convert


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def listed():
    return {row.pop("model"): row for row in json.loads(call("list", "--json"))}


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Puts files into the cache as the hub's client does."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FIRSTWORD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def download(repo, files):
        root = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        for folder in ("blobs", "snapshots/abc"):
            (root / folder).mkdir(parents=True)
        for name, path in files.items():
            blob = hashlib.sha256(name.encode()).hexdigest()
            (root / "blobs" / blob).write_bytes(path.read_bytes())
            (root / "snapshots/abc" / name).symlink_to(f"../../blobs/{blob}")
        return root

    return download


def test_rm_removes_only_what_it_names(download, tiny_llama, tmp_path):
    files = {path.name: path for path in tiny_llama.iterdir()}
    gguf = convert(tiny_llama, tmp_path / "model.gguf")
    whole = download("org/tiny", files)
    download("org/tiny-2", files)
    download("org/unfinished", {"model.safetensors": files["model.safetensors"]})
    quants = download("org/tiny-GGUF", {"tiny-Q8_0.gguf": gguf, "tiny-Q4_K_M.gguf": gguf})
    for model in ("org/tiny", "org/tiny-2", "org/tiny-GGUF", "org/tiny-GGUF:q8_0"):
        with LLM(model, disk_cache="1MiB") as llm:
            llm.generate("the " * 40)
    before = listed()
    assert before.pop("org/unfinished")["kind"] == "cannot run"
    assert list(before) == ["org/tiny", "org/tiny-2", "org/tiny-GGUF:Q4_K_M", "org/tiny-GGUF:Q8_0"]
    assert all(row["packed_bytes"] and row["kind"] == "language model" for row in before.values())
    assert before["org/tiny-GGUF:Q8_0"]["download_bytes"] == gguf.stat().st_size

    with pytest.raises(FirstwordError, match="Nothing is stored for org/tin"):
        call("rm", "org/tiny", "org/tin")
    call("rm", "org/tiny", "org/tiny-GGUF:Q4_K_M", "org/unfinished")
    assert listed() == {name: before[name] for name in ("org/tiny-2", "org/tiny-GGUF:Q8_0")}
    assert not whole.exists() and len(list((quants / "blobs").iterdir())) == 1
    cached = {row["model"] for row in json.loads(call("cache", "--json"))}
    assert cached == {"org/tiny-2", "org/tiny-GGUF:q8_0"}


@pytest.mark.parametrize("command", [["rm"], ["cache", "clear"]])
def test_a_users_folder_stays_however_it_is_spelled(download, tiny_llama, tmp_path, command):
    folder, other = copy_of(tiny_llama, tmp_path), copy_of(tiny_llama, tmp_path / "elsewhere")
    shadowed = download("model", {path.name: path for path in tiny_llama.iterdir()})
    files = sorted(os.listdir(folder))
    LLM(other).close()
    for opened, removed in [("./model", "./model"), ("model/", folder), (folder, "model")]:
        LLM(opened).close()
        assert listed()[str(folder)]["packed_bytes"]
        call(*command, removed)
        assert str(folder) not in listed() and str(other) in listed()
    assert sorted(os.listdir(folder)) == files and shadowed.exists()


def test_links_in_the_cache_are_not_followed_out_of_it(download, tiny_llama, tmp_path):
    own = copy_of(tiny_llama, tmp_path)
    root = download("org/linked", {})
    for path in own.iterdir():
        (root / "snapshots/abc" / path.name).symlink_to(path)
    call("rm", "org/linked")
    assert not root.exists() and len(os.listdir(own)) == len(os.listdir(tiny_llama))


def test_help_has_sections_and_examples():
    text = call("run", "--help")
    assert all(f"\n{title}:\n" in text for title in ("Sampling", "Batches", "Memory", "Examples"))


@pytest.mark.slow
def test_the_shell_completes_commands_and_models(download, tiny_llama, tmp_path):
    download("org/tiny", {"model.safetensors": tiny_llama / "model.safetensors"})
    for words, expected in [("firstword se", "serve"), ("firstword run org/t", "org/tiny")]:
        done = firstword(
            _FIRSTWORD_COMPLETE="complete_bash",
            COMP_WORDS=words,
            COMP_CWORD=str(words.count(" ")),
            HF_HUB_CACHE=str(tmp_path / "hub"),
        )
        assert done.stdout.split() == [expected]
