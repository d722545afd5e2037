"""What masks do to the classifier, which validation is the best, and what to change if none is."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Classifier
from lightning_xai.core.tasks import THRESHOLD, divergence

# A mask has collapsed when it keeps, or masks, less than this share of the patches.
_COLLAPSED = 0.01
_TIE_BREAK = 1e-4

UNVALIDATED = (
    "DiffMask is not known to have converged: these weights were never validated against its "
    "margin."
)


class MaskEffect(NamedTuple):
    """A (B,) value for each image, or their mean.

    Attributes:
        kl: KL(original ‖ masked) between the class distributions, or summed over labels, in nats.
        kept: The share of the patches that is kept.
        agreement: Whether the predicted class, or the set of predicted labels, is unchanged.
    """

    kl: Tensor
    kept: Tensor
    agreement: Tensor


def mask_effect(model: Classifier, original: Tensor, masked: Tensor, kept: Tensor) -> MaskEffect:
    """Compare the (B, C) logits without and with a mask that keeps (B, h, w) of each patch."""
    original, masked = original.float(), masked.float()
    kl = divergence(original, masked, model.task)
    if model.task == "multilabel":
        before, after = (model.predictions(logits) >= THRESHOLD for logits in (original, masked))
        agreement = (before == after).all(1)
    else:
        agreement = original.argmax(1) == masked.argmax(1)
    return MaskEffect(kl, kept.float().mean((1, 2)), agreement.float())


class EffectByDepth(Metric):
    """The mean :class:`MaskEffect` at each depth, over images and processes."""

    is_differentiable = False
    full_state_update = False

    totals: Tensor
    counts: Tensor

    def __init__(self, depths: int) -> None:
        super().__init__()
        self.add_state("totals", torch.zeros(depths, len(MaskEffect._fields)), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(depths, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, found: MaskEffect, depths: Tensor) -> None:
        """Add images that were masked at these (B,) depths."""
        at_depth = F.one_hot(depths, len(self.counts))
        self.totals += (at_depth[..., None] * torch.stack(found, 1).detach()[:, None]).sum(0)
        self.counts += at_depth.sum(0)

    def compute(self) -> Tensor:
        """Return the (depths, 3) means, NaN at a depth that had no image."""
        return self.totals / self.counts[:, None]

    def take(self) -> dict[int, MaskEffect]:
        """Return the means at each depth that had images, and start afresh."""
        if not self.update_called:
            return {}
        means = self.compute()
        self.reset()
        empty = means.isnan().any(1).tolist()
        return {depth: MaskEffect(*row) for depth, row in enumerate(means) if not empty[depth]}


class Validation(NamedTuple):
    """One validation: the mean KL, the share of patches kept, and λ at the time."""

    kl: float
    kept: float
    multiplier: float

    @property
    def masks_everything(self) -> bool:
        """Whether next to nothing is kept."""
        return self.kept < _COLLAPSED

    @property
    def masks_nothing(self) -> bool:
        """Whether next to everything is kept."""
        return self.kept > 1 - _COLLAPSED

    def selection(self, margin: float) -> float:
        """Return one number that is lowest for the sparsest mask that meets the margin.

        Within the margin it is the kept share, which is below 1, with a trace of the KL to break
        ties. Outside, it rises with the KL from 1 towards 2. A collapsed mask explains nothing
        whatever its KL, and gets 2.

        Example:
            >>> found = [(0.05, 0.6), (0.1, 0.4), (0.2, 0.1), (0.0, 1.0)]
            >>> [round(Validation(kl, kept, 1).selection(margin=0.1), 3) for kl, kept in found]
            [0.6, 0.4, 1.5, 2.0]
        """
        if self.masks_everything or self.masks_nothing:
            return 2.0
        used = self.kl / margin
        return self.kept + _TIE_BREAK * used if used <= 1 else 2 - 1 / used

    def caveat(self, margin: float) -> str | None:
        """Return why the maps of the validated weights cannot be trusted, if they cannot."""
        if self.masks_everything or self.masks_nothing:
            extent = "every" if self.masks_everything else "no"
            return (
                f"DiffMask did not converge: it masks almost {extent} patch, so its maps explain "
                "nothing."
            )
        if self.kl <= margin:
            return None
        return (
            f"DiffMask did not converge: its validation KL is {self.kl:.3g}, above its margin of "
            f"{margin:g}, so its masks remove patches that the classifier needs."
        )


class ConvergenceWatch(Callback):
    """Stops a run whose gates stay closed, and ends a failed run with its diagnosis.

    Args:
        margin: The most KL that a mask may cause.
        patience: How many such validations in a row stop the run, or ``None`` to go on.
    """

    def __init__(self, margin: float, patience: int | None) -> None:
        self.margin = margin
        self.patience = patience
        self.validations: list[Validation] = []
        self.closed = 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the validation. Its metrics are the same on every rank, and so is the decision."""
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        logged = (trainer.callback_metrics[f"val/{name}"] for name in Validation._fields)
        self.validations.append(Validation(*map(float, logged)))
        # A young map can be under 0.5 everywhere, and so keep nothing, while its gates are open.
        closed = float(trainer.callback_metrics["val/mean_mask"]) < _COLLAPSED
        self.closed = self.closed + 1 if closed else 0
        trainer.should_stop |= self.patience is not None and self.closed >= self.patience

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the diagnosis as a warning, if there is one."""
        if trainer.is_global_zero and (message := diagnosis(self.validations, self.margin)):
            logging.getLogger(__name__).warning(message)

    def state_dict(self) -> dict[str, Any]:
        """Return the validations so far, as plain values."""
        return {"readings": list(map(list, self.validations)), "closed": self.closed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Recall them."""
        self.validations = [Validation(*values) for values in state_dict["readings"]]
        self.closed = state_dict.get("closed", 0)


def watched_caveat(checkpoint: dict[str, Any], margin: float) -> str | None:
    """Return the caveat of the last validation that a checkpoint's watch holds, if it has one."""
    try:
        validations = checkpoint["callbacks"][ConvergenceWatch.__name__]["readings"]
        return Validation(*validations[-1]).caveat(margin) if validations else UNVALIDATED
    except (KeyError, TypeError):
        return None


def diagnosis(validations: Sequence[Validation], margin: float) -> str | None:
    """Return what went wrong in a run and what to change, or ``None`` if it converged."""
    if not validations:
        return None
    best, last = (
        min(validations, key=lambda validation: validation.selection(margin)),
        validations[-1],
    )
    converged = best.selection(margin) < 1
    if last.masks_everything:
        kept = (
            f"The best checkpoint is from before that: it keeps {best.kept:.0%} of the patches "
            "within the margin."
            if converged
            else "No checkpoint is usable."
        )
        return f"DiffMask collapsed: it masks every patch. {kept} {_against_collapse(last, margin)}"
    if converged:
        return None
    if best.selection(margin) < 2:
        return (
            f"DiffMask did not meet the margin of {margin:g} in any validation. The best "
            f"checkpoint is the closest: its KL is {best.kl:.3g}, with {best.kept:.0%} of the "
            f"patches kept. λ ended at {last.multiplier:.3g}. Train for longer, start "
            "--model.multiplier above that, raise --model.multiplier_lr, or widen --model.margin."
        )
    return (
        f"DiffMask masks nothing, so its maps explain nothing. λ ended at {last.multiplier:.3g}. "
        "Train for longer, lower --model.multiplier, or raise --model.lr or "
        "--model.initial_masked."
    )


def _against_collapse(last: Validation, margin: float) -> str:
    if last.kl <= margin:
        return (
            f"A blank image has a KL of only {last.kl:.3g}, within the margin of {margin:g}. Lower "
            "--model.margin, and check that the classifier is trained for this data."
        )
    return (
        f"The KL is {last.kl:.3g} and λ is {last.multiplier:.3g}, but closed gates get almost no "
        "gradient. Start again with a higher --model.multiplier, more --model.warmup_steps, or a "
        "lower --model.lr or --model.initial_masked."
    )
