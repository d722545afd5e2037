"""A network together with what is needed to use it."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from lightning_xai.core.errors import InputError, UnsupportedModelError, check_choice, near_names
from lightning_xai.core.hardware import Speed
from lightning_xai.core.history import History
from lightning_xai.core.logits import Activation, FinalActivation, output_rows, select_logits
from lightning_xai.core.memoize import NetworkFacts
from lightning_xai.core.tasks import TASK_WORDS, TASKS, Task, predictions


class Classifier(nn.Module):
    """Maps images in [0, 1] to logits, so that any dataset pairs with any model.

    A multiclass network with a single logit z is a binary classifier. It is presented as the two
    classes (−z/2, z/2), whose softmax is (1 − sigmoid(z), sigmoid(z)), so that either can be
    explained. A final sigmoid or softmax is taken off, unless the task is regression.

    Args:
        network: Maps normalised images to logits. It is held, not copied.
        mean: Subtracted from each channel. The network takes as many channels as this has numbers.
        std: Divides each channel.
        image_size: The (H, W) that the network was trained on, if known.
        class_names: A name for each class, if known.
        crop_fraction: The share of the short side that its centre crop keeps at test time.
        interpolation: The filter with which its images are resized.
        crop_mode: How an image gets its shape before that crop. ``"center"`` keeps its proportions
            and fits the short side, ``"squash"`` stretches it, and ``"border"`` fits the long
            side and pads the other.
        speed: How explainers and metrics may run the network: ``"plain"``, ``"exact"`` or
            ``"fastest"``. Calling the classifier always runs the network's own layers.
        task: ``"multiclass"`` if the outputs compete in a softmax, ``"multilabel"`` if each has its
            own sigmoid, or ``"regression"`` if they are quantities. If it is not given, a final
            sigmoid or the labels of an evaluation decide. Otherwise it is multiclass.

    Example:
        >>> network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
        >>> model = Classifier(network, class_names=["cat", "dog"])
        >>> model(torch.rand(4, 3, 8, 8)).shape, model.class_index("dog")
        (torch.Size([4, 2]), 1)
    """

    mean: Tensor
    std: Tensor
    #: What was taken for granted because neither the user nor the model's files said it.
    assumptions: tuple[str, ...] = ()
    #: Those of them that have been printed.
    announced: frozenset[str] = frozenset()
    #: Whether it knows images as our data modules resize them, and not as timm does.
    trained_here: bool = False
    #: Whether a centre crop with an odd margin starts at margin // 2, as in transformers.
    floors_crop: bool = False
    #: The name or path that it was loaded from, if any.
    source_name: str | None = None
    #: The images that it was trained on here, which are kept out of its tests.
    history: History = ()
    #: The ``ModelRunner`` whose ``with`` block is open, if any.
    runner: Any = None
    _facts: NetworkFacts | None = None
    # Until a pass has shown otherwise.
    _may_give_probabilities: bool = True

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float] = (0.0, 0.0, 0.0),
        std: Sequence[float] = (1.0, 1.0, 1.0),
        image_size: tuple[int, int] | None = None,
        class_names: Sequence[str] | None = None,
        crop_fraction: float = 1.0,
        interpolation: str = "bilinear",
        crop_mode: str = "center",
        speed: Speed = "exact",
        task: Task | None = None,
    ) -> None:
        super().__init__()
        is_finite = all(map(math.isfinite, [*mean, *std]))
        if len(mean) != len(std) or not len(std) or min(std) <= 0 or not is_finite:
            raise InputError(
                f"Got mean {list(mean)} and std {list(std)}. Give both with one number for each "
                "channel, for pixels in [0, 1], with std above 0."
            )
        if crop_mode not in ("center", "squash", "border"):
            raise InputError(f"crop_mode is {crop_mode!r}. Give 'center', 'squash' or 'border'.")
        check_choice("task", task, (*TASKS, None))
        self.network = network
        #: The task that the user, the model's config, its training or its last layer states.
        self.stated_task = task
        self.image_size = image_size
        self.class_names = None if class_names is None else tuple(class_names)
        self.crop_fraction = crop_fraction
        self.interpolation = interpolation
        self.crop_mode = crop_mode
        self.speed = speed
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        self.training = network.training

    @property
    def speed(self) -> Speed:
        """How explainers and metrics may run the network."""
        return self._speed

    @speed.setter
    def speed(self, speed: Speed) -> None:
        check_choice("speed", speed, get_args(Speed))
        self._speed = speed

    @property
    def task(self) -> Task:
        """What the outputs stand for."""
        return self.stated_task or "multiclass"

    @property
    def channels(self) -> int:
        """How many channels its images have."""
        return self.mean.shape[1]

    @property
    def device(self) -> torch.device:
        """Where the network's weights are."""
        return self._first_weight().device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the network's weights."""
        return self._first_weight().dtype

    @property
    def facts(self) -> NetworkFacts:
        """What trial passes have found out about the network, for later calls to reuse."""
        if self._facts is None or self._facts.network is not self.network:
            self._facts = NetworkFacts(self.network)
        return self._facts

    def __getstate__(self) -> dict[str, Any]:
        state, passing = super().__getstate__(), ("runner", "_facts", "_may_give_probabilities")
        return {name: value for name, value in state.items() if name not in passing}

    def __copy__(self) -> Self:
        shallow = object.__new__(type(self))
        vars(shallow).update(self.__getstate__(), _facts=self.facts)
        return shallow

    def count_passes(self, images: int) -> None:
        """Tell the open runner of images that go through the network other than by a call."""
        if self.runner is not None:
            self.runner.count(images)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C) logits for (B, channels, H, W) images in [0, 1]."""
        return self.logits(self.normalize(images))

    def normalize(self, images: Tensor) -> Tensor:
        """Return the inputs that the network expects."""
        return (images - self.mean.to(images)) / self.std.to(images)

    def logits(self, inputs: Tensor) -> Tensor:
        """Return (B, C) logits for inputs that are already normalised."""
        self.count_passes(len(inputs))
        inputs = inputs.to(self.dtype)
        if not self._looks_for_activation():
            return self.as_logits(self.network(inputs), len(inputs))
        final = FinalActivation()
        with final.taken_off(self.network):
            output = self.select_logits(self.network(inputs), len(inputs))
        self.note_activation(final.after(output), output_rows(output, len(inputs)).shape[1])
        return self.as_logits(output, len(inputs))

    def _looks_for_activation(self) -> bool:
        # After its trial, a runner takes the activation off for every caller of the network.
        tried = self.runner is not None and self.runner.behaviour is not None
        known = tried or self.trained_here or self.stated_task == "regression"
        return self._may_give_probabilities and not known and not torch.compiler.is_compiling()

    def note_activation(self, activation: Activation | None, outputs: int) -> None:
        """Take the task from the activation in which the network ends, or refuse a conflict."""
        self._may_give_probabilities = activation is not None
        if activation is None or outputs == 1:
            return
        task: Task = "multilabel" if activation == "sigmoid" else "multiclass"
        if self.stated_task not in (None, task):
            raise UnsupportedModelError(
                f"The network ends in a {activation} over {outputs} outputs, as a "
                f"{TASK_WORDS[task]} model does, but its task is {self.stated_task!r}. Give "
                f"task={task!r}, or take the {activation} out of the network."
            )
        self.stated_task = task

    def select_logits(self, output: Any, count: int | None = None) -> Any:
        """Return the part of the network's output for ``count`` images that holds the logits."""
        return select_logits(output, count, len(self.class_names or ()) or None)

    def output_rows(self, output: Any, count: int | None = None) -> Tensor:
        """Return that part as (B, outputs). A binary classifier's has one column."""
        return output_rows(self.select_logits(output, count), count)

    def predictions(self, logits: Tensor) -> Tensor:
        """Return the probabilities of (B, C) logits. A regression's outputs stay as they are."""
        return predictions(logits, self.task)

    def as_logits(self, output: Tensor, count: int | None = None) -> Tensor:
        """Return (B, C) logits from the output for ``count`` images."""
        output = self.output_rows(output, count)
        if output.shape[1] == 1 and self.task == "multiclass":
            output = torch.cat([-output / 2, output / 2], dim=1)
        if self.class_names is not None and output.shape[1] != len(self.class_names):
            raise InputError(
                f"The network has {output.shape[1]} classes but {len(self.class_names)} class "
                "names. Give one name for each class, in the order of the outputs."
            )
        if self.runner is not None and self.runner.contrasts is not None:
            first, second = output[:, self.runner.contrasts].unbind(2)
            return torch.cat([output, first - second], dim=1)
        return output

    def class_name(self, index: int) -> str:
        """Return the name of a class, or its number when there are no names."""
        return str(index) if self.class_names is None else self.class_names[index]

    def class_index(self, name: str) -> int:
        """Return the class with this name, or with this among its comma-separated synonyms.

        An exact name wins; otherwise case is ignored and underscores count as spaces. A WordNet
        id, such as n01443537, and its names stand for each other.
        """
        if self.class_names is None:
            raise InputError(f"The model has no class names, so give {name!r} as an index.")
        synset_name = synset_lookup()
        exact = [i for i, full in enumerate(self.class_names) if full == name]
        names = list(enumerate(map(synset_name, self.class_names))) if not exact else []
        wanted = plain_name(synset_name(name))
        # Lists of ImageNet's classes often keep only the first of each one's names.
        first = wanted.split(",")[0] if synset_name(name) != name else wanted
        found = (
            exact
            or [i for i, full in names if plain_name(full) == wanted]
            or [i for i, full in names if first in map(plain_name, full.split(","))]
        )
        if len(found) > 1:
            choices = "; ".join(f"{i} is {self.class_names[i]!r}" for i in found)
            raise InputError(f"Several classes are called {name!r}. Give an index: {choices}.")
        if not found:
            synonyms = [part.strip() for _, full in names for part in full.split(",")]
            raise InputError(
                f"The model has no class called {name!r}.{near_names(name, synonyms)} "
                f"An index from 0 to {len(names) - 1} also works."
            )
        return found[0]

    def _first_weight(self) -> Tensor:
        tensors = itertools.chain(self.network.parameters(), self.network.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), self.mean)


def synset_lookup() -> Callable[[str], str]:
    """Return a function from a WordNet id of ImageNet to its names. Other names stay as they are.

    It reads the list of ids when it meets the first one, and keeps that list.

    Example:
        >>> list(map(synset_lookup(), ["n01440764", "cat"]))
        ['tench, Tinca tinca', 'cat']
    """
    synsets = cache(_synsets)
    return lambda name: synsets().get(name, name) if re.fullmatch(r"n\d{8}", name) else name


def _synsets() -> dict[str, str]:
    from timm.data import ImageNetInfo  # timm takes seconds to import.

    subsets = (ImageNetInfo(subset) for subset in ("imagenet-22k", "imagenet-1k"))
    return {n: info.label_name_to_description(n) for info in subsets for n in info.label_names()}


def plain_name(name: str) -> str:
    """Return a class name in lower case, with single spaces for its spaces and underscores."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
