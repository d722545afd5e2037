"""A whole table by ``Evaluation``, beside a script on captum and quantus or torchcam.

Five methods, each also with VAR, and the two controls that ``Evaluation`` always adds, are scored
by the four metrics that torchcam has. Our time includes copying the model, and writing the records,
the tables and a figure; the script only returns its means.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from benchmarks.agreement import agree
from benchmarks.curve_peers import PEERS, STEPS, Ranked, faster_peer, our_metrics, without_ties
from benchmarks.curves import BFLOAT16_LIMIT, MEAN_LIMIT, speeds_of
from benchmarks.maps import captum_gradcam, refined, stretched
from benchmarks.setting import Setting, require
from benchmarks.table import Row, counted, speed_up, without_bfloat16
from benchmarks.timing import race
from benchmarks.training import quiet_trainer
from lightning_xai import Classifier, Explainer, explainers
from lightning_xai.data import ImageDataModule
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import Split
from lightning_xai.evaluation import Evaluation
from lightning_xai.metrics import AverageDrop, AverageIncrease

_IG_STEPS = 8
_METHODS: dict[str, Explainer] = {
    "gradcam": explainers.GradCAM(),
    "saliency": explainers.Saliency(),
    "ixg": explainers.InputXGradient(),
    "guided": explainers.GuidedBackprop(absolute=False),
    "ig": explainers.IntegratedGradients(steps=_IG_STEPS),
}
_CONTROLS = {"random": explainers.Random(), "centre": explainers.Centre()}
# Rounding reorders the pixels of a gradient map, and moves some across VAR's threshold.
_SCORE_LIMIT = 0.01


def whole_table(setting: Setting) -> Iterator[Row]:
    """The table in float32, and then with its metrics in bfloat16."""
    require("captum")
    name, peer = faster_peer(setting)
    images, speeds = setting.photos(setting.count(1)), speeds_of(setting)
    rivals = [partial(_our_table, setting, images, speed) for speed in speeds]
    rivals.append(partial(_script, setting, images, setting.network(), PEERS[name]))
    warm_ups = {rival: partial(rival, ["gradcam"], 3) for rival in rivals}
    *ours, theirs = race(rivals, setting.rounds(1), warm_ups)
    work = f"5 methods, each also with VAR, and 2 controls × 4 metrics, {counted(len(images))}"
    peer = f"a script on captum and {peer}"
    difference = agree(ours[0].output, theirs.output, _SCORE_LIMIT)
    yield speed_up(work, peer, ours[0], theirs, 2, difference)
    if "fastest" not in speeds:
        yield without_bfloat16(work)
        return
    # The last two metrics are a ratio of probabilities and a yes or no: only their order is judged.
    difference = agree(ours[1].output[:, :2], theirs.output[:, :2], BFLOAT16_LIMIT)
    row = speed_up(f"{work}, bfloat16", peer, ours[1], theirs, 4, difference)
    gaps = reordered_gaps(ours[0].output, ours[1].output)
    clear = int((gaps > MEAN_LIMIT).sum())
    yield replace(
        row,
        result=f"{row.result}; {len(gaps)} pairs change order, {clear} of them over "
        f"{MEAN_LIMIT} apart",
        target=f"{row.target}, the same order of scores over {MEAN_LIMIT} apart",
        met=row.met and not clear,
    )


def reordered_gaps(table: Tensor, other: Tensor) -> Tensor:
    """Return the gap of each pair in a column of (methods, metrics) whose order ``other`` loses."""
    gaps = table[:, None] - table
    return gaps[(gaps > 0) & (other[:, None] <= other)]


class _Photos(ImageDataModule):
    """Images that are in memory, as they are for the script. Their labels are not used."""

    splits = ("test",)

    def __init__(self, images: Tensor, model: Classifier) -> None:
        super().__init__(image_size=images.shape[-1], resize="squash")
        self.pixels = (255 * images).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        self.names = list(model.class_names or ())

    @property
    def class_names(self) -> list[str]:
        return self.names

    def list_samples(self) -> dict[Split, list[Sample]]:
        test = [Sample(str(index), 0, image) for index, image in enumerate(self.pixels)]
        return {"train": [], "val": [], "test": test}


def _our_table(
    setting: Setting,
    images: Tensor,
    speed: str,
    methods: Sequence[str] = tuple(_METHODS),
    steps: int = STEPS,
) -> Tensor:
    """Return the (rows, 4) means, each from 0 to 1."""
    rows = {}
    for name in methods:
        rows |= {name: _METHODS[name], f"var:{name}": explainers.VAR(_METHODS[name], rescale=False)}
    metrics = our_metrics(steps) | {"drop": AverageDrop(), "increase": AverageIncrease()}
    with TemporaryDirectory() as folder:
        data = _Photos(images, setting.plain)
        evaluation = Evaluation(setting.plain, data, rows, metrics, folder, speed=speed)
        (means,) = quiet_trainer(setting).test(evaluation, verbose=False)
    table = [[means[f"test/{row}/{name}"] for name in metrics] for row in (*rows, *_CONTROLS)]
    return torch.tensor(table) / torch.tensor([1, 1, 100, 100])


def _script(
    setting: Setting,
    images: Tensor,
    network: nn.Module,
    areas: Callable[..., Tensor],
    methods: Sequence[str] = tuple(_METHODS),
    steps: int = STEPS,
) -> Tensor:
    """Return the same means, as a careful user of the peers would.

    Images go in batches. Base maps are made once, for VAR's three classes, and serve both rows.
    One clean pass gives all the classes, and one masked pass both of the last two metrics.
    """
    model = setting.plain
    inputs = model.normalize(images)
    with torch.no_grad():
        probabilities, ranking = network(inputs).softmax(1).sort(descending=True)
    classes, targets, clean = ranking[:, [0, 1, -1]], ranking[:, 0], probabilities[:, 0]
    rows = []
    for name in methods:
        maps = _captum_maps(name, network, inputs, classes)
        rows += [maps[:, 0], refined(maps)[0][:, 0]]
    rows += [c.attribute(model, images, targets[:, None])[:, 0] for c in _CONTROLS.values()]
    table = []
    for maps in rows:
        curves = areas(network, Ranked(inputs, without_ties(images, maps), targets, clean), steps)
        masks = nn.functional.interpolate(maps[:, None], images.shape[2:], mode="bilinear")
        with torch.no_grad():
            masked = network(model.normalize(images * stretched(masks))).softmax(1)
        ratios = (masked.gather(1, targets[:, None])[:, 0] / clean).cpu()
        table.append([*curves, (1 - ratios).relu().mean(), (ratios > 1).float().mean()])
    return torch.tensor(table)


def _captum_maps(name: str, network: nn.Module, inputs: Tensor, classes: Tensor) -> Tensor:
    """Return (B, K, h, w) maps, summed over the colours."""
    from captum import attr

    if name == "gradcam":
        return captum_gradcam(network, inputs, classes)
    explain = {
        "saliency": attr.Saliency(network).attribute,
        "ixg": attr.InputXGradient(network).attribute,
        "guided": attr.GuidedBackprop(network).attribute,
        "ig": partial(attr.IntegratedGradients(network).attribute, n_steps=_IG_STEPS),
    }[name]
    inputs = inputs.clone().requires_grad_()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting backward hooks")
        maps = [explain(inputs, target=targets).detach().sum(1) for targets in classes.T]
    return torch.stack(maps, 1).float()
