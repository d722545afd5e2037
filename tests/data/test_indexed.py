"""An indexed dataset is always what a fresh listing would give."""

import hashlib
import os
import pickle
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_xai.core import DataError
from lightning_xai.data import (
    Grid,
    ImageNet,
    Sample,
    catalogue,
    mtimes,
    partition,
)
from lightning_xai.data import cache as caching
from lightning_xai.data.datasets import imagenet
from lightning_xai.data.splits import SPLITS
from tests.data import layouts

FIRST, SECOND, _ = layouts.SYNSETS
KAGGLE = "ILSVRC/Data/CLS-LOC"


class Unindexed(ImageNet):
    """A subclass, which must list its images at each start."""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_XAI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(imagenet, "MIN_FILES", 1)
    monkeypatch.setattr(catalogue, "MANY", 1)
    monkeypatch.setattr(mtimes, "TICK_SECONDS", 0.015)
    return tmp_path / "cache"


@pytest.fixture
def listings(monkeypatch):
    calls, original = [], ImageNet.list_samples

    def counted(self):
        calls.extend([self] * (type(self) is ImageNet))
        return original(self)

    monkeypatch.setattr(ImageNet, "list_samples", counted)
    return calls


@pytest.fixture
def folder(tmp_path):
    return layouts.write_imagenet(tmp_path)


def content(data):
    splits = [
        [(one.id, one.label, one.image, one.mask) for one in data._all_datasets()[split].samples]
        for split in SPLITS
    ]
    return splits, data.describe()


def start(folder, **options):
    """Load through the index, once the files' times have settled, and check the result."""
    time.sleep(0.02)
    found = content(ImageNet(root=folder, **options))
    assert found == content(Unindexed(root=folder, **options))
    return found


def an_image(folder):
    return min((folder / KAGGLE / "train" / FIRST).iterdir())


@pytest.mark.parametrize("layout", ["kaggle", "devkit", "folders"])
def test_one_listing_serves_every_choice_of_images(tmp_path, listings, layout):
    folder = layouts.write_imagenet(tmp_path, layout)
    choices = [{}, {"limit": 4}, {"val_fraction": 0.3}, {"val_fraction": 0.3, "split_seed": 1}]
    found = [start(folder, **options) for options in choices * 2]
    assert len({description["digest"] for _, description in found}) == len(choices)
    data = pickle.loads(pickle.dumps(ImageNet(root=folder)))
    layouts.check(data, [17, 1, 9], masks=layout != "folders")
    assert (pickle.loads(pickle.dumps(data)).preview(3, "test").labels.unique()).numel() == 3
    assert data.dataset("test").samples[-1].id == "val/ILSVRC2012_val_00000009.JPEG"
    assert len(listings) == 1


def test_a_copy_without_training_images_serves_for_testing_and_for_grids(folder):
    shutil.rmtree(folder / KAGGLE / "train")
    layouts.save(folder / KAGGLE / "val" / "extra.JPEG", layouts.picture(0))
    with (folder / "LOC_val_solution.csv").open("a") as file:
        file.write("\nextra,n04591157 1 2 3 4")
    assert [len(split) for split in start(folder)[0]] == [0, 0, 10]
    ours, fresh = (Grid(kind(root=folder, image_size=8)) for kind in (ImageNet, Unindexed))
    assert ours.describe() == fresh.describe()
    assert ours.preview(1, "test").masks.equal(fresh.preview(1, "test").masks)


def test_an_added_image_shows_where_folders_keep_their_times(folder, monkeypatch):
    stat, first = Path.stat, {}
    monkeypatch.setattr(
        Path, "stat", lambda path, **options: first.setdefault(path, stat(path, **options))
    )
    stamps = mtimes.tree_stamps([folder])
    assert mtimes.is_unchanged(stamps)
    layouts.save(min(folder.rglob("*.JPEG")).with_name("new.JPEG"), layouts.photo(0))
    assert not mtimes.is_unchanged(stamps)


def test_a_later_start_does_not_split_again(folder, monkeypatch):
    first = start(folder)
    monkeypatch.delattr(partition, "hold_out_missing")
    assert start(folder) == first


def test_the_index_serves_however_the_root_is_spelt(folder, listings, monkeypatch):
    start(folder)
    monkeypatch.chdir(folder)
    start(".")
    assert len(listings) == 1


def add_and_put_the_time_back(folder):
    parent = an_image(folder).parent
    before = parent.stat()
    shutil.copy(an_image(folder), parent / "new.JPEG")
    os.utime(parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def relabel(folder):
    path = folder / "LOC_val_solution.csv"
    path.write_text(path.read_text().replace(FIRST, SECOND))


def add_training_boxes(folder):
    rows = ["ImageId,PredictionString", f"{an_image(folder).stem},{FIRST} 1 2 3 4"]
    layouts.write_lines(folder / "LOC_train_solution.csv", rows)


def shrink_images_in_place(folder):
    for path in (folder / KAGGLE / "val").iterdir():
        layouts.save(path, layouts.picture(0)[:8, :8])


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: an_image(folder).unlink(),
        lambda folder: an_image(folder).rename(folder / KAGGLE / "train" / SECOND / "moved.JPEG"),
        lambda folder: shutil.rmtree(an_image(folder).parent),
        lambda folder: shutil.copy(an_image(folder), folder / KAGGLE / "train" / SECOND / "deep"),
        add_and_put_the_time_back,
        relabel,
        add_training_boxes,
        shrink_images_in_place,
    ],
)
def test_a_change_is_noticed(folder, change):
    (folder / KAGGLE / "train" / SECOND / "deep").mkdir()
    before = start(folder)
    change(folder)
    assert start(folder) != before


def test_an_edited_xml_file_is_noticed(tmp_path):
    folder = layouts.write_imagenet(tmp_path, "devkit")
    before = start(folder)
    path = min(folder.glob("val/*.xml"))
    path.write_text(path.read_text().replace(f"<xmin>{layouts.LEFT}<", "<xmin>1<"))
    assert start(folder) != before


def test_missing_images_are_reported_at_every_start(folder, listings, caplog):
    min((folder / KAGGLE / "val").iterdir()).unlink()
    assert start(folder, allow_missing=True)[1]["test"]["missing"] == 1
    caplog.clear()
    with pytest.raises(DataError, match=r"1 of the 27 images .*00000001\.JPEG"):
        ImageNet(root=folder).setup()
    ImageNet(root=folder, allow_missing=True).setup()
    assert "1 of the 27" in caplog.text
    assert "where the original has 1,281,167" in caplog.text
    assert len(listings) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and names that are not UTF-8")
def test_a_links_target_may_go_and_come_back(folder, tmp_path):
    link = an_image(folder).with_name(os.fsdecode(b"caf\xe9.JPEG"))
    target = layouts.save(tmp_path / "store" / "a.JPEG", layouts.picture(0))
    link.symlink_to(target)
    whole = start(folder)
    target.rename(tmp_path / "away")
    assert start(folder, allow_missing=True)[1]["train"]["missing"] == 1
    (tmp_path / "away").rename(target)
    assert start(folder, allow_missing=True) == whole


def test_an_index_of_files_that_had_just_changed_is_not_trusted(folder, listings, monkeypatch):
    monkeypatch.setattr(mtimes, "TICK_SECONDS", 3600)
    assert start(folder) == start(folder)
    assert len(listings) == 2


def test_an_index_on_a_file_system_without_times_is_not_trusted(folder, monkeypatch):
    monkeypatch.setattr(mtimes, "_stamp", lambda path: [0, 0, 0])
    before = start(folder)
    an_image(folder).unlink()
    assert start(folder) != before


def test_an_index_made_by_other_code_is_rebuilt(folder, listings, monkeypatch):
    start(folder)
    monkeypatch.setattr(caching, "_CODE", "another version")
    assert start(folder) == start(folder)
    assert len(listings) == 2


def test_a_file_under_another_files_name_is_not_used(folder, cache):
    start(folder)
    old = set(cache.glob("*.parquet"))
    expected = start(folder, limit=4)
    (new,) = set(cache.glob("*.parquet")) - old
    for path in old:
        shutil.copy(path, new)
        assert start(folder, limit=4) == expected


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b.replace(b"label", b"lebal")],
)
def test_a_damaged_index_is_rebuilt(folder, cache, listings, damage):
    first = start(folder)
    for path in cache.glob("*.parquet"):
        path.write_bytes(damage(path.read_bytes()))
    assert start(folder) == start(folder) == first
    assert len(listings) == 2


def test_no_altered_byte_gives_another_table(cache):
    table = pa.table({"name": [b"cat", b"dog"], "label": [3, 5]})
    wanted = caching.CachedTable(table, {"absent": ["bird"]})
    caching.cached("key", lambda _: wanted, bool)
    (path,) = cache.glob("*.parquet")
    content = path.read_bytes()
    assert pq.read_table(path).to_pydict() == table.to_pydict()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        found = caching.cached("key", lambda _: wanted, bool)
        assert (found.table.to_pydict(), found.metadata) == (table.to_pydict(), wanted.metadata)


def test_of_ranks_that_start_together_one_lists(folder, listings):
    time.sleep(0.02)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: content(ImageNet(root=folder)), range(4)))
    assert found == [content(Unindexed(root=folder))] * 4
    assert len(listings) == 1


def test_a_cache_that_cannot_be_written_gives_a_warning(folder, cache, caplog):
    cache.write_text("a file in the way")
    start(folder)
    assert f"Cannot keep {cache}" in caplog.text


def test_a_stale_index_that_cannot_be_replaced_is_not_used(folder, monkeypatch, caplog):
    before = start(folder)
    relabel(folder)
    an_image(folder).unlink()
    monkeypatch.setattr(caching, "atomic_write", Mock(side_effect=OSError(28, "Disk full")))
    assert start(folder) != before
    assert "Disk full" in caplog.text


def test_a_file_system_without_locks_still_keeps_the_index(folder, listings, monkeypatch):
    monkeypatch.setattr(caching, "FileLock", Mock(side_effect=NotImplementedError))
    assert start(folder) == start(folder)
    assert len(listings) == 1


def test_nothing_is_kept_when_the_cache_is_off(folder, cache, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("LIGHTNING_XAI_CACHE", "off")
    start(folder)
    assert list(folder.parent.iterdir()) == [folder]
    monkeypatch.delenv("LIGHTNING_XAI_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert caching.cache_folder() == cache / "lightning_xai"


@pytest.mark.parametrize("count", [0, 1, 512, 1100])
def test_the_hash_of_ids_is_of_the_whole_list_though_made_in_pieces(count):
    samples = [Sample(f"é{at}", at % 3, np.zeros((1, 1, 3), np.uint8)) for at in range(count)]
    text = ascii([(one.id, one.label) for one in samples]) + "[][]"
    rows = {"train": np.arange(count), "val": np.arange(0), "test": np.arange(0)}
    found = catalogue.Catalogue({"train": samples}).hash_ids(rows, "")
    assert found == hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
