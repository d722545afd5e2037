import hashlib
import io
import random
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from lightning_xai.core import DataError
from lightning_xai.data import COCO, CUB, Pets
from lightning_xai.data import download as downloading
from lightning_xai.data.download import Archive, download
from tests.data import layouts


class Handler(BaseHTTPRequestHandler):
    """Each of the server's ``faults`` spoils one answer."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        fault = server.faults.pop(0) if server.faults else None
        content = server.files.get(self.path)
        if fault == "silent":
            time.sleep(0.3)
        elif fault == "drop":
            self.close_connection = True
        elif fault == "busy" or content is None:
            self.send_error(503 if fault else 404)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            if fault == "gzip":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            body = content[: {"cut": 100, "stall": 0}.get(fault, len(content))]
            self.wfile.write(body)
            if fault == "stall":
                time.sleep(0.3)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.faults = {}, [], []

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def offer(self, name, *members, top=""):
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w:gz") as tar:
            for member in members:
                if isinstance(member, tarfile.TarInfo):
                    tar.addfile(member, io.BytesIO())
                else:
                    tar.add(member, member.name)
        return self.serve(name, stream.getvalue(), top)

    def offer_zip(self, name, files):
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path, content in files.items():
                zipped.writestr(path, content)
        return self.serve(name, stream.getvalue())

    def serve(self, name, content, top=""):
        self.files[f"/{name}"] = content
        return Archive(self.url(name), hashlib.md5(content).hexdigest(), top)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("pooch.core.time", Mock())  # It waits before it tries again.
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def link(name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("root", ["data", "data/oxford-iiit-pet"])
def test_parallel_users_download_once(tmp_path, server, monkeypatch, capsys, root):
    source = layouts.write_pets(tmp_path / "source")
    archives = [server.offer(name, source / name) for name in ("images", "annotations")]
    monkeypatch.setattr(Pets, "archives", archives)
    with ThreadPoolExecutor() as pool:
        counts = list(pool.map(lambda _: Pets(root=tmp_path / root).num_classes, range(3)))
    assert counts == [3, 3, 3]
    assert server.requests == ["/images", "/annotations"]
    assert "100%" in capsys.readouterr().err
    assert Pets(root=tmp_path / "data").describe() == Pets(root=source).describe()


def test_cubs_two_archives_make_one_folder(tmp_path, server, monkeypatch):
    source = layouts.write_cub(tmp_path / "source", "beside")
    archives = [
        server.offer("birds", source, top=CUB.archives[0].top),
        server.offer("masks", source.with_name("segmentations"), top=CUB.archives[1].top),
    ]
    monkeypatch.setattr(CUB, "archives", archives)
    assert CUB(root=tmp_path / "data").dataset("test").samples[0].read()[1].sum() == 16 * 12


def test_cocos_two_zip_files_make_one_folder(tmp_path, server, monkeypatch):
    source = layouts.write_coco(tmp_path / "source")
    archives = [
        server.offer_zip(
            f"{part.name}.zip",
            {f"{part.name}/{one.name}": one.read_bytes() for one in part.iterdir()},
        )
        for part in source.iterdir()
    ]
    monkeypatch.setattr(COCO, "archives", archives)
    data = COCO(root=tmp_path / "data")
    assert data.describe() == COCO(root=source).describe()
    assert data.folder == tmp_path / "data" / "coco"


def test_a_zip_file_stays_in_its_folder_and_a_damaged_one_leaves_nothing(tmp_path, server):
    with pytest.raises(DataError, match="damaged"):
        download([server.serve("page.zip", b"<html>")], tmp_path / "set")
    assert files_in(tmp_path) == []
    download([server.offer_zip("up.zip", {"../../a": b""})], tmp_path / "set")
    assert files_in(tmp_path) == ["set", "a"]
    assert (tmp_path / "set" / "a").is_file()


@pytest.mark.parametrize("file", ["images/Abyssinian_1.jpg", "notes.txt"])
def test_nothing_is_downloaded_into_a_partial_dataset(tmp_path, server, monkeypatch, file):
    monkeypatch.setattr(Pets, "archives", [server.offer("all")])
    layouts.write_lines(tmp_path / "oxford-iiit-pet" / file, ["mine"])
    with pytest.raises(DataError, match=r"needs images/ and annotations/"):
        Pets(root=tmp_path).setup()
    assert server.requests == []


NOISE = random.Random(0).randbytes(2000)


@pytest.fixture
def noise(tmp_path_factory, server):
    file = tmp_path_factory.mktemp("source") / "noise"
    file.write_bytes(NOISE)
    return server.offer("noise.tar.gz", file)


@pytest.mark.parametrize("faults", ["busy drop", "cut busy cut", "cut stall silent", "gzip"])
def test_a_download_outlasts_a_bad_connection(tmp_path, server, noise, monkeypatch, faults):
    if "stall" in faults:
        monkeypatch.setattr(downloading, "TIMEOUT_SECONDS", 0.2)
    server.faults = faults.split()
    download([noise], tmp_path / "set")
    assert (tmp_path / "set/noise").read_bytes() == NOISE
    assert files_in(tmp_path) == ["set", "noise"]


def test_a_later_call_keeps_the_archives_that_a_failed_one_completed(tmp_path, server, noise):
    archives = [server.offer("first", tarfile.TarInfo("a")), noise]
    server.faults = [None, "cut", *["busy"] * 5]
    with pytest.raises(DataError, match=r"503.*run again"):
        download(archives, tmp_path / "set")
    assert not (tmp_path / "set").exists()
    download(archives, tmp_path / "set")
    assert server.requests.count("/first") == 1
    assert sorted(files_in(tmp_path)) == ["a", "noise", "set"]


@pytest.mark.parametrize(("fault", "cause"), [("drop", "network"), ("cut", "IncompleteRead")])
def test_a_server_that_keeps_failing_is_given_up(tmp_path, server, noise, fault, cause):
    server.faults = [fault] * 99
    with pytest.raises(DataError, match=cause):
        download([noise], tmp_path / "set")
    assert len(server.requests) == 5


def test_an_absent_file_leaves_nothing(tmp_path, server):
    with pytest.raises(DataError, match="404"):
        download([Archive(server.url("absent"), "0" * 32)], tmp_path / "set")
    assert files_in(tmp_path) == []


def test_a_changed_archive_is_not_kept(tmp_path, noise):
    with pytest.raises(DataError, match="MD5"):
        download([noise._replace(md5="0" * 32)], tmp_path / "set")
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("size", [50, 5000])
def test_wrong_leftovers_are_replaced(tmp_path, noise, size):
    (tmp_path / ".set.partial").mkdir()
    (tmp_path / ".set.partial" / "noise.tar.gz").write_bytes(bytes(size))
    download([noise], tmp_path / "set")
    assert (tmp_path / "set/noise").read_bytes() == NOISE


def test_a_tar_file_is_unpacked_without_the_filters_of_python_3_11_4(tmp_path, noise, monkeypatch):
    for owner, name in ((tarfile, "data_filter"), (tarfile.TarFile, "extractall")):
        monkeypatch.delattr(owner, name, raising=False)
    download([noise], tmp_path / "set")
    assert (tmp_path / "set/noise").read_bytes() == NOISE


@pytest.mark.parametrize(
    "member",
    [
        tarfile.TarInfo("../../../../escaped"),
        link("out", "../../../.."),
        link("out", "../../../../escaped", tarfile.LNKTYPE),
    ],
    ids=["path", "symbolic link", "hard link"],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, server, member):
    archive = server.offer("bad", tarfile.TarInfo("a"), member, tarfile.TarInfo("out/escaped"))
    with pytest.raises(DataError, match="unsafe"):
        download([archive], tmp_path / "data" / "set")
    assert files_in(tmp_path) == ["data"]


def test_a_killed_downloads_leftovers_are_cleared_and_links_are_not_made(tmp_path, server):
    layouts.write_lines(tmp_path / ".set.partial/unpacked/dataset/old", [""])
    download([server.offer("good", tarfile.TarInfo("a"), link("b", "a"))], tmp_path / "set")
    assert files_in(tmp_path) == ["set", "a"]
