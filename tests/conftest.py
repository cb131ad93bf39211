import pytest

from helpers import scripted, stand_in_hub, texts, tiny, tiny_vision
from helpers.harness import RECIPES, Server, run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # These tests are of the CPU, also on a machine with a GPU.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model):
    with Server(model, "--served-model-name", "tiny", "alias") as running:
        yield running


@pytest.fixture
def client(server):
    return server.openai()


@pytest.fixture(scope="session")
def reciting(tmp_path_factory):
    with Server(scripted.write(tmp_path_factory.mktemp("scripted")), "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny_vision.write(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def seeing(vision_model):
    with Server(vision_model) as running:
        yield running


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("uneven"), tiny.EVEN, tiny.with_outliers())


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return texts.write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def quantized(uneven, tmp_path_factory):
    """A folder with a checkpoint for each recipe."""
    folder = tmp_path_factory.mktemp("quantized")
    (folder / "text.txt").write_text("".join(texts.articles(40)[5:]))
    for recipe in RECIPES:
        run("quantize", uneven, "--recipe", recipe, "--output", folder / recipe, "--calibration", folder / "text.txt")
    return folder


@pytest.fixture
def hub(model, tmp_path):
    with stand_in_hub.serving(model, tmp_path) as running:
        yield running
