"""The pixel architecture, a second stage."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lightning_xai.core import Batch, InputError
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.base import Outcome
from lightning_xai.methods.importance.ia import IA
from lightning_xai.methods.importance.networks import PixelNetwork
from lightning_xai.methods.importance.second_stage import Frozen, SecondStage
from lightning_xai.methods.supervised import MeanScore
from lightning_xai.methods.validation_sample import validation_sample

_THRESHOLD = 0.1
# How far equal values may keep a quantile off its share.
_TOLERANCE = 0.05


class PA(SecondStage):
    """PA(p, t): any backbone, trained on images whose unimportant patches are blanked.

    Section 3.3 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure".

    Args:
        importance: The IA's checkpoint or run folder. The command line also takes its config.
        threshold: The paper's t; by default 0.1. At 0 the original variant is its plain backbone.
        variant: ``original`` blanks the patches with a < t, and ``modified`` all the others.
        architecture: A timm name such as ``resnet50.a1_in1k``, or a Hugging Face ViT or DINOv2.
        pretrained: Whether to start from its published weights.
        architecture_options: Plain values for timm's constructor, such as ``drop_path_rate``.
        blank_colour: A value in [0, 1] for each channel. By default the backbone's mean, which it
            sees as zero.
        masked_share: In place of ``threshold``, which means something else for every IA. When
            training starts, t is set so that this share of the validation images' patches is
            blanked. The checkpoint stores that t.
    """

    adjustable = ("threshold", "variant", "blank_colour")

    def __init__(
        self,
        importance: str | Path | IA,
        threshold: float | None = None,
        variant: Literal["original", "modified"] = "original",
        architecture: str = "resnet50",
        pretrained: bool = False,
        architecture_options: dict[str, Any] | None = None,
        blank_colour: tuple[float, ...] | None = None,
        masked_share: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if masked_share is not None:
            is_share = 0 < masked_share < 1
            require_valid(("masked_share", masked_share, is_share, "a share above 0 and below 1"))
            cause = "beside a masked_share (to use the threshold, give masked_share=null)"
            refuse_unused(PA, cause, threshold=threshold)
        self.hparams["threshold"] = threshold = _THRESHOLD if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold is {threshold}. Give an importance from 0 to 1.")
        check_choice("variant", variant, ("original", "modified"))
        if blank_colour is not None and not all(0 <= value <= 1 for value in blank_colour):
            raise InputError(
                f"blank_colour is {blank_colour}. Give values from 0 to 1, not to 255."
            )
        if blank_colour is not None and len(blank_colour) != self.channels:
            raise InputError(
                f"blank_colour is {blank_colour}. Give a value for each channel: {self.channels}."
            )
        first = self.copy_first_stage(importance)
        model = self.create_backbone(architecture, pretrained, architecture_options)
        scorer = Frozen(first.network.importance_net)
        model.network = PixelNetwork(scorer, first.model, model, threshold, variant, blank_colour)
        model.history = first.model.history
        self.adopt(model)
        self.eval_metrics["masked_share"] = MeanScore()

    @classmethod
    def restore(cls, checkpoint: dict[str, Any], source: str | Path, **overrides: Any) -> Self:
        """Keep a threshold that is given, also if the module is trained further."""
        unset = {"masked_share": None} if "threshold" in overrides else {}
        return super().restore(checkpoint, source, **unset | overrides)

    def on_fit_start(self) -> None:
        """Also find the threshold of a ``masked_share``."""
        super().on_fit_start()
        if (wanted := self.hparams["masked_share"]) is None:
            return
        network, ordered = self.network, self._validation_importance().sort().values
        assert isinstance(network, PixelNetwork)
        below = wanted if network.variant == "original" else 1 - wanted
        own = float(ordered[min(round(below * len(ordered)), len(ordered) - 1)])
        self.hparams["threshold"] = network.threshold = self.trainer.strategy.broadcast(own)
        found = float(network.blanked(ordered).float().mean())
        if abs(found - wanted) > _TOLERANCE:
            raise InputError(
                f"No threshold blanks {wanted:.0%} of the patches: the IA gives too many of them "
                f"the importance {own:.3g}, at which {found:.0%} are blanked. Give another "
                "masked_share, or train the IA with a lower contrast."
            )
        self.print(f"A threshold of {own:.3g} blanks {found:.0%} of the validation patches.")

    @torch.no_grad()
    def _validation_importance(self) -> Tensor:
        """Return that of each patch of some validation images."""
        batches = validation_sample(self.trainer, "masked_share", "give PA a threshold")
        inputs = (self.model.normalize(batch.images.to(self.model.mean)) for batch in batches)
        return torch.cat([self.network.importance(one).float().flatten() for one in inputs])

    def require_effect(self, changes: dict[str, Any], scored: bool) -> None:
        """Refuse all changes where only maps are made, which are the first stage's."""
        if changes and not scored:
            raise InputError(
                f"{', '.join(changes)} would do nothing in an explainer: PA's maps are its first "
                "stage's importance. To see what blanking does to PA's predictions, use "
                f"'lightning_xai test --ckpt_path RUN --model.{next(iter(changes))} ...'."
            )

    def infer(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """Also count the blanked patches."""
        logits, outcome = super().infer(batch)
        assert outcome.attribution is not None
        assert isinstance(self.network, PixelNetwork)
        blanked = self.network.blanked(outcome.attribution.values[:, 0])
        self.eval_metrics["masked_share"].update(blanked.float().mean((1, 2)))
        return logits, outcome
