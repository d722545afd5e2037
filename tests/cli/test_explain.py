import html.parser
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from lightning_xai import explainers, load_classifier
from lightning_xai.cli.main import main
from lightning_xai.core import Explainer
from lightning_xai.evaluation.names import WRAPPERS
from lightning_xai.evaluation.registry import EXPLAINERS, parse_method
from lightning_xai.methods import Method
from tests.cli.shorthand import EA, IA, contents

NAMES = ["cat", "<script>alert(1)</script>", "great dane, Dogge", "0"]


class Redness(Explainer):
    class_specific = False
    signed = False

    def attribute(self, model, images, targets):
        return (images[:, :1] - images[:, 1:2]).relu()


REDNESS = f"--method={__name__}.Redness"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def own_model(architecture="test_resnet", size=64):
    network = timm.create_model(
        architecture, num_classes=4, **({"img_size": size} if "vit" in architecture else {})
    )
    torch.save(network.state_dict(), "weights.pt")
    Path("names.txt").write_text("\n".join(NAMES))
    return [
        "--model=weights.pt",
        f"--architecture={architecture}",
        "--class_names=names.txt",
        f"--image_size={size}",
        "--out=out",
    ]


def photo(path, size=(64, 64), seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def index():
    return [json.loads(line) for line in Path("out/index.jsonl").read_text().splitlines()]


def test_the_raw_maps_are_those_of_the_python_interface(run):
    image, args = photo("a.png"), own_model()
    run(
        "explain", "a.png", *args, "--method=ig,steps=3", "--method=var,top=1:ixg", "--target=dogge"
    )
    model = load_classifier("weights.pt", architecture="test_resnet")
    expected = {
        "ig": explainers.IntegratedGradients(steps=3),
        "var:ixg": explainers.VAR(explainers.InputXGradient(), top=1),
    }
    names = {f"a.{method}.{suffix}" for method in expected for suffix in ("png", "npy")}
    assert {path.name for path in Path("out").iterdir()} == names | {"index.html", "index.jsonl"}
    for method, explainer in expected.items():
        stored = np.load(f"out/a.{method}.npy")
        assert stored.dtype == np.float32
        assert stored.any()
        assert np.allclose(stored, explainer(model, image, 2).values[0, 0], atol=1e-9)
    probability, top = model(image).softmax(1)[0].max(0)
    text = Page("out/index.html").text
    assert text[text.index(NAMES[top]) + 1] == f"{probability:.1%}"


@pytest.mark.parametrize("resize", ["squash", "crop"])
@pytest.mark.parametrize(("size", "spot"), [((300, 120), (120, 80)), ((100, 260), (30, 150))])
@pytest.mark.parametrize("rotated", [False, True])
def test_a_map_lines_up_with_the_picture_as_a_viewer_shows_it(resize, size, spot, rotated, run):
    picture = Image.new("RGB", size, (76, 76, 76))
    picture.paste((255, 0, 0), (spot[0] - 6, spot[1] - 6, spot[0] + 6, spot[1] + 6))
    exif = Image.Exif()
    if rotated:
        picture, exif[0x0112] = picture.transpose(Image.Transpose.ROTATE_90), 6
    picture.save("a.png", exif=exif)
    run("explain", "a.png", *own_model(), REDNESS, f"--resize={resize}", "--image_size=48x64")
    drawn = Image.open("out/a.redness.png")
    with drawn:
        assert drawn.size == size
        rows, columns = np.nonzero(np.asarray(drawn)[..., 1] > 130)
    assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx(spot, abs=1.5)
    raw, (left, top, right, bottom) = np.load("out/a.redness.npy"), index()[0]["box"]
    x = left + (right - left) * np.average(np.arange(64) + 0.5, weights=raw.sum(0)) / 64
    y = top + (bottom - top) * np.average(np.arange(48) + 0.5, weights=raw.sum(1)) / 48
    assert (x * size[0], y * size[1]) == pytest.approx(spot, abs=1)


def test_inputs_of_one_name_keep_their_own_results(run):
    paths = ["in/a/cat.png", "in/b/cat.png", "in/b/Cat.bmp", "in/cat-2.png"]
    images = {path: photo(path, seed=seed) for seed, path in enumerate(paths)}
    run("explain", "in", "in/a/cat.png", *own_model(), REDNESS, "--chunk_size=3")
    assert len({line["name"].lower() for line in index()}) == len(index()) == 4
    for line in index():
        image = images[line["image"]][0]
        assert np.allclose(np.load(f"out/{line['name']}.npy"), (image[0] - image[1]).relu())


def test_names_stay_text_in_a_page_that_needs_no_other_file(run):
    photo("<img src=x onerror=f()>&é.png")
    run("explain", "<img src=x onerror=f()>&é.png", *own_model(), "--target=1", "--top=4")
    page = Page("out/index.html")
    assert {"<img src=x onerror=f()>&é.png", *NAMES} <= set(page.text)
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 1)
    assert all(link.startswith("data:") for link in page.links)


def test_an_unreadable_file_is_named_and_skipped(capsys):
    photo("in/a.png"), photo("in/c.png")
    Path("in/<b>.jpg").write_text("not a picture")
    assert main(["explain", "in", "gone.png", *own_model(), "--chunk_size=1"]) == 2
    message = capsys.readouterr().err
    assert "<b>.jpg" in message
    assert "gone.png" in message
    assert [line["name"] for line in index()] == ["a.fusedcam", "c.fusedcam"]
    assert any("<b>.jpg" in text for text in Page("out/index.html").text)


def test_several_targets_each_get_a_map_unless_the_method_ignores_them(run):
    photo("a.png")
    run(
        "explain",
        "a.png",
        *own_model(),
        "--method=ixg",
        "--method=edges",
        "--target=cat",
        "--target=name:0",
    )
    assert [(line["name"], line["class"]) for line in index()] == [
        ("a.ixg.0", "cat"),
        ("a.ixg.3", "0"),
        ("a.edges", None),
    ]


def test_an_empty_map_is_flagged(run):
    Image.new("RGB", (64, 64), "grey").save("a.png")
    assert "marked so: 1" in run("explain", "a.png", *own_model(), REDNESS)
    assert "The map is empty." in Page("out/index.html").text


@pytest.mark.parametrize(
    ("architecture", "default"), [("test_resnet", "fusedcam"), ("test_vit", "fusedlibra")]
)
def test_the_default_suits_the_architecture_and_all_runs_whatever_fits(architecture, default, run):
    photo("a.png")
    args = own_model(architecture)
    run("explain", "a.png", *args)
    assert [line["method"] for line in index()] == [default]
    run(
        "explain",
        "a.png",
        *args,
        "--overwrite",
        "--method=all",
        "--method=rise,masks=8",
        "--method=tis,masks=8" if default == "fusedlibra" else "--method=lrp",
    )
    methods = {line["name"].removeprefix("a.") for line in index()}
    assert ("rollout" in methods, "lrp" in methods) == (
        default == "fusedlibra",
        default != "fusedlibra",
    )
    assert len(methods) == len(index()) > 10


def test_every_explainer_has_a_name_and_answers_to_its_class_name():
    exported = {getattr(explainers, name) for name in explainers.__all__}
    assert {*EXPLAINERS.values(), *WRAPPERS.values()} == exported - {Explainer}
    for name, cls in EXPLAINERS.items():
        assert (
            type(parse_method(name).explainer) is type(parse_method(cls.__name__).explainer) is cls
        )
    refined = parse_method(
        "var,sharpness=[1,10],preset=paper:gradcam,layer=layer3,chunk_size=4"
    ).explainer
    assert (list(refined.sharpness), refined.explainer.layer, refined.explainer.chunk_size) == (
        [1, 10],
        "layer3",
        4,
    )


@pytest.mark.usefixtures("stages_in_process")
@pytest.mark.parametrize(
    "fit", [IA, EA, ["fit", "--config=pa.yaml", *EA[3:]]], ids=["ia", "ea", "pa"]
)
def test_a_trained_run_explains_itself(fit, run, request):
    name, image = request.node.callspec.id, photo("a.png", (32, 32))
    run(*fit, "--run_dir=run")
    expected = Method.load_from_checkpoint("run").decompose(image)[0][0].detach()
    for args in (["--model=run"], ["--method=run"], ["--model=run", "--method=run", "--method=ig"]):
        run("explain", "a.png", *args, "--out=out", "--overwrite")
        assert np.allclose(np.load(f"out/a.{name}.npy"), expected, atol=1e-5)
    assert any("clockwise" in text for text in Page("out/index.html").text)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--method=gradcam", "--method=rollout"], "These do: gradcam, gradcam++, layercam"),
        (["--method=var:rollout"], "class"),
        (["--method=gradcamm"], "Did you mean 'gradcam'"),
        (["--method=var"], "var:gradcam"),
        (["--method=var,classes=given:ixg"], "two or more targets"),
        (["--method=ig,step=3"], "Did you mean 'steps'"),
        (["--method=ig,steps=many"], "steps=many"),
        (["--method=ig,steps=0"], "steps is 0"),
        (["--method=gradcam,layer=layer9"], "layer9"),
        (["--target=great dan"], "Did you mean 'great dane'"),
        (["--target=4"], "0 to 3"),
        (["--target=0"], "name:0 or index:0"),
        (["--device=abacus"], "Try cpu"),
        (["--device=meta"], "Try cpu"),
        (["--method=edges", "--method=centre", "--target=cat"], "Targets would do nothing"),
        (["--speed=fastest"], "would do nothing"),
        (["--model=resnet18"], "one --model"),
        (["--image_size=big"], "not a size"),
        (["--metod=ig"], "Did you mean '--method'"),
        (["--out=."], "another folder"),
        (["--out=names.txt"], "is a file"),
    ],
)
def test_a_mistake_is_refused_before_any_work(options, words, refused):
    photo("a.png")
    args = own_model()
    before = contents(".")
    assert words in refused("explain", ".", *args, *options)
    assert contents(".") == before


def test_earlier_results_are_neither_replaced_nor_explained(run, refused):
    photo("a.png")
    args = own_model()
    run("explain", ".", *args)
    before = contents("out")
    assert "--overwrite" in refused("explain", ".", *args, "--target=cat")
    assert "both an input" in refused(
        "explain", "a.png", "out/a.fusedcam.png", *args, "--overwrite"
    )
    assert contents("out") == before
    assert "1 of 1" in run("explain", ".", *args, "--overwrite")


def test_memory_does_not_grow_with_the_number_of_images(run):
    args, peaks = [*own_model(), "--method=ixg", "--overwrite", "--chunk_size=2"], []
    for count in (2, 6, 60):
        for number in range(count):
            photo(f"in/{number}.png", (160, 160), number)
        tracemalloc.start()
        run("explain", "in", *args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The page alone grows by 50 kB an image.
    assert peaks[2] - peaks[1] < 54 * 10_000


def test_an_interrupted_call_keeps_the_index_of_what_it_wrote(monkeypatch):
    calls = []

    def attribute(self, model, images, targets):
        calls.append(len(images))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return images[:, :1]

    monkeypatch.setattr(Redness, "attribute", attribute)
    for name in "abcd":
        photo(f"in/{name}.png")
    assert main(["explain", "in", *own_model(), REDNESS, "--chunk_size=1"]) == 130
    assert [line["name"] for line in index()] == ["a.redness", "b.redness"]
    assert "The command stopped after 2 of 4 images." in Page("out/index.html").text
