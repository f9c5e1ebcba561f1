import typer
from typer.testing import CliRunner

from firstword.cli.serve import serve
from firstword.errors import OptionError
from firstword.server import launch


def port_of(monkeypatch, *flags, variable=None):
    """Gives the port that `serve` would listen on, if any, and what it printed."""
    ports, app = [], typer.Typer()
    app.command()(serve)

    def refuse(options):
        ports.append(options.port)
        raise OptionError("It goes no further.")

    monkeypatch.setattr(launch, "_bind", refuse)
    result = CliRunner().invoke(app, ["model", *flags], env={"FIRSTWORD_PORT": variable})
    return next(iter(ports), None), result.output


def test_the_variable_that_kubernetes_sets_is_ignored_with_a_notice(monkeypatch):
    port, printed = port_of(monkeypatch, variable="tcp://10.0.0.1:9000")
    assert port == 8000 and "Ignoring FIRSTWORD_PORT" in printed
    assert port_of(monkeypatch, "--port=1", variable="tcp://10.0.0.1:9000") == (1, "")
    assert port_of(monkeypatch, variable="9000") == (9000, "")


def test_any_other_wrong_port_is_refused(monkeypatch):
    for text in ("tcp://10.0.0.1:9000", "65536", "-1", "http"):
        port, printed = port_of(monkeypatch, f"--port={text}")
        assert port is None and "--port" in printed
