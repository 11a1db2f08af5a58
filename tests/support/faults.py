"""Real kills, and what a folder holds afterwards."""

import itertools
import os
import signal
import sys

MOVES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
STEPS = ("pwrite", "open", "os.truncate", *MOVES)


def contents(folder, hidden=True):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if hidden or not name.startswith(".")}


def interrupted(work, folder, step, counted=STEPS, signal_number=signal.SIGKILL):
    """Runs `work` in a child that gets the signal at that step of its work in `folder`. Returns its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    steps, pwrite = itertools.count(), os.pwrite

    def watch(event, args):
        ours = event in counted and (event != "open" or str(args[0]).startswith(str(folder)))
        if ours and next(steps) == step:
            os.kill(os.getpid(), signal_number)

    def torn_write(descriptor, data, offset):
        pwrite(descriptor, data[:4096], offset)
        watch("pwrite", ())
        return pwrite(descriptor, data, offset)

    code = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(120)
        os.pwrite = torn_write
        sys.addaudithook(watch)
        work()
        code = 0
    except SystemExit as stop:
        code = stop.code
    finally:
        os._exit(code)


def once_after(monkeypatch, owner, name, action):
    """Runs `action` when that function has next returned."""
    real = getattr(owner, name)

    def watched(*args, **options):
        monkeypatch.setattr(owner, name, real)
        result = real(*args, **options)
        action()
        return result

    monkeypatch.setattr(owner, name, watched)


def flip_a_bit(path, offset):
    """In place, and with the file's time kept, as a failing disk would."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(offset)
        file.write(flipped)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
