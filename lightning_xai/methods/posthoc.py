"""A method that is trained to explain a classifier which it never changes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from lightning_xai.core import CheckpointError, Classifier, InputError
from lightning_xai.methods.base import SelfExplaining
from lightning_xai.methods.checkpoints import HEADER, checkpoint_file
from lightning_xai.methods.class_paths import constructor_arguments, trusting
from lightning_xai.methods.loading import announce, explained_classifier, is_run_folder
from lightning_xai.methods.supervised import Supervised
from lightning_xai.methods.untrusted import any_size
from lightning_xai.models.identity import probe_logits, same_logits, weights_hash
from lightning_xai.results.migrations import posthoc_settings

Network = TypeVar("Network", bound=nn.Module)

# A classifier that is already loaded has no use for these options.
_FOR_LOADING = ("architecture", "prompt", "use_ema")


class PostHoc(SelfExplaining, ABC):
    """Holds frozen networks outside the module tree, and so outside training and the checkpoint.

    The checkpoint stores where the classifier came from and what identifies it. Loading
    fetches it again, from there or from ``classifier=...``, and refuses any other. A factory, or
    a file that can run code, is used only if the caller names it too.

    Args:
        classifier: The model to explain, as ``load_classifier`` takes it. A module is copied. On
            the command line, also a config.
        classifier_options: Other arguments of ``load_classifier``, such as ``architecture``,
            ``class_names``, ``mean``, ``std``, ``task`` and ``trust_code``.
        image_size: The side of the images, in pixels; by default the classifier's own. The
            command line takes it from the data.

    Attributes:
        hashes: A hash of each held network's weights.
        probe: The classifier's logits for a fixed pattern; empty if its size is unknown.
    """

    earlier_stage = "classifier"
    earlier_method = Supervised

    def __init__(
        self,
        classifier: str | Path | nn.Module,
        classifier_options: dict[str, Any] | None = None,
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="classifier", logger=False)
        self.hashes: dict[str, str] = {}
        self.source = self.stage_source(classifier) if isinstance(classifier, str | Path) else None
        with any_size():
            self.hold("model", explained_classifier(classifier, image_size, classifier_options))
        size = self.model.image_size
        self.probe = probe_logits(self.model, size) if size else []

    @abstractmethod
    def explain(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return maps as ``Explainer.attribute`` does, reading this copy of the classifier."""

    def attribute(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the maps of the classifier that is held."""
        return self.explain(self.model, images, targets)

    def hold(self, name: str, network: Network) -> Network:
        """Freeze a network and keep it as this attribute. It follows the module's device."""
        vars(self)[name] = network.eval().requires_grad_(False)
        self.hashes[name] = weights_hash(network)
        return network

    def behaves_alike(self, model: Classifier) -> bool:
        """Return whether a model gives the held classifier's logits, at the cost of one pass."""
        size = self.model.image_size
        return not size or same_logits(self.probe, probe_logits(model, size))

    def setup(self, stage: str) -> None:
        """Say what was assumed, and refuse half precision, in which small steps round away."""
        announce(self.model)
        super().setup(stage)
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision is {self.trainer.precision}, in which {type(self).__name__}'s steps "
                "would round away. Give bf16-mixed, 16-mixed or 32-true."
            )

    def require_same_classes(self) -> None:
        """Refuse data whose labels are not the classifier's outputs. Call it if labels are used."""
        data = getattr(self.trainer, "datamodule", None)
        outputs = data.pair_with(self.model) if data and hasattr(data, "pair_with") else []
        if any(group != (label,) for label, group in enumerate(outputs)):
            raise InputError(
                f"{type(self).__name__} uses the labels here, and those of {type(data).__name__} "
                "are not the classifier's outputs. Train on its predictions, or use data that is "
                "labelled by its outputs."
            )

    @classmethod
    def stage_source(cls, source: str | Path) -> str:
        """Return a path that holds from any folder, or a model's name as it is."""
        path = Path(source).expanduser()
        if is_run_folder(path):
            path = checkpoint_file(path)
        return str(path.resolve() if path.exists() else source)

    def settings(self) -> dict[str, Any]:
        """Return the settings, with what identifies the frozen networks."""
        return super().settings() | {
            "classifier": self.source,
            "digests": self.hashes,
            "probe": self.probe,
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build the module around the frozen networks that it was trained with."""
        arguments = posthoc_settings(settings, constructor_arguments(cls))
        del arguments["digests"]
        arguments.pop("probe", None)
        if arguments["classifier"] is None:
            raise CheckpointError(
                f"This {cls.__name__} was trained for a module or a file that was not stored with "
                "it. Load it with classifier=model, or as a method write PATH,classifier=FILE."
            )
        module, options = cls(**arguments), arguments.get("classifier_options") or {}
        if module.hashes["model"] != settings["digests"].get("model") and "architecture" in options:
            # The hash tells which of a file's two sets of weights it was trained for.
            arguments["classifier_options"] = {"use_ema": False} | options
            module = cls(**arguments)
        module.require_same_networks(settings)
        return module

    @classmethod
    def restore(cls, checkpoint: dict[str, Any], source: str | Path, **overrides: Any) -> Self:
        """Also find a classifier whose run was moved together with this one."""
        settings, given = checkpoint[HEADER]["settings"], dict(overrides)
        stored = Path(str(settings.get("classifier")))
        if "classifier" not in overrides and stored.is_absolute() and not stored.exists():
            here = checkpoint_file(source).resolve().parents
            beside = Path(here[min(2, len(here) - 1)], *stored.parts[-3:])
            if not beside.exists():
                raise CheckpointError(
                    f"{source} explains the classifier {stored}, which is no longer there. Give "
                    "its new place as the classifier, or put its run folder beside this one."
                )
            overrides["classifier"] = beside
        trust_code = (given.get("classifier_options") or {}).get("trust_code") is True
        options = settings.get("classifier_options")
        if isinstance(given.get("classifier"), Classifier) and isinstance(options, dict):
            kept = {name: v for name, v in options.items() if name not in _FOR_LOADING}
            overrides.setdefault("classifier_options", kept)
        with trusting([given.get("classifier")], trust_code):
            module = super().restore(checkpoint, source, **overrides)
        module.require_effect(overrides, scored=True)
        return module

    def check_continues(self, checkpoint: dict[str, Any], source: str | Path) -> None:
        """Also refuse a checkpoint that was trained with other frozen networks."""
        super().check_continues(checkpoint, source)
        self.require_same_networks(checkpoint[HEADER]["settings"])

    def require_same_networks(self, settings: dict[str, Any]) -> None:
        """Refuse to go on if a held network is not the one that stored settings identify."""
        stored = settings["digests"]
        for name in stored | self.hashes:
            if stored.get(name) != self.hashes.get(name):
                role = "classifier" if name == "model" else name
                raise CheckpointError(
                    f"This {type(self).__name__} was trained with another {role}: its weights had "
                    f"the hash {stored.get(name)}, and these have {self.hashes.get(name)}. Give "
                    f"the {role} that it was trained with, or train it again."
                )
        if settings.get("probe") and not same_logits(settings["probe"], self.probe):
            raise CheckpointError(
                f"This {type(self).__name__} was trained with another classifier: one with these "
                "weights, but other logits. Check its architecture and the image size."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self.hashes:
            getattr(self, name)._apply(fn, recurse)
        return super()._apply(fn, recurse)
