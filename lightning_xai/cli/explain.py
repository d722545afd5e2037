"""``lightning_xai explain``: image files in, heatmaps and a page out."""

import argparse
import sys
from functools import partial
from typing import get_args

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.model_options import MODEL_HELP, add_model_options, with_numbers_joined
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.core import InputError
from lightning_xai.core.hardware import Speed
from lightning_xai.evaluation.registry import EXPLAINERS
from lightning_xai.experiments.signals import STOPPED, Stopped, stop_now, stopping
from lightning_xai.explanations.job import Job
from lightning_xai.explanations.output import PAGE
from lightning_xai.explanations.result import FIGURE_IMAGES, Explanations
from lightning_xai.methods.class_paths import import_modules, trusting
from lightning_xai.viz.paper import check_format


def explain(args: list[str]) -> int:
    """Run the command, and return 0, 2 if any file had to be skipped, or 143 after SIGTERM."""
    options = vars(parse_options(args))
    if (figure := options.pop("figure")) is not None:
        check_format(figure)
    try:
        with stopping(stop_now), trusting([], modules=options["imports"]):
            import_modules(options.pop("imports"))
            job = Job(**options)
            progress, on_start = sys.stderr.isatty(), partial(_print_facts, job)
            try:
                if figure is None:
                    job.run(progress, on_start)
                else:
                    Explanations(job, progress, on_start, keep=FIGURE_IMAGES).figure(figure)
            finally:
                for reason in job.skipped:
                    print(f"lightning_xai: skipped: {reason}", file=sys.stderr)
    except Stopped:
        print("lightning_xai: Stopped by a signal.", file=sys.stderr)
        return STOPPED
    methods = ", ".join(method.name for method in job.methods)
    page = f" Open {job.out / PAGE}" if job.out and job.done else ""
    print(f"Explained {job.done} of {len(job.images)} images with {methods}.{page}")
    if defects := job.writer.defects:
        print(f"Maps that are empty, constant or not finite, and marked so: {defects}.")
    for title, caveat in job.caveats.items():
        print(f"Do not trust {title}. {caveat}")
    return 2 if job.skipped else 0


def _print_facts(job: Job) -> None:
    if job.overlays:
        print(f"Overlays of earlier calls, which are not explained: {job.overlays}.")
    for name, fact in job.facts.items():
        print(f"{name}: {fact}")


def parse_options(args: list[str]) -> argparse.Namespace:
    """Parse the command line."""
    parser = PlainParser(
        prog="lightning_xai explain",
        description=COMMANDS["explain"],
        epilog=f"Methods: {', '.join(EXPLAINERS)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("images", nargs="+", metavar="PATH", help="Image files, or folders to search.")
    add("--out", required=True, metavar="DIR", help="Where the results go.")
    add(
        "--model",
        action="append",
        default=[],
        help=f"{MODEL_HELP} By default, the run that is given as a method.",
    )
    add(
        "--method",
        dest="methods",
        action="append",
        metavar="NAME",
        help="Repeat for several. var:NAME refines one, NAME,option=value sets an option, a run "
        "folder gives its learned maps, and 'all' is every method that fits. captum:NAME, "
        "pytorch_grad_cam:NAME, module:function and saved:FOLDER name other people's methods and "
        "saved maps. By default, a good one for the model.",
    )
    add(
        "--target",
        dest="targets",
        action="append",
        metavar="CLASS",
        help="A class index or name; repeat for several. By default, each image's top class.",
    )
    add(
        "--resize",
        choices=("squash", "crop"),
        default="squash",
        help="Show the model the whole image (the default), or its usual centre crop.",
    )
    add(
        "--bit_depth",
        type=int,
        metavar="BITS",
        help="The bits in use in 16-bit files. By default a trained run's own, or else the least "
        "that holds all the files.",
    )
    add(
        "--window",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="The values of black and white in every scan, such as -160 240. It replaces a DICOM "
        "file's own window.",
    )
    add("--top", type=int, default=3, help="How many top classes the page lists (3).")
    add(
        "--intervene",
        type=float,
        metavar="SHARE",
        help="Remove this share of the image, such as 0.1, where each map is highest, and show "
        "what that does to every target.",
    )
    add(
        "--figure",
        metavar="FILE",
        help="Also draw the first six images as a figure for a paper: .pdf, .png or .svg.",
    )
    add("--overwrite", action="store_true", help="Replace earlier results in --out.")
    parser.add_imports()
    add_model_options(parser)

    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1 or mps. By default, the best there is.")
    add(
        "--batch_size",
        "--chunk_size",
        type=int,
        help="The most images in one pass, which bounds memory. By default, what suits the device.",
    )
    add(
        "--speed",
        choices=get_args(Speed),
        help="plain runs the network as it is, and exact (the default) a rearranged copy.",
    )

    options = parser.parse_intermixed_args(with_numbers_joined(args))
    if len(set(options.model)) > 1:
        raise InputError("explain takes one --model. Call it once for each, with another --out.")
    options.model = next(iter(options.model), None)
    if options.speed == "fastest":
        raise InputError(
            "--speed fastest would do nothing, since maps are always made in float32. Leave it out."
        )
    return options
