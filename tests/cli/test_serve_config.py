"""What `firstword serve` makes of its arguments and its config file."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from firstword import OptionError
from firstword.cli import app
from firstword.cli.serve_config import read_config
from firstword.config import EngineOptions
from firstword.server import launch


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Gives the server's options, and each model with its engine options."""
    seen = []

    class Server:
        def __init__(self, options, registry):
            offers = [entry.offer for entry in registry.entries]
            seen.append(
                (options, {x.name: (x.model, EngineOptions.resolve(x.options)) for x in offers})
            )
            registry.is_ready = True

        def serve_until_stopped(self):
            pass

    monkeypatch.setattr(launch, "Server", Server)
    monkeypatch.setattr(sys.modules["firstword.cli.serve"], "format_logs", lambda _: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)

    def configure(*arguments, text=None, encoding="utf-8"):
        if text is not None:
            (tmp_path / "team.toml").write_text(text, encoding=encoding)
            arguments += "--config", tmp_path / "team.toml"
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return seen[-1]

    return configure


def test_names(configure, tmp_path):
    (odd := tmp_path / "lr=1e-4").mkdir()
    _, models = configure("chat=org/a:Q4_K_M", "org/b", odd, f"tuned={odd}")
    expected = {"chat": "org/a:Q4_K_M", "org/b": "org/b", str(odd): str(odd), "tuned": str(odd)}
    assert {name: model for name, (model, _) in models.items()} == expected
    with pytest.raises(OptionError, match="called a"):
        configure("a=org/a", "a=org/b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_comes_before_a_flag_and_that_before_the_top(
    configure, tmp_path, encoding, monkeypatch
):
    (tmp_path / "merged").mkdir()
    monkeypatch.setenv("FIRSTWORD_THREADS", "1")
    text = """
        port = 9000
        max-queue = 5
        weights = "q4"
        kv_cache = "q8"
        threads = 7
        [models]
        embed = "org/embed"
        [models.chat]
        model = "merged"
        weights = "q8"
        prefix-cache = false
        lora = { sql = "./sql", code = "org/code" }
    """
    server, models = configure("--weights=full", "--max-queue=6", text=text, encoding=encoding)
    (_, embed), (path, chat) = models.values()
    assert (server.port, server.max_queue, path) == (9000, 6, str(tmp_path / "merged"))
    assert (embed.weights, embed.kv_cache, embed.threads, embed.lora) == ("full", "q8", 1, None)
    assert (chat.weights, chat.prefix_cache) == ("q8", False)
    assert chat.lora == {"sql": str(tmp_path / "sql"), "code": "org/code"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            '[models.chat]\nmodel = "a"\nwieghts = "q4"',
            r"models.chat.wieghts. Did you mean weights",
        ),
        ('[models.chat]\nmodel = "a"\nweights = "q3"', "models.chat.weights must be one of"),
        ('[models.chat]\nmodel = "a"\nport = 1', "top of the file"),
        ('[models.chat]\nweights = "q4"', "models.chat.model must be"),
        ('[models.llama3.2]\nmodel = "a"', "needs quotes"),
        ('[model.chat]\nmodel = "a"', "no key model. Did you mean models"),
        ('[[models]]\nmodel = "a"', "a table for each model"),
        ('port = "8000"', "port must be a whole number"),
        ("weights = q4", "not valid TOML.*line 1"),
    ],
)
def test_a_mistake_is_named_with_its_key(configure, text, words):
    with pytest.raises(OptionError, match=f"team.toml.*{words}"):
        configure(text=text)


def test_an_adapter_goes_to_the_base_that_it_names(configure, tiny_llama, tiny_adapters):
    flag = f"--lora=sql={tiny_adapters['all']}"
    for base in (tiny_llama, f"someone/{tiny_llama.name}-GGUF:Q4_K_M"):
        _, models = configure("a=org/other", f"b={base}", flag)
        assert [options.lora for _, options in models.values()] == [
            None,
            {"sql": tiny_adapters["all"]},
        ]
    assert configure("org/other", flag)[1]["org/other"][1].lora
    with pytest.raises(OptionError, match=f"sql was made for {tiny_llama}.*--config"):
        configure("org/a", "org/b", flag)
    with pytest.raises(OptionError, match="NAME=PATH"):
        configure("org/a", "--lora=./adapter")


def test_a_missing_path_does_not_become_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.toml").write_text('[models]\nchat = "./tuned/chat"')
    assert read_config(Path("t.toml")).models["chat"]["model"] == str(tmp_path / "tuned/chat")
