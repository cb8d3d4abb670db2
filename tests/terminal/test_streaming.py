import sys

from jaxmodel.terminal import streaming


def test_a_terminal_gets_no_control_codes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    streaming.show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\\x1b[2J\n"
