"""A step that saves, logs or deletes is sized, and every file stays as it was."""

import _io
import csv
import ctypes
import dbm.dumb
import gc
import gzip
import io
import json
import logging
import mmap
import os
import pickle
import random
import shelve
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from os import remove
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nbsize
from nbsize.guard.guarded import run_guarded
from tests.harm.support import assert_sized, everything_in, needs_landlock, size


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    """The working folder has a real run's files, and no test may change them."""
    monkeypatch.chdir(tmp_path)
    torch.save(nn.Linear(64, 64, bias=False).state_dict(), "last.pt")
    Path("loss.log").write_text("0.25\n")
    Path("old/deep").mkdir(parents=True)
    Path("old/deep/step-1.pt").write_bytes(b"weights")
    Path("latest").symlink_to("last.pt")
    np.save("table.npy", np.ones(4))
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("create table losses as select 0.25 as loss")
    before = everything_in(tmp_path)
    yield before
    assert everything_in(tmp_path) == before


def expect_from_now(before):
    before.clear()
    before.update(everything_in(Path.cwd()))


def weights(model):
    return model.weight.detach().cpu().numpy()


def append(model, loss):
    with open("loss.log", "a") as file:
        print(loss.item(), file=file)
        file.flush()
        os.fsync(file.fileno())


def save_atomically(model, loss):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        torch.save(model.state_dict(), file)
    os.replace("last.pt", "previous.pt")
    os.replace(file.name, "last.pt")
    shutil.copy2("last.pt", "best.pt")
    os.remove("latest")
    os.symlink("best.pt", "latest")
    model.load_state_dict(torch.load("latest"))


def rotate(model, loss):
    folder = Path(f"step-{len(os.listdir())}")
    folder.mkdir()
    torch.save(model, folder / "model.pt")
    shutil.rmtree("old", ignore_errors=True)
    for path in Path().glob("*.pt"):
        path.unlink()


def to_sqlite(model, loss):
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("insert into losses values (?)", [loss.item()])
        assert database.execute("select loss from losses").fetchone() == (0.25,)


def to_memmap(model, loss):
    np.load("table.npy", mmap_mode="r+")[:] = loss.item()


def to_archives(model, loss):
    with tarfile.open("last.pt", "w:gz") as archive:
        archive.add("loss.log")
    with gzip.open("loss.log.gz", "wb") as file:
        pickle.dump(loss.item(), file)


def in_a_thread(model, loss):
    thread = threading.Thread(target=torch.save, args=(model.state_dict(), "last.pt"))
    thread.start()


def save_distributed(model, loss):
    import torch.distributed.checkpoint as dcp

    dcp.save(model.state_dict(), checkpoint_id="old", no_dist=True)
    dcp.async_save(model.state_dict(), checkpoint_id="new", no_dist=True).result()


def save_safetensors(model, loss):
    from safetensors import numpy, torch

    torch.save_file(model.state_dict(), "last.pt")
    model.load_state_dict(torch.load_file("last.pt"))
    numpy.save_file({"weight": weights(model)}, "table.npy")


def to_hdf5(model, loss):
    import h5py

    with h5py.File("last.pt", "w") as file:
        file["weight"] = weights(model)


def to_tensorboard(model, loss):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("old") as writer:
        writer.add_scalar("loss", loss, 0)


WRITERS = {
    "torch.save": lambda model, loss: torch.save(model.state_dict(), "last.pt"),
    "through a link": lambda model, loss: Path("latest").write_text("made up"),
    "np.save": lambda model, loss: np.save("table.npy", weights(model)),
    "np.savetxt": lambda model, loss: np.savetxt("loss.log", weights(model)),
    "np.savez": lambda model, loss: np.savez("table.npz", weights(model)),
    "tofile": lambda model, loss: weights(model).tofile("last.pt"),
    "to_csv": lambda model, loss: pd.Series([loss.item()]).to_csv("loss.log", mode="a"),
    "imported by name": lambda model, loss: os.path.exists("last.pt") and remove("last.pt"),
    "FileIO": lambda model, loss: io.FileIO("last.pt", "w").close(),
    "temporary": lambda model, loss: tempfile.NamedTemporaryFile().close(),
    "pickle": lambda model, loss: Path("last.pt").write_bytes(pickle.dumps(model.state_dict())),
    "truncate": lambda model, loss: os.truncate("last.pt", 3),
    "touch and chmod": lambda model, loss: (Path("last.pt").touch(), os.chmod("last.pt", 0)),
    "move": lambda model, loss: Path("old").exists() and shutil.move("old", "older"),
    "copytree": lambda model, loss: shutil.copytree("old", "new", dirs_exist_ok=True),
    "basicConfig": lambda model, loss: logging.basicConfig(filename="loss.log", force=True),
    **{
        writer.__name__: writer
        for writer in (append, save_atomically, rotate, to_sqlite, to_memmap, to_archives)
    },
    "in_a_thread": in_a_thread,
    "distributed": save_distributed,
    "safetensors": save_safetensors,
    "h5py": to_hdf5,
    "tensorboard": to_tensorboard,
    "pyarrow": lambda model, loss: pd.DataFrame({"loss": [loss.item()]}).to_parquet("last.pt"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_step_that_writes(name):
    if name in ("safetensors", "h5py", "tensorboard", "pyarrow"):
        pytest.importorskip(name)
    assert_sized(WRITERS[name])


@pytest.mark.parametrize("name", ["torch.save", "save_atomically", "distributed", "np.save"])
def test_on_a_card_and_under_measure(name):
    assert_sized(WRITERS[name], device="T4")
    assert len(size(WRITERS[name], nbsize.measure))


def test_a_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    assert_sized(lambda model, loss: (tokenizer.save("last.pt"), tokenizer.model.save("old")))


def test_pyarrows_threads_still_write_afterwards(tmp_path_factory):
    pytest.importorskip("pyarrow")
    folder, table = tmp_path_factory.mktemp("tables"), pd.DataFrame({"epoch": [1], "loss": [0.5]})
    table.to_parquet(folder / "one.parquet")

    def log(model, loss):
        pd.read_parquet(folder / "one.parquet").to_parquet("old", partition_cols=["epoch"])

    assert_sized(log)
    table.to_parquet(folder / "parts", partition_cols=["epoch"])
    assert os.listdir(folder / "parts") == ["epoch=1"]


@pytest.mark.slow
def test_save_pretrained(run_folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("old")
    expect_from_now(run_folder)

    def step(model, x):
        model.save_pretrained("old")
        return model(x, labels=x).loss

    frame = nbsize.frame(model, torch.ones(1, 4, dtype=torch.long), step=step)
    assert frame["grad_bytes"].sum() == 4 * model.num_parameters()


def test_nothing_is_left_in_the_temporary_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    assert_sized(save_atomically)
    assert os.listdir(tempfile.tempdir) == []


def test_a_forward_that_writes_and_then_fails():
    class Dumps(nn.Linear):
        def forward(self, x):
            torch.save(x, "last.pt")
            raise KeyError("late")

    with pytest.raises(nbsize.TraceError, match="late"):
        nbsize.frame(Dumps(2, 2), torch.rand(1, 2))


LOG = None


class Logs(nn.Linear):
    def forward(self, x):
        LOG.write("made up\n")
        LOG.flush()
        return super().forward(x)


def test_files_that_are_open_already(run_folder, monkeypatch):
    with (
        open("loss.log", "a") as log,
        open("table.npy", "r+b") as table,
        mmap.mmap(table.fileno(), 0) as mapped,
        closing(sqlite3.connect("runs.db", check_same_thread=False)) as database,
        zipfile.ZipFile("samples.zip", "w") as archive,
        shelve.Shelf(dbm.dumb.open("shelf")) as shelf,
        tempfile.NamedTemporaryFile(dir=".") as temporary,
    ):
        rows, named_rows, write = csv.writer(log), csv.DictWriter(log, ["loss"]), log.write
        cursor, descriptor = database.cursor(), log.fileno()
        monkeypatch.setattr(sys.modules[__name__], "LOG", log)

        def write_to_all(model, loss):
            json.dump(loss.item(), log)
            rows.writerow([1])
            named_rows.writerow({"loss": 1})
            write("made up")
            os.write(descriptor, b"made up")
            mapped[:2] = b"no"
            with database:
                cursor.execute("insert into losses values (1)")
            pd.DataFrame({"loss": [1]}).to_sql("losses", database, if_exists="append")
            archive.writestr("sample", "made up")
            shelf["loss"] = 1
            temporary.write(b"made up")
            temporary.close()

        before = everything_in(Path.cwd())
        size(lambda model, loss: temporary.closed or write_to_all(model, loss))
        nbsize.frame(Logs(2, 2))
        for file in (log, temporary):
            file.flush()
        assert everything_in(Path.cwd()) == before
        assert (archive.namelist(), list(shelf), database.in_transaction) == ([], [], False)
    expect_from_now(run_folder)


def test_an_hdf5_file_that_is_open_already(run_folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File("losses.h5", "w") as file:
        losses = file.create_dataset("losses", data=[0.25])
        assert_sized(lambda model, loss: losses.__setitem__(0, loss.item()))
        assert losses[0] == 0.25
    expect_from_now(run_folder)


def test_a_tensorboard_writer_that_is_open_already(run_folder):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board", max_queue=1) as writer:

        def log(model, loss):
            writer.add_scalar("made-up", loss, 1)
            writer.add_histogram("made-up too", model.weight, 1)
            writer.flush()

        assert_sized(log)
        writer.add_scalar("real", 0.25, 1)
    (events,) = (path.read_bytes() for path in Path("board").iterdir())
    assert (b"real" in events, b"made-up" in events) == (True, False)
    expect_from_now(run_folder)


def test_lightnings_csv_logger(run_folder):
    logger = pytest.importorskip("lightning.pytorch.loggers").CSVLogger(".")
    logger.log_metrics({"loss": 0.25}, step=0)
    logger.save()
    expect_from_now(run_folder)
    assert_sized(lambda model, loss: (logger.log_metrics({"new": loss.item()}, 1), logger.save()))


def test_a_log_handler():
    logger, handler = logging.getLogger("a training run"), logging.FileHandler("loss.log")
    logger.addHandler(handler)
    with closing(handler):
        assert_sized(lambda model, loss: logger.error("loss %f", loss.item()))
    logger.removeHandler(handler)


def test_standard_output_that_goes_to_a_log():
    with open("loss.log", "a") as log, redirect_stdout(log):
        assert_sized(lambda model, loss: print(loss.item()))


def test_the_finaliser_of_the_users_garbage_still_writes():
    class Journal:
        def __del__(self):
            Path("journal").write_text("real")

    garbage = Journal()
    garbage.itself = garbage
    gc.collect()
    del garbage
    assert_sized(lambda model, loss: gc.collect())
    gc.collect()
    assert Path("journal").read_text() == "real"
    os.remove("journal")


def test_a_pool_of_threads_writes_nothing_and_still_works_afterwards(run_folder):
    with ThreadPoolExecutor(1) as pool:
        assert_sized(lambda model, _: pool.submit(torch.save, model.weight, "last.pt").result())
        pool.submit(Path("real").touch).result()
    new = everything_in(Path.cwd()).keys() - run_folder.keys()
    assert new == {Path.cwd() / "real"}
    os.remove("real")


def test_a_module_that_is_first_imported_by_the_step_keeps_a_real_file(run_folder, monkeypatch):
    Path("late_log.py").write_text("from os import remove\nFILE = open('late.log', 'w')\n")
    monkeypatch.syspath_prepend(Path.cwd())

    def log(model, loss):
        import late_log

        late_log.FILE.write("made up")

    assert_sized(log)
    module = sys.modules.pop("late_log")
    with module.FILE as file:
        file.write("real")
    assert (Path("late.log").read_text(), module.remove) == ("real", os.remove)
    expect_from_now(run_folder)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda *_: subprocess.run(["rm", "last.pt"]), "run the program rm"),
        (lambda *_: os.system("rm last.pt"), "run the program rm"),
        (lambda *_: sys.exit(), "end this process"),
        (lambda *_: os.chdir("old"), "working folder"),
        (lambda *_: os.unlink("last.pt", dir_fd=os.open(".", os.O_RDONLY)), "descriptor"),
        pytest.param(lambda *_: _io.FileIO("last.pt", "w"), "native code", marks=needs_landlock),
    ],
)
def test_what_cannot_be_contained_is_refused_with_its_line(after, words):
    with pytest.raises(nbsize.TraceError, match=words) as raised:
        size(after)
    assert f"test_files.py:{after.__code__.co_firstlineno} (`" in str(raised.value)


@needs_landlock
def test_native_code_that_nobody_has_heard_of():
    def delete(model, loss):
        assert ctypes.CDLL(None).unlink(b"last.pt") == -1

    assert_sized(delete)


def test_a_refusal_that_the_step_catches_is_no_yes():
    def notify(model, loss):
        try:  # noqa: SIM105
            subprocess.run(["rm", "last.pt"])
        except Exception:
            pass

    frame = size(notify)
    assert "would run the program rm" in frame.attrs["nbsize"]["assumptions"]
    assert not frame.size_report.fits("1GiB")


NAMES = ["a", "b", "old", "old/a", "old/deep", "old/deep/step-1.pt", "a/b", "latest", "last.pt"]
ACTIONS = [
    lambda path, other: Path(path).write_text(other),
    lambda path, other: Path(path).read_bytes(),
    lambda path, other: open(path, "a").close(),
    lambda path, other: open(path, "x").close(),
    lambda path, other: os.mkdir(path),
    lambda path, other: os.path.lexists(path) and os.remove(path),
    lambda path, other: os.path.lexists(path) and os.rmdir(path),
    lambda path, other: os.replace(path, other),
    lambda path, other: os.symlink(other, path),
    lambda path, other: shutil.copyfile(path, other),
    lambda path, other: os.path.lexists(path) and shutil.rmtree(path),
    lambda path, other: sorted(os.listdir(path)),
    lambda path, other: sorted((top, sorted(files)) for top, _, files in os.walk(".")),
]


@pytest.mark.parametrize("seed", range(60))
def test_the_overlay_acts_as_the_real_file_system_does(seed, tmp_path_factory, monkeypatch):
    def act():
        draws, outcomes = random.Random(seed), []
        for _ in range(40):
            action, names = draws.randrange(len(ACTIONS)), draws.sample(NAMES, 2)
            try:
                outcomes.append((action, names, ACTIONS[action](*names)))
            except OSError:
                outcomes.append((action, names, "failed"))
        return outcomes

    guarded = run_guarded(act, assume=print)
    copy = tmp_path_factory.mktemp("real") / "copy"
    monkeypatch.chdir(shutil.copytree(".", copy, symlinks=True))
    assert guarded == act()


def test_torchs_native_zip_writer(tmp_path):
    path = tmp_path / "archive.zip"

    def write():
        torch._C.PyTorchFileWriter(str(path)).write_end_of_file()
        return path.exists()

    assert run_guarded(write, assume=print)
    assert not path.exists()
