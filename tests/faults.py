"""Kills and full disks, in forked processes, at points that need no knowledge of the code."""

import errno
import os
import resource
import signal
import sys
import traceback
import warnings

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}


def start(work):
    """Run `work` in a copy of this process, and return its id."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if child := os.fork():
            return child
    status = 70
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(300)
        work()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def forked(work):
    return wait(start(work))


def on_changes(call):
    """From now on, call `call` with the kind of each change to the disk, just before it."""

    def hook(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in _CHANGES) and arguments[0] != os.devnull:
            call(event, arguments[0])

    sys.addaudithook(hook)


def at_step(step, fault):
    seen = iter(range(sys.maxsize))
    on_changes(lambda *_: next(seen) == step and fault())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def limit_file_size(size):
    """Writes past `size` then fail in every library, as they do on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
