"""Reading W&B's offline runs back."""

import json
from typing import NamedTuple

from wandb.proto.wandb_internal_pb2 import Record


class Offline(NamedTuple):
    run: object
    config: dict
    summary: dict
    history: list
    pictures: list


def records(path):
    """Read an offline run: blocks of 32 KiB, holding chunks that each have a 7-byte header."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        pending += data[at + 7 : end]
        if data[at + 6] in (1, 4):
            yield Record.FromString(pending)
            pending = b""
        at = end


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    """Return every run below a folder, in the order of their paths."""
    runs = []
    for file in sorted(folder.glob("**/wandb/offline-run-*/run-*.wandb")):
        logged = list(records(file))
        runs.append(
            Offline(
                next(record.run for record in logged if record.HasField("run")),
                {k: v for record in logged for k, v in values(record.config.update).items()},
                {k: v for record in logged for k, v in values(record.summary.update).items()},
                [values(record.history.item) for record in logged if record.HasField("history")],
                list(file.parent.glob("files/media/images/**/*.png")),
            )
        )
    return runs
