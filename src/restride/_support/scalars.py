"""Looking a scalar operation up in one of the tables that are keyed by its name."""

from collections.abc import Mapping
from typing import TypeVar

Rule = TypeVar("Rule")


def rule_for(table: Mapping[str, Rule], op: str, owner: str) -> Rule:
    if op not in table:
        raise NotImplementedError(f"{owner} has no rule for the scalar operation {op!r}")
    return table[op]
