import hashlib
import io
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lightning_xai.core import DataError
from lightning_xai.data import COCO, CUB, Pets
from lightning_xai.data import download as downloading
from lightning_xai.data.download import Archive, download
from tests.data import layouts


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/stall":
            time.sleep(0.3)
        elif self.path == "/drop":
            self.close_connection = True
        elif (content := self.server.files.get(self.path)) is None:
            self.send_error(404)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if self.path == "/cut" else content)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests = {}, []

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


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "404"), ("cut", "cut short"), ("stall", "timed out"), ("drop", "network")],
)
def test_a_failed_download_leaves_nothing(tmp_path, server, monkeypatch, name, cause):
    if name == "stall":
        monkeypatch.setattr(downloading, "TIMEOUT_SECONDS", 0.2)
    good = server.offer("good", tarfile.TarInfo("a"))
    bad = server.offer("cut", tarfile.TarInfo("b"))._replace(url=server.url(name))
    with pytest.raises(DataError, match=cause):
        download([bad] if name == "stall" else [good, bad], tmp_path / "set")
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    "member",
    [
        tarfile.TarInfo("../../../escaped"),
        link("out", "../../.."),
        link("out", "../../../escaped", tarfile.LNKTYPE),
    ],
    ids=["path", "symbolic link", "hard link"],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, server, member):
    archive = server.offer("bad", tarfile.TarInfo("a"), member, tarfile.TarInfo("out/escaped"))
    with pytest.raises(DataError, match="unsafe"):
        download([archive], tmp_path / "data" / "set")
    assert files_in(tmp_path) == ["data"]


def test_a_killed_downloads_leftovers_are_cleared_and_links_are_not_made(tmp_path, server):
    layouts.write_lines(tmp_path / ".set.partial" / "dataset" / "old", [""])
    download([server.offer("good", tarfile.TarInfo("a"), link("b", "a"))], tmp_path / "set")
    assert files_in(tmp_path) == ["set", "a"]
