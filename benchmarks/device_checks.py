"""Running every method, explainer and metric on a device, and comparing it with the CPU.

The networks have random weights and the images are generated, so nothing is downloaded.
``make gpu-check`` runs these checks on a GPU, and the tests run them on a pretend accelerator.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import pandas as pd
import timm
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from benchmarks.agreement import DisagreementError, agree
from lightning_xai import Attribution, Batch, Classifier, Explainer, explainers, methods, metrics
from lightning_xai.api import explain
from lightning_xai.core import UnsupportedModelError
from lightning_xai.core.hardware import full_float32
from lightning_xai.data import Counting, Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.methods import Learned, Method
from lightning_xai.metrics import ImageMetric

# Rounding alone moves a value by about 1e-6. It also switches a few ReLUs, and each of those
# changes a gradient by a finite step. TF32 moves logits by 1e-3, and gradients by 0.1 or more.
_LOGIT_LIMIT = 2e-4
_MAP_LIMIT = 0.02
_SCORE_LIMIT = 0.01

_CLASSES = 8
_LOSSES = ("train/loss", "train/kept")
_WRAPPERS = ("VAR", "SmoothGrad", "Contrast", "Shared")
_FEW_STEPS = {"steps": 3, "samples": 3, "masks": 6, "window": 16, "stride": 8}


def exported(package: ModuleType, base: type) -> dict[str, Any]:
    """Return, by name, the subclasses of ``base`` that a package exports and that can be built."""
    found = {name: getattr(package, name) for name in package.__all__}
    return {
        name: cls
        for name, cls in found.items()
        if inspect.isclass(cls) and issubclass(cls, base) and cls is not base
        if not inspect.isabstract(cls)
    }


def small_explainer(name: str, **settings: Any) -> Explainer:
    """Return ``GradCAM`` or ``VAR:GradCAM``, say, with few steps and the settings that it takes."""
    name, _, base = name.partition(":")
    cls = getattr(explainers, name)
    taken = {field.name for field in fields(cls)}
    given = _FEW_STEPS | ({"grid": 3} if name == "GreedyInsertion" else {}) | settings
    inner = [small_explainer(base, **settings)] if base else []
    return cls(*inner, **{key: value for key, value in given.items() if key in taken})


def small_metric(name: str, **settings: Any) -> ImageMetric:
    """Return a metric that applies to an untrained network, with the settings that it takes."""
    cls = getattr(metrics, name)
    if name == "Swapped":
        return cls(small_metric("Insertion", **settings), settings.get("donors"), swaps=1)
    taken = inspect.signature(cls).parameters
    given = {"patch_size": 4, "min_score": 0} | settings
    return cls(**{key: value for key, value in given.items() if key in taken})


EXPLAINERS = [name for name in exported(explainers, Explainer) if name not in _WRAPPERS]
EXPLAINERS += ["VAR:GradCAM", "VAR:InputXGradient", "VAR:GradRollout"]
EXPLAINERS += ["SmoothGrad:Saliency", "Contrast:GradCAM", "Contrast:LRP", "Shared:InputXGradient"]
METRICS = list(exported(metrics, ImageMetric))
#: These compare several runs, or read a trained method, and so are no columns of a table.
OTHER_METRICS = [name for name in exported(metrics, Metric) if name not in METRICS]
METHODS = list(exported(methods, Method))


@dataclass(frozen=True)
class DeviceChecks:
    """Each check returns its largest difference from the CPU, or raises ``DisagreementError``.

    Attributes:
        device: What is compared with the CPU.
        trainer_options: Returns the arguments that put a Trainer on that device.
        tiny: Use the smallest networks and images.
        depth: The blocks in each stage of the CNN, and half of those of the ViT.
    """

    device: torch.device
    trainer_options: Callable[[], dict[str, Any]]
    tiny: bool = False
    depth: int = 1

    def by_name(self) -> dict[str, Callable[[], float]]:
        """Return all the checks."""
        return {
            **{f"explainer {name}": partial(self.explainer, name) for name in EXPLAINERS},
            **{f"metric {name}": partial(self.metric, name) for name in METRICS},
            **{f"metric {name}": partial(self.other_metric, name) for name in OTHER_METRICS},
            **{f"method {name}": partial(self.method, name) for name in METHODS},
            "evaluation": self.evaluation,
            "explain": self.explain,
        }

    def explainer(self, name: str, **settings: Any) -> float:
        """Compare the maps of two classes, on the CNN and on the ViT where they fit."""
        images, differences = self.batch(3).images, []
        for model, moved in self.models.values():
            with torch.no_grad():
                targets = model(images).topk(2).indices
            try:
                expected = small_explainer(name, **settings)(model, images, targets)
            except UnsupportedModelError:
                continue
            found = small_explainer(name, **settings)(moved, images.to(self.device), targets)
            self._require_on_device(found.values, found.targets)
            differences.append(_maps_agree(found.values, expected.values))
        if not differences:
            raise DisagreementError("it explains neither the CNN nor the ViT")
        return max(differences)

    def metric(self, name: str, **settings: Any) -> float:
        """Compare the scores, the curves and the mean of the same maps."""
        inputs = self.metric_inputs(name, 3)
        settings["donors"] = self.batch(1).images.flip(2)
        moved = {key: self.moved(value) for key, value in inputs.items()}
        expected = small_metric(name, **settings).scores(**inputs)
        metric = small_metric(name, **settings).to(self.device)
        found = metric.scores(**moved)
        metric.update(**moved)
        self._require_on_device(found.values)
        if name == "Seconds":
            return agree(found.values.sign(), expected.values.sign(), 0)
        pairs = [(found.values, expected.values), (metric.compute(), expected.values.nanmean())]
        if expected.curves is not None:
            pairs.append((found.curves, expected.curves))
        return max(_scores_agree(*pair) for pair in pairs)

    def other_metric(self, name: str) -> float:
        """Compare what one of ``OTHER_METRICS`` computes from a batch."""
        inputs, results = self.metric_inputs(name, 8), []
        moved = {key: self.moved(value) for key, value in inputs.items()}
        for given, device in ((moved, self.device), (inputs, "cpu")):
            metric = small_metric(name).to(device)
            with full_float32():
                metric.update(**given)
            result = metric.compute()
            results.append(torch.cat([*result.values()]) if isinstance(result, dict) else result)
        return _scores_agree(*results)

    def method(self, name: str, **settings: Any) -> float:
        """Compare a step's gradient, then train, and compare the checkpoint's results."""
        module = self.untrained(name, **settings)
        differences = [self._same_step(module)]
        before = nn.utils.parameters_to_vector(module.parameters()).detach()
        with TemporaryDirectory() as folder:
            path = Path(folder, "last.ckpt")
            trainer = self.trainer(max_epochs=1)
            trainer.fit(module, self.data())
            trainer.save_checkpoint(path)
            held = {"classifier": module.model} if isinstance(module, methods.PostHoc) else {}
            loaded = Method.load_from_checkpoint(path, **held)
            if nn.utils.parameters_to_vector(loaded.parameters()).equal(before):
                raise DisagreementError("training changed no weight")
            differences.append(self._same_results(loaded))
            if isinstance(module, methods.SelfExplaining):
                learned, images = Learned(path, settings=held), self.batch(2).images
                expected = learned(loaded.model, images)
                model = self.moved(loaded.model)
                found = learned(model, images.to(self.device), expected.targets)
                differences.append(_maps_agree(found.values, expected.values))
        return max(differences)

    def mixed_precision(self, name: str, precision: str) -> float:
        """Train in mixed precision, and compare the validation loss or score with float32's."""
        results = []
        for given in ("32-true", precision):
            module = self.untrained(name)
            trainer = self.trainer(max_epochs=1, precision=given, gradient_clip_val=1.0)
            with _HostDraws():
                trainer.fit(module, self.data())
            logged = trainer.callback_metrics
            results.append(next(logged[key] for key in sorted(logged) if key.startswith(_LOSSES)))
        return agree(*results, 0.1 * abs(float(results[0])) + 0.02)

    def evaluation(self) -> float:
        """Compare each score of a whole table."""
        # Times differ anyway, and the counting metric needs data of its own.
        columns = [name for name in METRICS if name not in ("Seconds", "CountingFaithfulness")]
        rows, tables = ["GradCAM", "VAR:GradCAM"], []
        for trainer in (self.trainer(), self.trainer(on_cpu=True)):
            with TemporaryDirectory() as folder:
                trainer.test(self.table(folder, self.data(3), rows, columns), verbose=False)
                scores = pd.read_parquet(Path(folder, "scores.parquet"))
            tables.append(scores.set_index(["metric", "explainer", "id", "target"]).sort_index())
        if not tables[0].index.equals(tables[1].index):
            raise DisagreementError("the tables have other images, targets or scores")
        return max(
            _scores_agree(*(torch.tensor(table.loc[name, "value"].to_numpy()) for table in tables))
            for name in tables[0].index.unique("metric")
        )

    def explain(self) -> float:
        """Compare the maps and the probabilities that ``lx.explain`` returns."""
        images, names = self.batch(3).images, ["gradcam", "var:ixg", "ig,steps=3", "random"]
        with TemporaryDirectory() as folder:
            found = explain(self.cnn, images, names, out=folder, device=self.device, progress=False)
        expected = explain(self.cnn, images, names, device="cpu", progress=False)
        differences = [_maps_agree(found[name].values, expected[name].values) for name in expected]
        return max(agree(found.probabilities, expected.probabilities, _LOGIT_LIMIT), *differences)

    @property
    def size(self) -> int:
        """The side of the images."""
        return 32 if self.tiny else 64

    @cached_property
    def cnn(self) -> Classifier:
        """A ResNet on the CPU, with the statistics of the images, so that it tells them apart."""
        widths = (8, 16) if self.tiny else (64, 128, 256)
        torch.manual_seed(0)
        network = timm.models.ResNet(
            timm.models.resnet.BasicBlock,
            [self.depth] * len(widths),
            _CLASSES,
            channels=widths,
            zero_init_last=False,
        )
        for stage in range(len(widths) + 1, 5):
            setattr(network, f"layer{stage}", nn.Identity())
        model = self._classifier(network)
        torch.optim.swa_utils.update_bn([self.batch(16).images], model)
        return self._confident(model.eval(), network.fc)

    @cached_property
    def vit(self) -> Classifier:
        """A ViT on the CPU, whose attention is far from uniform."""
        torch.manual_seed(0)
        shape = {"embed_dim": 16 if self.tiny else 192, "depth": 2 * self.depth, "num_heads": 2}
        network = timm.models.VisionTransformer(self.size, 8, num_classes=_CLASSES, **shape)
        for weight in network.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        return self._confident(self._classifier(network).eval(), network.head)

    @cached_property
    def models(self) -> dict[str, tuple[Classifier, Classifier]]:
        """The CNN and the ViT, each on the CPU and on the device."""
        both = {"cnn": self.cnn, "vit": self.vit}
        return {name: (model, copy.deepcopy(model).to(self.device)) for name, model in both.items()}

    def data(self, count: int = 8, test_batches: int = 1) -> Synthetic:
        """Return two batches of this many images to train on, and one to validate on."""
        sizes = 2 * count, count, test_batches * count
        return Synthetic(*sizes, image_size=self.size, batch_size=count)

    def batch(self, count: int) -> Batch:
        """Return test images on the CPU, with their masks."""
        return self.data(count).dataset("test").batch(list(range(count)))

    def moved(self, value: Any) -> Any:
        """Return a copy on the device of a module, a tensor or an attribution."""
        if value is self.cnn:
            return self.models["cnn"][1]
        if isinstance(value, list):
            return [*map(self.moved, value)]
        return copy.deepcopy(value).to(self.device) if hasattr(value, "to") else value

    def metric_inputs(self, name: str, count: int) -> dict[str, Any]:
        """Return, on the CPU, what a metric takes: maps of the CNN's two most probable classes."""
        batch, explainer = self.batch(count), explainers.InputXGradient()
        with torch.no_grad():
            targets = self.cnn(batch.images).topk(2).indices
        if name == "Reproducibility":
            return {
                "attributions": [Attribution(batch.images[:, c : c + 2], targets) for c in (0, 1)]
            }
        if name == "ThresholdCurves":
            module = self.untrained("IA").eval()
            labels = module(batch.images).argmax(1)
            return {"model": module, "images": batch.images, "labels": labels}
        inputs = {
            "model": self.cnn,
            "images": batch.images,
            "labels": targets[:, 0],
            "masks": batch.masks.expand(-1, 2, -1, -1),
            "attribution": explainer(self.cnn, batch.images, targets),
            "explainer": explainer,
        }
        if name == "CountingFaithfulness":
            images = Counting(image_size=12).dataset("test").batch(list(range(count))).images
            inputs = {"images": images, "attribution": Attribution(images[:, 1:], targets)}
        taken = inspect.signature(getattr(metrics, name).scores).parameters
        return {key: value for key, value in inputs.items() if key in taken}

    def untrained(self, name: str, **settings: Any) -> Method:
        """Return a small method on the CPU."""
        data = {"num_classes": _CLASSES, "image_size": self.size}
        width, cnn, vit = 4 if self.tiny else 32, self.cnn, self.vit
        widths, strides = [width] * (2 + self.depth), [2, 2, 2, *[1] * (self.depth - 1)]
        torch.manual_seed(0)
        first = data | {"patch_size": 8, "embedding_size": 8, "head": "conv"}
        first |= {"important_share": 0.4, "optimizer": "muon", "schedule": "cosine"}
        first |= {"importance_widths": widths, "importance_strides": strides}
        first |= {"component_widths": widths, "component_strides": strides}
        second = data | {"importance": methods.IA(**first)}
        architecture = {"architecture": "test_resnet" if self.tiny else "resnet18"}
        options = {
            "Classification": data | architecture,
            "IA": first,
            "EA": second | {"context_widths": widths, "context_strides": strides},
            "PA": second | architecture | {"threshold": 0.5},
            "BCos": data | {"depths": [self.depth] * 2, "widths": widths[:2], "stem_width": width},
            "DiffMask": {"classifier": vit, "warmup_steps": 0, "lr": 0.01},
            "AHA": {"classifier": cnn, "width": width, "grid_sizes": (4, 8), "metric_points": 5},
        }[name]
        return getattr(methods, name)(**options | settings)

    def table(
        self,
        folder: str,
        data: Synthetic,
        rows: Sequence[str],
        columns: Sequence[str],
        points: int = 5,
        **options: Any,
    ) -> Evaluation:
        """Return an evaluation of these explainers by these metrics."""
        chosen = {name: small_explainer(name) for name in rows}
        scores = {name: small_metric(name, points=points) for name in columns}
        return Evaluation(self.cnn, data, chosen, scores, folder, **options)

    def trainer(self, on_cpu: bool = False, **options: Any) -> Trainer:
        """Return a trainer that prints and saves nothing."""
        return Trainer(
            **({"accelerator": "cpu"} if on_cpu else self.trainer_options()),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )

    def _classifier(self, network: nn.Module) -> Classifier:
        names, size = self.data().class_names, (self.size, self.size)
        return Classifier(network, (0.5,) * 3, (0.25,) * 3, class_names=names, image_size=size)

    @torch.no_grad()
    def _confident(self, model: Classifier, head: nn.Linear) -> Classifier:
        """Scale the head so that no class leads on average, and an image's details decide."""
        images = self.batch(16).images
        head.weight *= 2 / model(images).std(0).mean()
        head.bias -= model(images).mean(0)
        return model

    def _require_on_device(self, *results: Tensor) -> None:
        for result in results:
            if result.device != self.device:
                raise DisagreementError(f"a result is on {result.device}, not on {self.device}")

    def _same_step(self, module: Method) -> float:
        """Compare the loss and the gradient of one step, which draws the same random numbers."""
        batch, results = self.batch(4), []
        moved = Batch(*map(self.moved, batch))
        for one, inputs in ((self.moved(module), moved), (copy.deepcopy(module), batch)):
            torch.manual_seed(0)
            with full_float32(), _HostDraws():
                loss = one.train().training_step(inputs, 0)
                one.backward(loss)
            gradients = [p.grad.flatten() for p in one.parameters() if p.grad is not None]
            results.append((loss.detach(), torch.cat(gradients)[None, None, None]))
        (loss, gradient), (cpu_loss, cpu_gradient) = results
        limit = _LOGIT_LIMIT * max(1, abs(float(cpu_loss)))
        return max(agree(loss, cpu_loss, limit), _maps_agree(gradient, cpu_gradient))

    def _same_results(self, module: Method) -> float:
        """Compare the predictions and the logged test metrics of the same weights."""
        results = []
        for trainer in (self.trainer(), self.trainer(on_cpu=True)):
            with full_float32():
                (logged,) = trainer.test(module, self.data(), verbose=False)
                (outcome,) = trainer.predict(module, self.data().test_dataloader())
            results.append((logged, outcome.probabilities))
        (logged, probabilities), (cpu_logged, cpu_probabilities) = results
        if logged.keys() != cpu_logged.keys():
            raise DisagreementError(f"it logs {sorted(logged)}, and the CPU {sorted(cpu_logged)}")
        values = (torch.tensor([one[name] for name in logged]) for one in (logged, cpu_logged))
        limit = _SCORE_LIMIT * max(1, *map(abs, cpu_logged.values()))
        return max(agree(probabilities, cpu_probabilities, _LOGIT_LIMIT), agree(*values, limit))


class _HostDraws(TorchFunctionMode):
    """Makes every random draw from the CPU's stream, since a GPU's stream has other numbers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.rand_like:
            return torch.rand(args[0].shape).to(args[0])
        if func in (torch.rand, torch.randint):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device"))
        return func(*args, **kwargs)


def _maps_agree(found: Tensor, expected: Tensor) -> float:
    """Return the largest error of any (B, K, h, w) map, as a share of that map's norm."""
    norms = expected.norm(dim=(2, 3))
    if found.shape != expected.shape or not norms.any():
        raise DisagreementError("the maps differ in shape, or the CPU's are all empty")
    # Beside a nearly empty map, any rounding would look large.
    errors = (found.cpu() - expected).norm(dim=(2, 3)) / norms.clamp(min=norms.max() / 100)
    return agree(errors, torch.zeros_like(errors), _MAP_LIMIT)


def _scores_agree(found: Tensor, expected: Tensor) -> float:
    """Return the largest error as a share of the largest score. The same scores must be NaN."""
    if expected.isnan().all() or not found.isnan().cpu().equal(expected.isnan()):
        raise DisagreementError("other scores are missing than on the CPU, or all are")
    scale = float(expected.nan_to_num().abs().max()) or 1
    return agree(found.nan_to_num() / scale, expected.nan_to_num() / scale, _SCORE_LIMIT)
