"""Real English text that needs no download: the language reference that ships with Python."""

import random
from pydoc_data.topics import topics


def passages(count: int, seed: int = 0) -> list[str]:
    """Distinct paragraphs of prose, in a seeded order."""
    paragraphs = {" ".join(block.split()) for text in topics.values() for block in text.split("\n\n")}
    prose = sorted(text for text in paragraphs if len(text) > 150 and sum(map(str.isalpha, text)) > 0.75 * len(text))
    return random.Random(seed).sample(prose, count)


def sentences(count: int) -> list[str]:
    """Distinct ones, each the first of a passage."""
    firsts = dict.fromkeys(text.split(". ")[0] for text in passages(2 * count))
    return [text for text in firsts if len(text) < 250][:count]
