"""The timm network inside a method, and how a checkpoint names it."""

from dataclasses import dataclass
from typing import Any

from lightning_xai.core import Classifier
from lightning_xai.models.loading.architectures import create_classifier
from lightning_xai.models.loading.building import registered_config


@dataclass
class Backbone:
    """The three settings that choose a network."""

    architecture: str
    pretrained: bool
    options: dict[str, Any] | None

    def create(self, num_classes: int, image_size: int) -> Classifier:
        """Build the network, and from then on describe it in timm's own terms."""
        model, blueprint = create_classifier(
            self.architecture,
            num_classes=num_classes,
            image_size=image_size,
            pretrained=self.pretrained,
            options=self.options,
        )
        self.architecture, self.options = blueprint.architecture, blueprint.options
        return model

    def settings(self) -> dict[str, Any]:
        """Return what a checkpoint stores."""
        return {"architecture": self.architecture, "architecture_options": self.options}


def stored_backbone(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's settings in a form that cannot cause a download."""
    registered_config(settings["architecture"])
    return settings | {"pretrained": False}
