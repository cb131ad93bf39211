"""Small data sets in the layouts of WikiText and WinoGrande."""

import json
import random

WORDS = "mill wheel river stone grain sack flour the a of turns , . @-@ ( ) 's café".split(" ")


def articles(count=5):
    rng = random.Random(0)

    def line():
        return " " + " ".join(rng.choices(WORDS, k=rng.randint(5, 60))) + " \n"

    return [f" = Mill {index} = \n \n{line()} = = Part = = \n{line()}{line()} " for index in range(count)]


def choices(count=12):
    rng = random.Random(1)

    def phrase(count):
        return " ".join(rng.choices(WORDS[:10], k=count))

    options = (rng.sample(WORDS[:7], 2) for _ in range(count))
    return [
        {"sentence": f"{phrase(6)} _ {phrase(3)}.", "option1": one, "option2": other, "answer": rng.choice("12")}
        for one, other in options
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write(folder):
    """The flags that name both files."""
    (folder / "wiki.txt").write_text("\n".join(articles()))
    write_lines(folder / "wino.jsonl", choices())
    return ["--data", f"wikitext={folder / 'wiki.txt'}", "--data", f"winogrande={folder / 'wino.jsonl'}"]
