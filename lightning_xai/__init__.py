"""Train, run and score explanations of image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_xai.version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_xai.core import Attribution, Batch, Classifier, Explainer, InputError
    from lightning_xai.methods.loading import load_classifier

__all__ = ["Attribution", "Batch", "Classifier", "Explainer", "InputError", "load_classifier"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command can print its help without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "methods.loading" if name == "load_classifier" else "core"
    return getattr(import_module(f"{__name__}.{module}"), name)
