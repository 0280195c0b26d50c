import pytest

from hlow.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HLOW_TRACEBACK", raising=False)


@pytest.fixture
def cli(capsys):
    return lambda line: (main(line.split()), *capsys.readouterr())
