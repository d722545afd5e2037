"""Train, run and score explanations of image classifiers."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports
from lightning_xai.version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_xai.api import (
        audit,
        evaluate,
        explain,
        export,
        load_audit,
        load_results,
        recommend,
    )
    from lightning_xai.auditing.result import Audit
    from lightning_xai.core import (
        Attribution,
        Batch,
        Classifier,
        Explainer,
        InputError,
        ModelRunner,
    )
    from lightning_xai.evaluation.logger.callback import ExplanationLogger
    from lightning_xai.evaluation.stored_maps import read_maps
    from lightning_xai.explanations.result import Explanations
    from lightning_xai.methods.loading import load_classifier
    from lightning_xai.recommending.result import Recommendation
    from lightning_xai.results import Results
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Attribution",
    "Audit",
    "Batch",
    "Classifier",
    "Explainer",
    "ExplanationLogger",
    "Explanations",
    "InputError",
    "ModelRunner",
    "Recommendation",
    "Results",
    "audit",
    "evaluate",
    "explain",
    "export",
    "load_audit",
    "load_classifier",
    "load_results",
    "read_maps",
    "recommend",
]
