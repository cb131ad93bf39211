"""Small data sets in the layouts of WikiText and WinoGrande."""

import json
import random

WORDS = "mill wheel river stone grain sack flour the a of turns , . @-@ ( ) 's café".split(" ")


def articles(count=5):
    chance = random.Random(0)

    def line():
        return " " + " ".join(chance.choices(WORDS, k=chance.randint(5, 60))) + " \n"

    return [f" = Mill {at} = \n \n{line()} = = Part = = \n{line()}{line()} " for at in range(count)]


def choices(count=12):
    chance = random.Random(1)

    def some(count):
        return " ".join(chance.choices(WORDS[:10], k=count))

    options = (chance.sample(WORDS[:7], 2) for _ in range(count))
    return [
        {"sentence": f"{some(6)} _ {some(3)}.", "option1": one, "option2": other, "answer": chance.choice("12")}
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
