import pytest

from helpers import formats, scripted, stand_in_hub, texts, tiny, tiny_vision
from helpers.harness import RECIPES, Server, run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Gives each test worker its own weight and kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # These tests are of the CPU, also on a machine with a GPU.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def seeded_formats():
    """Keeps a test's random weights independent of the tests that its worker ran before."""
    formats.reseed()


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
def scripted_server(tmp_path_factory):
    with Server(scripted.write(tmp_path_factory.mktemp("scripted")), "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny_vision.write(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def vision_server(vision_model):
    with Server(vision_model) as running:
        yield running


@pytest.fixture(scope="session")
def outlier_model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("uneven"), tiny.EVEN, tiny.with_outliers())


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The --data flags for a small WikiText and a small WinoGrande."""
    return texts.write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def quantized(outlier_model, tmp_path_factory):
    """A folder with a checkpoint for each recipe."""
    folder = tmp_path_factory.mktemp("quantized")
    (folder / "text.txt").write_text("".join(texts.articles(40)[5:]))
    for recipe in RECIPES:
        run(
            "quantize",
            outlier_model,
            "--recipe",
            recipe,
            "--output",
            folder / recipe,
            "--calibration",
            folder / "text.txt",
        )
    return folder


@pytest.fixture
def hub(model, tmp_path):
    with stand_in_hub.serving(model, tmp_path) as running:
        yield running
