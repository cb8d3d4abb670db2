import openai
import pytest

from jaxmodel import formats
from tests.torch_bridge.server import servers


@pytest.fixture(scope="module")
def served():
    with servers.in_thread(servers.chat_model()) as client:
        yield client


@pytest.fixture(scope="module")
def api(served):
    with openai.OpenAI(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model"
    formats.write_model(servers.chat_model(), path)
    return path
