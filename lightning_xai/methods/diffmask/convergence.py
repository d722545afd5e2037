"""Which validation is the best, and what to change when none is good."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

# A mask has collapsed when it keeps, or masks, less than this share of the patches.
_COLLAPSED = 0.01
_TIE_BREAK = 1e-4

UNVALIDATED = (
    "DiffMask is not known to have converged: these weights were never validated against its "
    "margin."
)


class Reading(NamedTuple):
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
            >>> [round(Reading(kl, kept, 1).selection(margin=0.1), 3) for kl, kept in found]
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
        self.readings: list[Reading] = []
        self.closed = 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the validation. Its metrics are the same on every rank, and so is the decision."""
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        logged = (trainer.callback_metrics[f"val/{name}"] for name in Reading._fields)
        self.readings.append(Reading(*map(float, logged)))
        # A young map can be under 0.5 everywhere, and so keep nothing, while its gates are open.
        closed = float(trainer.callback_metrics["val/mean_mask"]) < _COLLAPSED
        self.closed = self.closed + 1 if closed else 0
        trainer.should_stop |= self.patience is not None and self.closed >= self.patience

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the diagnosis as a warning, if there is one."""
        if trainer.is_global_zero and (message := diagnosis(self.readings, self.margin)):
            logging.getLogger(__name__).warning(message)

    def state_dict(self) -> dict[str, Any]:
        """Return the validations so far, as plain values."""
        return {"readings": [list(reading) for reading in self.readings], "closed": self.closed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Recall them."""
        self.readings = [Reading(*values) for values in state_dict["readings"]]
        self.closed = state_dict.get("closed", 0)


def watched_caveat(checkpoint: dict[str, Any], margin: float) -> str | None:
    """Return the caveat of the last validation that a checkpoint's watch holds, if it has one."""
    try:
        readings = checkpoint["callbacks"][ConvergenceWatch.__name__]["readings"]
        return Reading(*readings[-1]).caveat(margin) if readings else UNVALIDATED
    except (KeyError, TypeError):
        return None


def diagnosis(readings: Sequence[Reading], margin: float) -> str | None:
    """Return what went wrong in a run and what to change, or ``None`` if it converged."""
    if not readings:
        return None
    best, last = min(readings, key=lambda reading: reading.selection(margin)), readings[-1]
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


def _against_collapse(last: Reading, margin: float) -> str:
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
