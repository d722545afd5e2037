"""The functions that most users need. Each imports what it uses only when it is called."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch
    from lightning.pytorch.loggers import Logger
    from torch import nn
    from torch.utils.data import DataLoader, Dataset
    from torchmetrics import Metric

    from lightning_xai.auditing.result import Audit
    from lightning_xai.core import Explainer
    from lightning_xai.core.hardware import Speed
    from lightning_xai.data import ImageDataModule
    from lightning_xai.data.inputs import Images
    from lightning_xai.evaluation.registry import Given
    from lightning_xai.explanations.planning import GivenTargets
    from lightning_xai.explanations.result import Explanations
    from lightning_xai.methods import Method
    from lightning_xai.recommending.result import Recommendation
    from lightning_xai.results import Results


def explain(
    model: str | Path | nn.Module | None,
    images: Images,
    methods: Given[Explainer] | None = None,
    targets: GivenTargets | None = None,
    out: str | Path | None = None,
    *,
    resize: Literal["squash", "crop"] = "squash",
    bit_depth: int | None = None,
    window: tuple[float, float] | None = None,
    top: int = 3,
    intervene: float | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Explanations:
    """Make a map of each image with each method, as the ``explain`` command does.

    A file that cannot be read is skipped with a warning, and listed in the result's ``skipped``.

    Args:
        model: A ``Classifier``, or anything that ``load_classifier`` takes, such as a timm name or
            a run folder. It is never changed. It may be ``None`` if a method is a trained run.
        images: One image or a list. Each is a file, a folder to search, a PIL image, an array or
            a tensor. Arrays and tensors hold uint8, a scan's whole numbers, or floats in [0, 1]
            that are not normalised. Their shape is (H, W), (C, H, W) or (H, W, C), or a batch with
            four axes.
        methods: One method, a list, or a dict that names them. Each is a text as the command
            takes it (``"gradcam"``, ``"var:gradcam"``, ``"ig,steps=32"``, a run folder or
            ``"all"``), or an ``Explainer``. Other people's methods are ``"captum:DeepLift"``,
            ``"pytorch_grad_cam:EigenCAM"``, ``"saved:FOLDER"``, or a function of (model, images,
            targets). By default, a run folder's own maps, or else a good method for the model.
        targets: The classes to explain, by index or by name. One class or a flat list applies to
            every image. A list of lists, or a (B, K) tensor, gives each image its own. By default,
            each image's most probable class or label, or every output of a regression.
        out: A folder for the overlays, the raw maps and the page. Without it, nothing is written.
        resize: ``"squash"`` shows the model the whole image, and ``"crop"`` its usual centre crop.
        bit_depth: The bits in use in 16-bit files. By default a trained run's own, or else the
            least that holds all the files.
        window: The values of black and of white in every scan, after a DICOM file's rescale. It
            replaces each DICOM file's own window. By default a trained run's own, if it had one.
        top: How many of each image's most probable classes the page in ``out`` lists.
        intervene: A share of the image, such as 0.1. So many of each map's highest positive pixels
            are removed, and the results show what that does to every target.
        overwrite: Whether to replace earlier results in ``out``.
        batch_size: The most images in one pass through the model, perturbed copies included. By
            default, what suits the device.
        device: Such as ``"cpu"`` or ``"cuda"``. By default a module runs where it is, and a model
            that is loaded here runs on a GPU if there is one.
        progress: Whether to show a progress bar.

    Returns:
        The maps by method. ``plot()`` draws them, and a notebook shows them by itself.

    Raises:
        InputError: If the images, the methods or the targets do not fit the model.

    Example:
        >>> import lightning_xai as lx, timm, torch
        >>> model = lx.load_classifier(timm.create_model("resnet10t"), image_size=64)
        >>> images = torch.rand(2, 3, 64, 64)
        >>> explanations = lx.explain(model, images, ["gradcam", "ixg"], "goldfish", progress=False)
        >>> explanations["ixg"].values.shape, explanations["ixg"].targets.tolist()
        (torch.Size([2, 1, 64, 64]), [[1], [1]])
    """
    from lightning_xai.explanations.job import Job
    from lightning_xai.explanations.result import Explanations

    job = Job(
        model,
        images,
        methods,
        targets,
        out,
        resize=resize,
        bit_depth=bit_depth,
        window=window,
        top=top,
        intervene=intervene,
        overwrite=overwrite,
        batch_size=batch_size,
        device=device,
    )
    return Explanations(job, progress)


def evaluate(
    model: str | Path | nn.Module,
    data: str | Path | ImageDataModule | Dataset | DataLoader,
    explainers: Given[Explainer] | None = None,
    metrics: Given[Metric] | None = None,
    images: int | None = None,
    out: str | Path | None = None,
    *,
    targets: Literal["predicted", "label", "objects"] | None = None,
    split: Literal["test", "val"] = "test",
    only_with_masks: bool = False,
    keep_maps: bool = True,
    batch_size: int | None = None,
    speed: Speed | None = None,
    seed: int = 0,
    accelerator: str = "auto",
    devices: int | list[int] | str = 1,
    logger: Logger | list[Logger] | None = None,
    progress: bool = True,
) -> Results:
    """Score explainers by metrics on labelled images, as the ``evaluate`` command does.

    The controls ``random``, ``centre`` and ``edges`` are added. A good explainer beats all three.

    Args:
        model: A ``Classifier``, or anything that ``load_classifier`` takes, such as a timm name or
            a run folder. It is never changed.
        data: A folder, a CSV, a data module, or a ``Dataset`` or ``DataLoader`` of (image, label)
            or (image, label, mask). A run that was trained on a folder gets its own test split.
            Any other model gets the folder's test split, or else its validation split, or all its
            images if it states no splits.
        explainers: One explainer, a list, or a dict that names them. Each is a text as the command
            takes it (``"gradcam"``, ``"ig,steps=32"`` or a run folder), an ``Explainer`` or a
            function, as in :func:`explain`. By default, a good method for the model.
        metrics: Likewise: texts such as ``"deletion"``, or metric objects. By default insertion,
            insertion minus deletion, infidelity, seconds and, with masks, region attribution.
        images: Score only a fixed, class-balanced subset of this size.
        out: A folder for the run and its report. Without it, nothing is left on disk. If it holds
            an earlier run, only what that lacks is computed: the rest of a run that was stopped,
            or more explainers, metrics and images. Its scores are never dropped or replaced.
        targets: What is explained: the ``"predicted"`` class, the ``"label"``, or all
            ``"objects"``. By default the objects where an image has several, and otherwise the
            predicted class. Multi-label data can have several predicted or true labels.
        split: ``"test"``, or ``"val"`` for tuning.
        only_with_masks: Whether to leave out images that have no mask.
        keep_maps: Whether ``out`` stores the maps, so that a metric that is added later need not
            make them again.
        batch_size: The most images in one pass through the model, altered copies included. By
            default, what suits the device. It halves if memory runs out.
        speed: As ``load_classifier`` takes it. By default, the model's own.
        seed: For the random control, and for explainers and metrics that are given as texts.
        accelerator: As Lightning's ``Trainer`` takes it. By default, a GPU if there is one.
        devices: Likewise. Several devices share the images through Lightning's DDP. A script must
            then make this call under ``if __name__ == "__main__":``, and a notebook must not have
            used CUDA before. Under torchrun or SLURM, every process must make the same call, with
            one ``out``.
        logger: Lightning loggers that also get the means. W&B's gets tables and pictures too.
        progress: Whether to show a progress bar.

    Returns:
        The scores. ``table`` has the means, ``scores`` has each image's, and ``report(folder)``
        writes a page. A notebook shows them by itself.

    Raises:
        InputError: If the model, the data, the explainers and the metrics do not fit each other,
            or ``out`` holds something that this call cannot continue.

    Example:
        >>> import lightning_xai as lx, timm, torch
        >>> model = lx.load_classifier(timm.create_model("resnet10t"), image_size=64)
        >>> data = torch.utils.data.TensorDataset(torch.rand(4, 3, 64, 64), torch.arange(4))
        >>> results = lx.evaluate(model, data, ["gradcam"], ["deletion"], progress=False)
        >>> list(results.table.index), list(results.table.columns)
        (['gradcam', 'random', 'centre', 'edges'], ['deletion'])
    """
    from lightning_xai.core.files import optional_folder
    from lightning_xai.experiments.evaluation import Plan
    from lightning_xai.experiments.evaluation_objects import evaluate_objects

    plan = Plan(
        targets=targets,
        split=split,
        images=images,
        only_with_masks=only_with_masks,
        keep_maps=keep_maps,
        batch_size=batch_size,
    )
    return evaluate_objects(
        model,
        data,
        explainers,
        metrics,
        plan,
        out=optional_folder("out", out),
        seed=seed,
        speed=speed,
        hardware={"accelerator": accelerator, "devices": devices},
        logger=logger,
        progress=progress,
    )


def audit(
    model: str | Path | nn.Module,
    data: str | Path | ImageDataModule | Dataset | DataLoader,
    out: str | Path | None = None,
    *,
    classes: str | Sequence[str] | None = None,
    max_classes: int = 20,
    methods: Given[Explainer] | None = None,
    baseline: str | Path | Audit | None = None,
    split: Literal["test", "val"] = "test",
    batch_size: int | None = None,
    seed: int = 0,
    accelerator: str = "auto",
    devices: int | list[int] | str = 1,
    logger: Logger | list[Logger] | None = None,
    progress: bool = True,
) -> Audit:
    """Find what a model gets wrong and which shortcuts it uses, as the ``audit`` command does.

    Files that cannot be read, and the images of classes that the model lacks, are left out. The
    result's ``not_tested`` says so.

    Args:
        model: A ``Classifier``, or anything that ``load_classifier`` takes. It is never changed.
        data: As :func:`evaluate` takes it.
        out: A folder for the page, the tables and the crops. Without it, nothing is left on disk.
            If it holds an audit of this model and these images, only what that lacks is computed:
            the rest of one that was stopped, or more classes. It never loses a class.
        classes: The names of the classes in which to look for shortcuts. A regression has "high
            NAME" and "low NAME" for each target, and NAME means both.
        max_classes: Without ``classes``, how many to take, the most suspicious first: by a quick
            trial of each class, and by the model's mistakes.
        methods: For the maps of the mistakes on the page, as :func:`explain` takes them. By
            default, a good one for the model and a cheap second one.
        baseline: An earlier audit, or its folder. The result's ``changes`` compares the two, and
            the classes that it flagged are tested whatever ``max_classes`` is.
        split: ``"test"``, or ``"val"``.
        batch_size: The most images in one pass through the model. By default, what suits the
            device. It halves if memory runs out.
        seed: Chooses the images that find candidates, those that test them, and the controls.
        accelerator: As in :func:`evaluate`.
        devices: Likewise. They share the images, and then the classes, with the result of one.
        logger: Lightning loggers that get the accuracy and the counts. W&B's also gets the
            verdict, the findings with their crops, and the page.
        progress: Whether to show progress bars.

    Returns:
        The verdict, the findings and the mistakes. A notebook shows them by itself.

    Raises:
        InputError: If no image can be used with this model, or ``out`` holds something that this
            call cannot continue.

    Example:
        >>> import lightning_xai as lx, timm, torch
        >>> model = lx.load_classifier(timm.create_model("resnet10t"), image_size=64)
        >>> data = torch.utils.data.TensorDataset(torch.rand(4, 3, 64, 64), torch.arange(4) % 2)
        >>> result = lx.audit(model, data, progress=False)
        >>> result.verdict, len(result.predictions)
        ('too_few_images', 4)
    """
    from lightning_xai.core.files import optional_folder
    from lightning_xai.experiments.audit import AuditPlan, opened_audit
    from lightning_xai.experiments.configs import as_list

    plan = AuditPlan(classes, max_classes, methods, baseline, split, batch_size, seed)
    hardware = {"accelerator": accelerator, "devices": devices}
    with opened_audit(model, data, plan, optional_folder("out", out), hardware) as job:
        return job.run(job.trainer(as_list(logger)), "bar" if progress else None)


def recommend(
    model: str | Path | nn.Module,
    data: str | Path | ImageDataModule | Dataset | DataLoader,
    out: str | Path | None = None,
    *,
    minutes: float = 10,
    methods: Given[Explainer] | None = None,
    metric: Given[Metric] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Recommendation:
    """Choose a method for a model and its images, as the ``recommend`` command does.

    The methods race on the same images, and clear losers are dropped early. The winner must then
    beat the three controls on fresh images.

    Args:
        model: A ``Classifier``, or anything that ``load_classifier`` takes. It is never changed.
        data: As :func:`evaluate` takes it, with at least 16 images.
        out: A new or empty folder for recommendation.json and scores.csv.
        minutes: About how long it may take. More minutes let in slower methods, and more images.
        methods: As :func:`explain` takes them. By default, all that fit the model.
        metric: The one that judges them. By default, insertion minus deletion with 11 points.
        seed: Orders the images, and seeds the methods and the metric.
        device: Where the model runs. By default, the best there is.
        progress: Whether to say how the race stands, on standard error.

    Returns:
        The ``method``, which is ``None`` if the winner is not shown to beat every control, and
        the evidence.

    Raises:
        InputError: If the images or the minutes are too few.
    """
    from lightning_xai.experiments.recommendation import recommended

    return recommended(model, data, out, minutes, methods, metric, seed, device, progress)


def load_audit(folder: str | Path) -> Audit:
    """Return the finished audit in a folder, whether Python or the command wrote it.

    Raises:
        InputError: If the folder holds none, or its files are damaged.
    """
    from lightning_xai.auditing.result import Audit

    return Audit.load(folder)


def export(run: str | Path | Method, out: str | Path) -> Path:
    """Write a trained method as safetensors, with a config and a model card, and return the folder.

    That folder, or its id on Hugging Face, can be given as a model or a method. It names no file of
    yours. A classifier that was trained here is exported with its DiffMask or AHA.

    Args:
        run: The folder of a finished run of ``fit``, a checkpoint, or a trained module.
        out: A new folder. Nothing is uploaded.
    """
    from lightning_xai.experiments.export import exported

    return exported(run, out)


def load_results(folders: str | Path | Sequence[str | Path]) -> Results:
    """Return the results of finished runs, whether Python or a command wrote them.

    Args:
        folders: A run's folder, a folder with runs at any depth, or a list of either. A run that
            is unfinished or damaged is named in the result's ``left_out``.

    Raises:
        InputError: If a folder does not exist, or if no run can be used.
    """
    from lightning_xai.results import Results

    return Results.load(folders)
