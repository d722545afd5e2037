"""The parser of the commands that take no config."""

import argparse
from typing import NoReturn

from lightning_xai.core import InputError, near_names


class PlainParser(argparse.ArgumentParser):
    """Treats a wrong option as any other bad input."""

    def error(self, message: str) -> NoReturn:
        """Refuse the command line, and suggest the option that may have been meant."""
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = near_names(unknown[0], self._option_string_actions) if unknown else ""
        raise InputError(f"{message}.{hint} '{self.prog} --help' lists the options.")

    def add_imports(self) -> None:
        """Add ``--imports``, by which a user lets a stored run use their code."""
        self.add_argument(
            "--imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="A module of your own, whose classes or functions a run names.",
        )
