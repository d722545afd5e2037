"""The ``export`` command."""

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.experiments.export import CARD, exported
from lightning_xai.methods.class_paths import import_modules, trusting
from lightning_xai.methods.exports import CLASSIFIER


def export(args: list[str]) -> int:
    """Run the command. Nothing is uploaded."""
    parser = PlainParser(
        prog="lightning_xai export", description=COMMANDS["export"], allow_abbrev=False
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="The folder of a finished run of fit, or a checkpoint.")
    add("--out", required=True, metavar="DIR", help="A new folder.")
    add("--classifier", metavar="MODEL", help="That of a DiffMask or an AHA, if it has moved.")
    add("--trust_code", action="store_true", help="Let the file given as --classifier run code.")
    parser.add_imports()
    options = parser.parse_args(args)
    import_modules(options.imports)
    moved = {"classifier": options.classifier} if options.classifier else {}
    with trusting(moved.values(), options.trust_code, options.imports):
        folder = exported(options.run, options.out, **moved)
    included = ", with the weights of its classifier" * (folder / CLASSIFIER).is_dir()
    print(f"Exported to {folder}{included}.")
    print(f"Before you share it, add your data and a licence to {folder / CARD}.")
    return 0
