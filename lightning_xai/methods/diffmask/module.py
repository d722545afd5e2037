"""Training DiffMask, and explaining with it."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, get_args

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lightning_xai.core import (
    Attribution,
    Batch,
    CheckpointError,
    Classifier,
    require_positive,
)
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.tasks import CLASSIFICATION, require_task
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.base import Outcome, history_of
from lightning_xai.methods.checkpoints import HEADER, read_checkpoint
from lightning_xai.methods.diffmask.convergence import (
    UNVALIDATED,
    ConvergenceWatch,
    EffectByDepth,
    MaskEffect,
    Validation,
    mask_effect,
    watched_caveat,
)
from lightning_xai.methods.diffmask.cut import HardMasks
from lightning_xai.methods.diffmask.network import Gates, HardConcrete, Inference, Masker
from lightning_xai.methods.lagrangian import Lagrangian
from lightning_xai.methods.posthoc import PostHoc
from lightning_xai.methods.validation_sample import validation_sample
from lightning_xai.metrics import CountingFaithfulness, counting_faithfulness
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import masked_logits, patch_states

Draw = Literal["image", "batch", "none"]
Penalty = Literal["share", "log"]
Schedule = Literal["constant", "cosine"]

_OFFSET = 8.0
_CUT = 0.5
_COUNTING_CHANNELS = 3


class DiffMask(PostHoc):
    """Learns to mask as many patches as a frozen ViT can lose without changing its output.

    "Vision DiffMask: Faithful Interpretation of Vision Transformers with Differentiable Patch
    Masking". It minimises the expected share of patches kept, subject to KL(original ‖ masked)
    ≤ m (equations 4 and 5). Validation and test score the hard mask: a patch stays whole if its
    map is above the ``cut``, and is otherwise replaced. The defaults depart from the paper, whose
    settings diverge on some seeds; ``paper/cifar10_diffmask.yaml`` has those. For a multi-label
    classifier, the KL is the sum of each label's own. A regression has none, and is refused.

    Args:
        classifier: The ViT to explain: a timm name, a Hugging Face id, a run folder, a checkpoint
            or a module, which is copied. On the command line, also a config.
        margin: m, the mean KL that masking may cause, in nats.
        initial_masked: The share of patches that the first sampled masks remove. With null, the
            gates start at random around ``offset``, as in the paper.
        offset: β at the start, where ``initial_masked`` is null.
        scale: α, the furthest that a gate moves from β.
        hidden_width: The size of a gate's hidden layer; by default a quarter of the ViT's width.
        standardize: Standardise the gates' inputs. Otherwise their layers are weight-normalised,
            as in the authors' code.
        temperature: The Hard Concrete distribution's.
        stretch: Its limits (l, r), with l < 0 and r ≥ 1.
        penalty: The L0 term: ``share`` is the mean of P(z ≠ 0), and ``log`` that of its logarithm.
        draw: Train on the mask at a random depth for each ``image`` or each ``batch``, with a λ
            for each depth; with ``none``, on the last mask alone.
        multiplier: λ at the start.
        max_multiplier: The cap on λ.
        lr: The gates' learning rate.
        baseline_lr: That of the baseline vector b.
        multiplier_lr: That of λ.
        weight_decay: Decoupled decay of the gates' layers. It draws a saturated gate, which has
            no gradient, back to where it can learn.
        warmup_steps: The rates of the gates and of b rise in a line over this many steps.
        schedule: Those two rates stay ``constant``, or fall to 0 along a ``cosine``.
        lookahead_steps: Lookahead's k.
        lookahead_factor: Lookahead's step size. 1 is plain Adam.
        patience: Stop after this many validations in a row that mask everything; null never does.
        start_from: A DiffMask run or checkpoint whose gates and b to start from. It may have
            explained another classifier of the same width and depth. It takes the place of
            ``initial_masked`` and ``offset``.
        inference: The map: ``expected`` is E[z], and ``nonzero`` is P(z ≠ 0).
        depth: The last gate that votes in the map, from 0 to L + 1; by default all do.
        score_depths: Validate and test the mask at every depth, at the cost of a pass for each.
        cut: The value above which a map keeps its patch. It changes no map. With ``auto``, each
            validation in training finds the highest whose KL is two standard errors within the
            margin, in nine passes over up to 2,048 images. The checkpoint stores that cut, which
            is for the ``depth`` and ``inference`` of the training.

    Example:
        >>> import timm
        >>> vit = timm.create_model("test_vit", img_size=32, depth=2)
        >>> module = DiffMask(vit, initial_masked=0.25, inference="nonzero")
        >>> maps = module.depth_maps(module.model, torch.rand(1, 3, 32, 32))
        >>> maps.shape, maps[0, :, 0, 0].round(decimals=2)
        (torch.Size([1, 4, 2, 2]), tensor([0.9300, 0.8700, 0.8100, 0.7500]))
    """

    monitor = ("val/selection", "min")
    weight_arguments = ("start_from",)
    adjustable = ("inference", "depth", "score_depths")
    class_specific = False
    signed = False

    cut: Tensor

    def __init__(
        self,
        classifier: str | Path | nn.Module,
        margin: float = 0.1,
        initial_masked: float | None = 0.3,
        offset: float = _OFFSET,
        scale: float = 15.0,
        hidden_width: int | None = None,
        standardize: bool = True,
        temperature: float = 0.2,
        stretch: tuple[float, float] = (-0.2, 1.0),
        penalty: Penalty = "share",
        draw: Draw = "image",
        multiplier: float = 2.0,
        max_multiplier: float = 200.0,
        lr: float = 1e-3,
        baseline_lr: float = 2e-3,
        multiplier_lr: float = 0.02,
        weight_decay: float = 0.0,
        warmup_steps: int = 100,
        schedule: Schedule = "constant",
        lookahead_steps: int = 6,
        lookahead_factor: float = 0.5,
        patience: int | None = 3,
        start_from: str | Path | None = None,
        inference: Inference = "expected",
        depth: int | None = None,
        score_depths: bool = False,
        cut: float | Literal["auto"] = _CUT,
        **options: Any,
    ) -> None:
        super().__init__(classifier, **options)
        vit = self._vit(self.model)
        count, width = vit.depth + 2, vit.width
        _check(self.hparams, count)
        votes = HardConcrete(temperature, *stretch)
        if initial_masked is not None:
            offset = votes.location((1 - initial_masked) ** (1 / count))
        hidden_width = hidden_width or max(1, width // 4)
        blank = initial_masked is not None
        gates = Gates(count, width, hidden_width, scale, offset, blank, standardize)
        # Zero can lie far from every real embedding, and then any mask wrecks the prediction.
        self.masker = Masker(gates, votes, vit.blank_embedding().to(gates.offsets))
        self.multipliers = nn.Parameter(torch.full((count,), float(multiplier)))
        self.depth = count - 1 if depth is None else depth
        self.train_effects, self.eval_effects = EffectByDepth(count), EffectByDepth(count)
        self.register_buffer("cut", torch.tensor(_CUT if cut == "auto" else cut), cut == "auto")
        self.faithful = CountingFaithfulness()
        self.mean_mask = MeanMetric(nan_strategy="disable")
        self.caveat = UNVALIDATED
        self.configure_optimizers()  # It refuses bad rates, which should not wait for a stage.
        if start_from is not None:
            self._start_from(start_from)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build the module without reading the checkpoint from which its training started."""
        module = super().from_settings(settings | {"start_from": None})
        module.hparams["start_from"] = settings["start_from"]
        return module

    def require_effect(self, changes: dict[str, Any], scored: bool) -> None:
        """Refuse ``score_depths`` where nothing is scored."""
        if not scored and "score_depths" in changes:
            cause = "in an explainer, which only makes maps"
            refuse_unused(DiffMask, cause, score_depths=changes["score_depths"])

    def stored_caveat(self, checkpoint: dict[str, Any]) -> str | None:
        """Return the checkpoint's caveat, or else that of the last validation that it holds."""
        if "caveat" in checkpoint[HEADER]:
            return super().stored_caveat(checkpoint)
        return watched_caveat(checkpoint, checkpoint[HEADER]["settings"]["margin"])

    @torch.no_grad()
    def depth_maps(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the (B, L + 2, h, w) map at each depth, for images in [0, 1]."""
        vit = self._vit(model)
        return vit.placed(self._maps(patch_states(vit, images).states), images.shape[2:])

    def explain(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, 1, h, w) map at ``depth``, whatever the targets."""
        return self.depth_maps(model, images)[:, self.depth, None]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the Lagrangian of a sampled mask."""
        self.caveat = UNVALIDATED
        vit = self._vit(self.model)
        states, logits = patch_states(vit, batch.images)
        depths = self._draw_depths(len(logits))
        masks, log_kept = self.masker.sample(self.masker.gates(states), depths)
        masked = masked_logits(vit, batch.images, masks, self.masker.baseline)
        found = mask_effect(self.model, logits, masked, log_kept.exp())
        self.train_effects.update(found, depths)
        penalty = log_kept if self.hparams["penalty"] == "log" else found.kept
        violation = found.kl - self.hparams["margin"]
        return self.require_finite(penalty.mean() + (self.multipliers[depths] * violation).mean())

    @torch.no_grad()
    def validation_step(self, batch: Batch, batch_idx: int) -> Outcome:  # type: ignore[override]
        """Score the hard mask, and add it to the metrics."""
        vit = self._vit(self.model)
        states, logits = patch_states(vit, batch.images)
        maps, masks, effects = self._maps(states), self._hard_masks(), {}
        for depth in range(len(states)) if self.hparams["score_depths"] else [self.depth]:
            effects[depth] = masks.effect(batch.images, logits, maps[:, depth] > self.cut)
            depths = torch.full((len(logits),), depth, device=logits.device)
            self.eval_effects.update(effects[depth], depths)
        self.require_finite(torch.stack([found.kl for found in effects.values()]).sum())
        outcome = self._outcome(vit, batch.images, logits, maps)
        assert outcome.attribution is not None
        self.mean_mask.update(maps[:, self.depth].float().mean((1, 2)))
        faithful = torch.full_like(effects[self.depth].kl, torch.nan)
        if self.model.channels == _COUNTING_CHANNELS:
            faithful = counting_faithfulness(outcome.attribution, batch.images)[:, 0]
            self.faithful.update(outcome.attribution, batch.images)
        for name, values in (effects[self.depth]._asdict() | {"faithful": faithful}).items():
            outcome.scores["diffmask", name] = values
        return outcome

    def predict_step(self, batch: Batch, batch_idx: int) -> Outcome:
        """Return the classifier's predictions, and the maps."""
        vit = self._vit(self.model)
        states, logits = patch_states(vit, batch.images)
        return self._outcome(vit, batch.images, logits, self._maps(states))

    def on_fit_start(self) -> None:
        """Also refuse data on which no cut can be chosen, before an epoch is spent."""
        super().on_fit_start()
        if self.hparams["cut"] == "auto":
            self._images_for_cut()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Set the rates from this run's settings, whichever a checkpoint brought."""
        layers, offsets, baseline, multipliers = self.trainer.optimizers[0].param_groups
        share = self._scheduled_share()
        layers["weight_decay"] = self.hparams["weight_decay"]
        layers["lr"] = offsets["lr"] = share * self.hparams["lr"]
        baseline["lr"] = share * self.hparams["baseline_lr"]
        multipliers["lr"] = self.hparams["multiplier_lr"]

    def on_train_epoch_end(self) -> None:
        """Log the sampled masks' means, and λ, at each depth that was drawn."""
        for depth, means in self.train_effects.take().items():
            multiplier = self.multipliers[depth].detach()
            self._log("train", means._asdict() | {"multiplier": multiplier}, depth)

    def on_validation_epoch_start(self) -> None:
        """Start afresh, with states that are not left from an earlier call's inference mode."""
        self.eval_effects.reset()
        self.faithful.reset()
        self.mean_mask.reset()
        if self.hparams["cut"] == "auto" and self._in_training:
            with self.trainer.precision_plugin.forward_context():
                cut = self._hard_masks().choose_cut(
                    self._images_for_cut(),
                    lambda states: self._maps(states)[:, self.depth],
                    self.hparams["margin"],
                )
            self.cut.fill_(self.trainer.strategy.broadcast(cut))

    def on_validation_epoch_end(self) -> None:
        """Log the means and the value that chooses the best checkpoint, and judge the weights."""
        found, multiplier = self._log_evaluation("val"), self.multipliers[self.depth].item()
        validation = Validation(float(found.kl), float(found.kept), multiplier)
        selection = validation.selection(self.hparams["margin"])
        if self._in_training:
            self.caveat = validation.caveat(self.hparams["margin"])
        values = {"multiplier": multiplier, "selection": selection}
        self._log("val", values | {"mean_mask": self.mean_mask.compute()})

    def on_test_epoch_end(self) -> None:
        """Log the means."""
        self._log_evaluation("test")

    def configure_callbacks(self) -> Callback:
        """Return the callback that reports a collapse or a missed margin."""
        return ConvergenceWatch(self.hparams["margin"], self.hparams["patience"])

    def configure_optimizers(self) -> Lagrangian:
        """Return the one optimiser of the gates, b and λ. Each step sets its groups' rates."""
        primal: list[dict[str, Any]] = [
            {"params": self.masker.gates.mlps.parameters(), "decoupled_weight_decay": True},
            {"params": [self.masker.gates.offsets]},
            {"params": [self.masker.baseline]},
        ]
        names = ("lr", "multiplier_lr", "max_multiplier", "warmup_steps", "lookahead_steps")
        settings = {name: self.hparams[name] for name in (*names, "lookahead_factor")}
        return Lagrangian(primal, [self.multipliers], **settings)

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **options: Any) -> None:
        """Clip the gradients of the gates and of b, but not that of λ."""
        assert isinstance(optimizer, Lagrangian)
        with optimizer.primal_only():
            super().configure_gradient_clipping(optimizer, *args, **options)

    @property
    def _in_training(self) -> bool:
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def _images_for_cut(self) -> Iterable[Batch]:
        return validation_sample(self.trainer, "cut: auto", "give the cut a number")

    def _hard_masks(self) -> HardMasks:
        return HardMasks(self.model, self._vit(self.model), self.masker.baseline)

    def _vit(self, model: Classifier) -> ViT:
        require_task(model.task, CLASSIFICATION, "DiffMask", "Use TIS or occlusion.")
        return ViT(model, self, class_token=False)

    def _start_from(self, source: str | Path) -> None:
        checkpoint = read_checkpoint(source)
        self.model.history = (*history_of(checkpoint, source), *self.model.history)
        theirs = {name: v for name, v in checkpoint["state_dict"].items() if name != "cut"}
        theirs |= {k: v for k, v in self.state_dict().items() if k in ("multipliers", "cut")}
        try:
            self.load_state_dict(theirs)
        except RuntimeError:
            raise CheckpointError(
                f"start_from is {source}, which is not a DiffMask with this one's "
                f"{len(self.multipliers)} gates on states of width {len(self.masker.baseline)}. "
                "Give one whose ViT has this depth and width, and use its hidden_width and "
                "standardize."
            ) from None
        self.hparams["start_from"] = str(source)

    def _scheduled_share(self) -> float:
        if self.hparams["schedule"] == "constant":
            return 1.0
        return (1 + math.cos(math.pi * self.global_step / self.planned_steps())) / 2

    def _draw_depths(self, images: int) -> Tensor:
        count, draw = len(self.multipliers), self.hparams["draw"]
        first, draws = (count - 1 if draw == "none" else 0), (images if draw == "image" else 1)
        return torch.randint(first, count, (draws,), device=self.multipliers.device).expand(images)

    def _maps(self, states: list[Tensor]) -> Tensor:
        return self.masker.maps(self.masker.gates(states), self.hparams["inference"])

    def _outcome(self, vit: ViT, images: Tensor, logits: Tensor, maps: Tensor) -> Outcome:
        values = vit.placed(maps[:, self.depth, None].float(), images.shape[2:])
        attribution = Attribution(values, logits.argmax(1, keepdim=True))
        return Outcome(self.model.predictions(logits.float()), attribution)

    def _log_evaluation(self, stage: str) -> MaskEffect:
        means = self.eval_effects.take()
        self._log(stage, means[self.depth]._asdict())
        if self.hparams["cut"] == "auto":
            self._log(stage, {"cut": self.cut.clone()})
        if self.faithful.update_called and not (faithful := self.faithful.compute()).isnan():
            self._log(stage, {"faithful": faithful})
        for depth in means if self.hparams["score_depths"] else ():
            self._log(stage, means[depth]._asdict(), depth)
        return means[self.depth]

    def _log(self, stage: str, values: dict[str, Any], depth: int | None = None) -> None:
        suffix = "" if depth is None else f"_depth_{depth:02d}"
        self.log_means(stage, {name + suffix: v for name, v in values.items()}, ["kl", "kept"])


def _check(settings: Any, count: int) -> None:
    require_positive(**{name: settings[name] for name in ("margin", "scale", "baseline_lr")})
    kinds = {"penalty": Penalty, "draw": Draw, "schedule": Schedule, "inference": Inference}
    for name, choices in kinds.items():
        check_choice(name, settings[name], get_args(choices))
    cap, blank = settings["max_multiplier"], settings["initial_masked"]
    rules = (
        ("initial_masked", lambda x: x is None or 1e-6 <= x < 1, "a share above 0 and below 1"),
        ("offset", lambda x: x == _OFFSET or blank is None, "it only with initial_masked null"),
        ("hidden_width", lambda x: x is None or x > 0, "a number above 0, or null"),
        ("patience", lambda x: x is None or x > 0, "a number above 0, or null"),
        ("depth", lambda x: x is None or x in range(count), f"0 to {count - 1} for this ViT"),
        ("multiplier", lambda x: 0 <= x <= cap, f"0 to max_multiplier, which is {cap}"),
        (
            "cut",
            lambda x: x == "auto" or (isinstance(x, float) and 0 < x < 1),
            "a value between 0 and 1, or auto",
        ),
        ("weight_decay", lambda x: x >= 0, "0 or more"),
        ("stretch", lambda x: len(x) == 2, "two limits, such as (-0.2, 1.0)"),
    )
    for name, valid, wanted in rules:
        require_valid((name, settings[name], valid(settings[name]), wanted))
    if settings["start_from"] is not None:
        start = {"offset": settings["offset"]} if blank is None else {"initial_masked": blank}
        refuse_unused(DiffMask, "with start_from, whose gates are taken as they are", **start)
    if settings["lookahead_factor"] == 1:
        cause = "with lookahead_factor 1, which is plain Adam"
        refuse_unused(DiffMask, cause, lookahead_steps=settings["lookahead_steps"])
