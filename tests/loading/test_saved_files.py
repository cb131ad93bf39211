"""Files as Windows and editors save them read like clean ones."""

import json

import pytest

from helpers import tiny
from helpers.harness import Server, evaluate

TEMPLATE = "{% for m in messages %}\n[{{ m.role }}]\n{{ m.content }} é\n{% endfor %}"


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def save(request):
    def write(path, text):
        mark = "\ufeff" if "16" in request.param else ""
        path.write_bytes((mark + text.replace("\n", "\r\n")).encode(request.param))
        return path

    return write


def rendered(server):
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": "Hi"}])["tokens"]
    return server.post("/detokenize", tokens=tokens)["prompt"]


def test_every_file_of_a_folder(save, tmp_path, server):
    folder = tiny.write_shards(tiny.write(tmp_path, tensors={}), tiny.weights())
    for path in folder.glob("*.json"):
        save(path, "\n" + json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False) + "\n\n")
    save(folder / "chat_template.jinja", TEMPLATE)
    with Server(folder) as saved:
        assert saved.scores(tiny.TOKENS) == server.scores(tiny.TOKENS) and "warning" not in saved.log()
        assert rendered(saved) == "[user]\nHi é\n"


def test_a_template_that_a_flag_names(save, model, tmp_path):
    with Server(model, "--chat-template", save(tmp_path / "chat.jinja", TEMPLATE + "\n")) as server:
        assert rendered(server) == "[user]\nHi é\n"


def test_evaluation_data(save, model, data, tmp_path):
    files = dict(word.split("=") for word in map(str, data) if "=" in word)
    saved = []
    for task, name in files.items():
        with open(name) as file:
            text = file.read()
        path = save(tmp_path / name.rsplit("/")[-1], text if task == "wikitext" else text.replace("\n", "\n\n"))
        saved += ["--data", f"{task}={path}"]
    assert len(files) == 2 and evaluate(model, *saved)["results"] == evaluate(model, *data)["results"]
