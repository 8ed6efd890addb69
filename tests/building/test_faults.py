"""Real processes, killed, interrupted, racing, or short of room."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
from drawing import contents, picture, save, write_photos

import calibprep as cp
from calibprep.recipes.canvas import Steps

SMALL = cp.Recipe(width=16, height=16)

# Kills itself just before its Nth change to the file system.
DYING = """
import os, sys
import calibprep as cp
from calibprep.system import linux
build, recipe, steps = cp.build, cp.Recipe(width=16, height=16), int(sys.argv[2])
if sys.argv[3] == "two renames":
    linux.exchange = lambda *folders: False
def count(event, arguments):
    global steps
    is_write = event == "open" and "calibprep-work" in str(arguments[0])
    if is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        if (steps := steps - 1) < 0:
            os.kill(os.getpid(), 9)
sys.dont_write_bytecode = True
sys.addaudithook(count)
build(sys.argv[1], "out/set", recipe, count=2, seed=1, force=True, workers=1)
"""

# The real command, which waits for a line of input after its first image.
PAUSING = """
import signal, sys
from calibprep.cli import main
from calibprep.sets.writing import SetWriter
signal.signal(signal.SIGINT, signal.default_int_handler)
keep = SetWriter.keep
def pause(self, *arguments):
    SetWriter.keep = keep
    print("paused", flush=True)
    sys.stdin.readline()
    return keep(self, *arguments)
SetWriter.keep = pause
main()
"""


@pytest.fixture
def old(photos):
    cp.build(photos, "out/set", SMALL, count=2)
    return contents("out/set")


def paused_build(source):
    command = [sys.executable, "-c", PAUSING, "build", source, "-o", "out/set"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(
        [*command, "--size=16", "--force", "--workers=1"], text=True, **pipes
    )
    assert process.stdout.readline() == "paused\n"
    return process


@pytest.mark.slow
@pytest.mark.parametrize("way", ["exchange", "two renames"])
@pytest.mark.posix
def test_kill_at_every_step_leaves_a_whole_set(photos, old, way):
    cp.build(photos, "new", SMALL, count=2, seed=1)
    outcomes = []
    for steps in range(100):
        status = subprocess.run([sys.executable, "-c", DYING, photos, str(steps), way]).returncode
        if way == "two renames" and not Path("out/set").exists():  # the next run puts it back
            with pytest.raises(cp.CalibprepError, match="already holds a set"):
                cp.build(photos, "out/set", SMALL)
        outcomes.append([old, contents("new")].index(contents("out/set")))
        cp.build(photos, "out/set", SMALL, count=2, force=True)
        assert os.listdir("out") == ["set"]
        if status != -signal.SIGKILL:
            break
    assert status == 0 and outcomes == sorted(outcomes)
    assert outcomes.count(0) > 4 and outcomes.count(1) > 4


@pytest.mark.posix
def test_ctrl_c_keeps_the_old_set_and_clears_up(photos, old):
    process = paused_build(photos)
    process.send_signal(signal.SIGINT)
    # Python does not see a signal that comes just before a read until that read has ended.
    assert process.communicate("\n")[1] == "Stopped.\n" and process.returncode == 130
    assert contents("out/set") == old and os.listdir("out") == ["set"]


def test_the_second_of_two_builds_is_turned_away(photos, old, cli):
    process = paused_build(photos)
    assert "another build" in cli("build", photos, "-o out/set --size 8 --force", status=1).err
    assert contents("out/set") == old
    process.communicate("\n")
    assert process.returncode == 0 and len(cp.BatchStream("out/set")) == 12


def test_a_source_that_vanishes_does_not_replace_the_set(old):
    process = paused_build(write_photos("in", 40))
    shutil.rmtree("in")
    assert "the source has gone away" in process.communicate("\n")[1]
    assert process.returncode == 1 and contents("out/set") == old


def test_a_file_added_during_the_build_is_not_deleted(photos, old):
    process = paused_build(photos)
    Path("out/set/model.cache").write_text("hours of work")
    assert "model.cache" in process.communicate("\n")[1]
    assert contents("out/set") == {**old, "model.cache": b"hours of work"}


@pytest.mark.parametrize("size", [300, 8], ids=["in a data file", "in the manifest"])
@pytest.mark.posix
def test_a_failing_write_keeps_the_old_set(photos, old, size):
    import resource

    command = [sys.executable, "-B", "-m", "calibprep", "build", photos, "-o", "out/set", "--force"]
    done = subprocess.run(
        [*command, f"--size={size}"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stderr.startswith("error: out/set: cannot be written")
    assert contents("out/set") == old and os.listdir("out") == ["set"]


def test_free_space_is_checked_before_writing(photos, cli):
    Path("in").mkdir()
    for number in range(shutil.disk_usage(".").free // 3_000_000_000 + 50):
        Path(f"in/{number}.jpg").touch()
    outcome = cli("build in -o set --size 16384 --scale 1 --format npy --count all", status=1)
    assert "MB are free" in outcome.err


def sparse(path, size, head=b""):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(size)


@pytest.mark.parametrize(
    ("name", "size"),
    [("a.json", 5 << 30), ("a.txt", 300 << 20), ("a.yaml", 2 << 20), ("a.jpg", 600 << 20)],
)
def test_files_past_a_limit_are_refused(name, size):
    sparse(name, size)
    with pytest.raises(cp.CalibprepError, match="over the limit"):
        cp.build(name, "set", SMALL)


def test_an_archive_member_past_the_limit_is_skipped(photos):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(photos / "000.jpg", "good.jpg")
        with archive.open("bomb.png", "w") as member:
            for _ in range(513):
                member.write(bytes(1 << 20))
    assert [problem.code for problem in cp.build("a.zip", "set", SMALL).skipped] == ["too-large"]


def test_large_photos_share_a_memory_budget(monkeypatch):
    from calibprep.sampling import loading

    for seed in range(12):
        save(picture(seed, 1000, 1000), f"in/{seed}.jpg")
    running, most, fit = [], [], Steps.fit_picture

    def counted(*arguments):
        running.append(1)
        most.append(len(running))
        fitted = fit(*arguments)
        running.pop()
        return fitted

    monkeypatch.setattr(Steps, "fit_picture", counted)
    monkeypatch.setattr(loading, "PIXEL_BUDGET", 45_000_000)
    assert cp.build("in", "set", cp.Recipe(width=900, height=900), workers=12).count == 12
    assert max(most) <= 2


@pytest.mark.parametrize("gone", ["a", "b"])
def test_one_of_several_sources_vanishes(gone):
    sources = [write_photos(name, 30, first_seed=seed) for name, seed in (("a", 0), ("b", 50))]
    with pytest.raises(cp.CalibprepError, match="has gone away"):
        cp.build(
            sources,
            "set",
            SMALL,
            workers=1,
            progress=lambda done, _: done == 12 and shutil.rmtree(gone),
        )


# The real command with forked workers, which say who they are and then wait at one image.
FORKED = """
import os, time
from calibprep.cli import main
from calibprep.sets.writing import SetWriter
put = SetWriter.put
def slow(self, slot, sample):
    if slot == 40:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(float(os.environ["SECONDS"]))
    return put(self, slot, sample)
SetWriter.put = slow
main()
"""


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_photos(tmp_path_factory.mktemp("many") / "in", 80)
    (folder / "005.jpg").write_bytes(b"\xff\xd8 broken")
    shutil.copy(folder / "007.jpg", folder / "copy.jpg")
    return folder


def forked_build(source, seconds, *options):
    command = [
        sys.executable,
        "-c",
        FORKED,
        "build",
        source,
        "-o",
        "out/set",
        "--force",
        "--size=16",
    ]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    settings = {**os.environ, "SECONDS": str(seconds)}
    process = subprocess.Popen(
        [*command, "--workers=2", *options], env=settings, text=True, **pipes
    )
    worker = int(process.stdout.readline())
    assert worker != process.pid
    return process, worker


@pytest.mark.posix
@pytest.mark.parametrize(
    "options", [{}, {"format": "npy", "batch_size": 7}, {"target": "modelopt"}]
)
def test_processes_write_the_bytes_that_one_thread_writes(many, options):
    names = {"format": "--format", "batch_size": "--batch-size", "target": "--for"}
    flags = [f"{names[key]}={value}" for key, value in options.items()]
    process, _ = forked_build(many, 0, "--scale=1", *flags)
    process.communicate()
    cp.build(many, "alone", cp.Recipe(width=16, height=16, scale=1), workers=1, **options)
    assert process.returncode == 0 and contents("out/set") == contents("alone")


@pytest.mark.posix
def test_a_worker_that_dies_is_a_clear_error(many, old):
    process, worker = forked_build(many, 100)
    os.kill(worker, signal.SIGKILL)
    assert process.communicate()[1].startswith("error: a worker process was killed")
    assert process.returncode == 1 and contents("out/set") == old and os.listdir("out") == ["set"]


@pytest.mark.posix
def test_no_worker_outlives_a_killed_parent(many, old):
    process, _ = forked_build(many, 1000)
    process.kill()
    process.communicate(timeout=100)  # the pipes stay open for as long as any worker lives
    assert contents("out/set") == old and cp.build(many, "out/set", SMALL, force=True).count == 79


def test_the_library_starts_no_process(many, monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    assert cp.build(many, "set", SMALL, workers=2).count == 79


@pytest.mark.posix
def test_a_replaced_folder_keeps_its_mode_and_group(photos):
    Path("set").mkdir(0o750)
    if os.geteuid() == 0:
        os.chown("set", 1234, 5678)
    before = os.stat("set")
    for _ in range(2):
        cp.build(photos, "set", SMALL, force=True)
        after = os.stat("set")
        assert (after.st_mode, after.st_uid, after.st_gid) == (
            before.st_mode,
            before.st_uid,
            before.st_gid,
        )


@pytest.mark.posix
@pytest.mark.parametrize("link", ["file", "folder"])
def test_force_never_destroys_what_a_sources_links_lead_to(photos, old, link):
    Path("in").mkdir()
    Path("in/a.ppm" if link == "file" else "in/a").symlink_to(
        "../out/set/000000.ppm" if link == "file" else "../out/set"
    )
    with pytest.raises(cp.CalibprepError):
        cp.build("in", "out/set", SMALL, force=True)
    assert contents("out/set") == old


def test_debris_that_cannot_be_deleted_blocks_nothing(photos, old, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *arguments, **options: None)
        for count in (3, 4):
            with pytest.warns(cp.CalibprepWarning, match="cannot be deleted"):
                assert cp.build(photos, "out/set", SMALL, count=count, force=True).count == count
    cp.build(photos, "out/set", SMALL, force=True)
    assert os.listdir("out") == ["set"]


def test_what_a_killed_relist_leaves_does_not_stop_force(photos, old):
    dying = "import os; from calibprep.cli import main; os.replace = lambda *a: os._exit(9); main()"
    assert subprocess.run([sys.executable, "-c", dying, "relist", "out/set"]).returncode == 9
    assert len(contents("out/set")) == len(old) + 1
    cp.build(photos, "out/set", SMALL, count=2, force=True)
    assert contents("out/set") == old


@pytest.mark.parametrize("kind", [OSError, FileNotFoundError, ValueError])
def test_a_callbacks_exception_is_not_blamed_on_anything_else(photos, old, kind):
    def progress(done, total):
        raise kind("the user's own")

    calls = [
        lambda: cp.build(photos, "other", SMALL, progress=progress),
        lambda: cp.convert("out/set", "other", format="png", progress=progress),
        lambda: cp.validate("out/set", progress=progress),
        lambda: cp.BatchStream.from_images(photos, SMALL, progress=progress),
    ]
    for call in calls:
        with pytest.raises(kind, match="the user's own"):
            call()
    assert os.listdir() == ["out"]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 0), ("2>&-", 0), (">/dev/full", 1), ("2>/dev/full", 0)]
)
def test_closed_or_full_output_is_no_traceback(many, redirection, status):
    command = [
        sys.executable,
        "-m",
        "calibprep",
        "build",
        many,
        "-o",
        "set",
        "--size=8",
        "--count=70",
    ]
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True)
    assert done.returncode == status and b"Traceback" not in done.stderr and cp.validate("set").ok


@pytest.mark.posix
def test_a_deleted_working_folder(photos, tmp_path, monkeypatch, cli):
    Path("gone").mkdir()
    monkeypatch.chdir("gone")
    os.rmdir(tmp_path / "gone")
    assert "no longer exists" in cli("build", photos, "-o set --size 8", status=2).err
    cli("build", photos, "--size 8 -o", tmp_path / "set")
    cli("validate", tmp_path / "set")


@pytest.mark.posix
@pytest.mark.parametrize(
    "command", ["build in -o set --size 8", "validate in", "convert in -o set"]
)
def test_an_unreadable_folder_is_named_as_that(cli, monkeypatch, command):
    write_photos("in", 2)
    listing = os.scandir

    def refusing(path):  # root may read everything, so the refusal is a stand-in
        if Path(str(path)).name == "in":
            raise PermissionError(13, "Permission denied", path)
        return listing(path)

    monkeypatch.setattr(os, "scandir", refusing)
    outcome = cli(command, status=1)
    assert "Permission denied" in outcome.out + outcome.err


# The real command, which gets Ctrl-C in the middle of a fork, as do all its workers.
INTERRUPTED_AT_A_FORK = """
import os, signal, sys
from calibprep.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(**{os.environ["MOMENT"]: lambda: os.killpg(0, signal.SIGINT)})
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("moment", ["before", "after_in_parent", "after_in_child"])
def test_ctrl_c_while_the_workers_are_forked(many, old, moment):
    words = ["build", many, "-o", "out/set", "--force", "--size=16", "--workers=2"]
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_AT_A_FORK, *words],
        env={**os.environ, "MOMENT": moment},
        start_new_session=True,  # so that its group holds nothing else
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stderr) == (130, "Stopped.\n")
    assert contents("out/set") == old and os.listdir("out") == ["set"]


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_thread_that_cannot_start_is_no_traceback(photos, old, cli, monkeypatch, allowed):
    started, start = [], threading.Thread.start

    def refusing(thread):  # a stand-in for the system's limit
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", refusing)
    monkeypatch.setattr(Steps, "fit_picture", lambda *_: time.sleep(0.05))  # so that one is too few
    outcome = cli("build", photos, "-o out/set --force --size 8 --workers 4", status=1)
    assert "Lower --workers" in outcome.err and contents("out/set") == old


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_that_were_not_cleaned_up_do_not_hold_the_exit():
    program = "from calibprep.system.forking import forked_results as f\n"
    program += "left_open = f([int], 2, 1)\nprint(*left_open.__enter__())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"0\n")
