"""A table as a spreadsheet saves it reads like a clean one, or the error names the cause."""

import json

import pytest

from helpers import texts
from helpers.harness import evaluate, refusal, run

ITEMS = texts.choices(2)
HEADER = list(ITEMS[0])
ROWS = [list(item.values()) for item in ITEMS]
PAGES = ["Hello, she said; twice.", '"Well, he began', "Good day."]


def table(*rows, mark=",", end="\r\n"):
    return "".join(mark.join(row) + end for row in rows)


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def samples(model, task, path):
    return evaluate(model, "--data", f"{task}={path}")["samples"]


@pytest.fixture(scope="module")
def clean(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    choices = texts.write_lines(folder / "choices.jsonl", ITEMS)
    pages = texts.write_lines(folder / "pages.jsonl", [{"text": page} for page in PAGES])
    return samples(model, "winogrande", choices) | samples(model, "wikitext", pages)


CHOICES = {
    "unicode.txt": table(["My items", "", "", ""], HEADER, *ROWS, mark="\t").encode("utf-16"),
    "stated.csv": ("sep=|\r\n" + table(HEADER, *ROWS, mark="|")).encode("utf-8-sig"),
    "titled.csv": table(
        ["Items, 2024"], [], ["By", "Ann"], HEADER, ROWS[0], [""] * 4, ["  "], HEADER, ROWS[1], mark=";"
    ),
    "key.csv": table(["Answer", "key", "", ""], HEADER, *ROWS),
    "headings.csv": table(["", "SENTENCE", "Option 1", "Option_2", "Answer ", "Notes"], *(["0", *row] for row in ROWS)),
    "spaced.csv": table(HEADER, *ROWS, mark=", ", end="\r"),
    "quoted.csv": table(*([f'"{cell}"' for cell in row] for row in [HEADER, *ROWS])),
    "decimals.csv": table(HEADER, *([row[0], row[1] + " ", row[2], row[3] + ",00"] for row in ROWS), mark=";"),
}
DOCUMENTS = {
    "column.csv": 'Text\r\nHello, she said; twice.\r\n"""Well, he began"\r\n""\r\nGood day.',
    "raw.tsv": table(["id", "text"], *(["1", page] for page in PAGES), mark="\t"),
    "numbered.txt": table(["Page", "Text"], *(["7", '"' + page.replace('"', '""') + '"'] for page in PAGES), mark="\t"),
}


@pytest.mark.parametrize("name", CHOICES | DOCUMENTS)
def test_reads_like_a_clean_one(model, clean, tmp_path, name):
    task = "winogrande" if name in CHOICES else "wikitext"
    assert samples(model, task, saved(tmp_path / name, (CHOICES | DOCUMENTS)[name]))[task] == clean[task]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ('id,text\n1,One\n\n2,"Two\n3,Three\n', "line 4 has a quote"),
        ("id,text\n1,Hello, she said\n", "line 2 has 3 cells"),
        ("id,text\n1,One\nand more\n", "line 3 has 1 cells"),
        ('id, text\n1, "One"\n', "space before a quote"),
        ("text,Text\na,b\n", "two columns"),
        ("id,kind\n1,text\n2,text\n", "no header"),
        ("text\ncafé\n".encode("cp1252"), "UTF-8"),
        ("text\nOne\n".encode("utf-16-le"), "byte order mark"),
        (b"PK\x03\x04\x14\x00\x06\x00\xff", "workbook"),
    ],
)
def test_the_error_names_the_cause(model, tmp_path, content, says):
    message = refusal("eval", model, "--data", f"wikitext={saved(tmp_path / 'sheet.csv', content)}")
    assert says in message and "sheet.csv" in message


def test_a_benchmarks_lengths(server, tmp_path):
    flags = ["bench", "serve", "--port", server.port, "--dataset-name", "custom", "--num-prompts", 2, "--ignore-eos"]
    flags += ["--result-filename", tmp_path / "out", "--dataset-path"]
    run(*flags, saved(tmp_path / "a.csv", "Prompt\nPrompt;Output tokens\nhello;5\n;\nbye;2,0\n"))
    assert json.loads((tmp_path / "out").read_text())["total_output_tokens"] == 7
    assert "line 2 must have a whole number" in refusal(
        *flags, saved(tmp_path / "a.csv", "prompt;output_tokens\na;1.000")
    )


def test_prose_that_is_indented_with_tabs_is_no_table(model, tmp_path):
    path = saved(tmp_path / "book.txt", "\tA book\n\tContent\n\tOne\n\tTwo\n")
    assert len(samples(model, "wikitext", path)["wikitext"]) == 1
