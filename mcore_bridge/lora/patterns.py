"""peft's ways to pick modules by name, in a time that does not grow with the number of names that it is given."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

# A module's name as a regular expression: it has a fixed length, and only its bare dots match other characters.
_NAME = re.compile(r"(?P<anchored>\^?)(?P<text>(?:[\w.]|\\\.)+)\$?")
_CHARACTER = re.compile(r"\\?.")

Wildcards = tuple[int, ...]


def endings(name: str) -> Iterator[str]:
    """The name, and what follows each of its dots."""
    yield name
    yield from (name[at + 1 :] for at, character in enumerate(name) if character == ".")


class Patterns:
    """The keys of a `rank_pattern`: regular expressions for one of a name's `endings`, of which the first counts.

    Tools write one for each module. Those that are plain names are looked up, and only the others are tried.
    """

    def __init__(self, patterns: Iterable[str], compiled: Callable[[str], re.Pattern[str]]) -> None:
        self._patterns, self._compiled = list(patterns), compiled
        self._others: list[int] = []
        # By their length, and then by where their wildcards are and whether they start with ^.
        self._names: dict[int, dict[tuple[Wildcards, bool], dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
        for index, pattern in enumerate(self._patterns):
            if match := _NAME.fullmatch(pattern):
                characters = _CHARACTER.findall(match["text"])
                wildcards = tuple(at for at, character in enumerate(characters) if character == ".")
                table = self._names[len(characters)][wildcards, bool(match["anchored"])]
                table.setdefault(match["text"].replace("\\", ""), index)
            else:
                self._others.append(index)

    def first(self, name: str) -> str | None:
        best = min(self._among_names(name), default=len(self._patterns))
        for index in self._others:
            if index > best:
                break
            if self._compiled(rf"(.*\.)?({self._patterns[index]})$").match(name):
                return self._patterns[index]
        return self._patterns[best] if best < len(self._patterns) else None

    def _among_names(self, name: str) -> Iterator[int]:
        for ending in endings(name) if self._names else ():
            for (wildcards, anchored), table in self._names.get(len(ending), {}).items():
                characters = list(ending)
                for at in wildcards:
                    characters[at] = "."
                if (key := "".join(characters)) in table and (ending == name or not anchored):
                    yield table[key]
