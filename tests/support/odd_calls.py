"""Calls spelled from templates, in which each word in capitals is drawn from a pool of usual and of odd values."""

import re

ODD_SHARE = 0.2


class Pool:
    """Two lists of sources, each separated by semicolons. A source may name other pools."""

    def __init__(self, usual, odd):
        self.usual, self.odd = ([source.strip() for source in text.split(";")] for text in (usual, odd))

    def draw(self, rng):
        return rng.choice(self.odd if rng.random() > 1 - ODD_SHARE else self.usual)


def spelled(template, pools, rng):
    """The template with its pools drawn. What stands in «» is left out half of the time."""
    source = re.sub("«(.*?)»", lambda found: rng.choice(["", found[1]]), template)
    return re.sub(r"\b[A-Z]{2,}\b", lambda found: spelled(pools[found[0]].draw(rng), pools, rng), source)
