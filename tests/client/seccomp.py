"""Has the kernel refuse a system call of a process, or ask the test about each one."""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
import threading
from multiprocessing.reduction import DupFd

NUMBERS = {
    "x86_64": {"seccomp": 317, "process_vm_readv": 310, "memfd_create": 319},
    "aarch64": {"seccomp": 277, "process_vm_readv": 270, "memfd_create": 279},
}[platform.machine()]

_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_QUESTION, _ANSWER = struct.Struct("=QI20xQ40x"), struct.Struct("=QqiI")

libc = ctypes.CDLL(None, use_errno=True)


def refuse(call):
    """In a process: for this thread, and those that it starts later."""
    _install(call, _FAIL | errno.EPERM, 0)


@contextlib.contextmanager
def supervised(process, call, allow):
    """`allow(thread, first_argument)` decides each such call of `process`, which waits for it meanwhile."""
    listener, (ended, end) = process.call(_listen_for, call).detach(), os.pipe()

    def answer():
        poll = select.poll()
        for each in (listener, ended):
            poll.register(each, select.POLLIN)
        while poll.poll() == [(listener, select.POLLIN)]:
            with contextlib.suppress(FileNotFoundError):  # the caller was interrupted
                number, *call = _QUESTION.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_QUESTION.size)))
                verdict = (0, _CONTINUE) if allow(*call) else (-errno.EPERM, 0)
                fcntl.ioctl(listener, _SEND, _ANSWER.pack(number, 0, *verdict))

    thread = threading.Thread(target=answer)
    thread.start()
    try:
        yield
    finally:
        os.close(end)
        thread.join()
        os.close(ended)
        os.close(listener)


def _listen_for(call):
    return DupFd(_install(call, _ASK, _NEW_LISTENER))


def _install(call, action, flags):
    program = [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 1, NUMBERS[call]), (_RETURN, 0, 0, action)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    assert libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    result = libc.syscall(NUMBERS["seccomp"], _SET_FILTER, flags, described)
    assert result >= 0, os.strerror(ctypes.get_errno())
    return result
