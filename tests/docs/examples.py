"""Finding the examples in Markdown. CONTRIBUTING.md gives the convention."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_FENCE = re.compile(r"^ *(```+|~~~+)(.*)\n((?s:.*?))^ *\1 *$", re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`(?:\s+\(needs\s+([^)]+)\))?")
_INLINE_COMMAND = re.compile(r"(python -m )?lightning_xai\s+(-|\S+\s)")
_MARK = re.compile(r"# Needs: (\S.*)")
_FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
_LOOP = re.compile(r"for (\w+) in (.*); do")
_NOT_RUN = ("text", "csv", "json", "bibtex")


@dataclass(frozen=True)
class Example:
    """One shell command, or one block of another language.

    Attributes:
        line: Where it starts on its page.
        needs: What its mark says that it needs, if it has one.
    """

    line: int
    language: str
    text: str
    needs: str | None = None

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def file(self):
        """The name under which the reader is to save it."""
        return _first(_FILE_NAME.match(self.text))


def examples(page):
    """Return those in a page's text, in order."""
    found = []
    for fence in _FENCE.finditer(page):
        language, text = fence[2].strip(), textwrap.dedent(fence[3])
        line = _line_of(fence)
        if language in ("sh", "bash"):
            found += _commands(text, line + 1)
        elif language not in _NOT_RUN or re.search(r"^(\$ )?lightning_xai \w", text, re.MULTILINE):
            found.append(Example(line, language, text, _first(_MARK.search(text))))
    prose = _FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), page)
    for span in _SPAN.finditer(prose):
        if _INLINE_COMMAND.match(span[1]):
            found.append(Example(_line_of(span), "sh", " ".join(span[1].split()), span[2]))
    return sorted(found, key=lambda example: example.line)


def _commands(script, start):
    """Yield a script's commands, with one for each turn of a ``for`` loop."""
    rest_needs, loops = None, []
    for found in re.finditer(r"(?:\\\n|.)+", script):
        text = found[0].replace("\\\n", "").strip()
        needs = _first(_MARK.search(text))
        if text.startswith("#"):
            rest_needs = needs or rest_needs
        elif loop := _LOOP.fullmatch(text):
            loops.append((loop[1], shlex.split(loop[2])))
        elif text == "done":
            loops.pop()
        elif text:
            turns = [text]
            for name, values in loops:
                variable = re.compile(rf"\${name}\b|\${{{name}}}")
                turns = [variable.sub(value, turn) for turn in turns for value in values]
            for turn in turns:
                yield Example(start + _line_of(found) - 1, "sh", turn, needs or rest_needs)


def _line_of(match):
    return match.string.count("\n", 0, match.start()) + 1


def _first(match):
    return match[1] if match else None
