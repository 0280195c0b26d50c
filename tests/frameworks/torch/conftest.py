import pytest

import hlow

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is compiled."""
    texts = []

    def compile(module, **options):
        texts.append(str(module))
        return hlow.compile(module, **options)

    monkeypatch.setattr("hlow.frameworks.torch.segment.compile", compile)
    return texts
