"""The seccomp filter of the sandbox: it closes the ways around limits that namespaces and rlimits leave open."""

import errno
import struct

# The system calls that are refused, with their numbers on x86-64 and on 64-bit ARM.
_REFUSED = {
    "fork": (57, None),  # Each further process would have the memory limit to itself.
    "vfork": (58, None),
    "unshare": (272, 97),  # In a namespace of its own, it could mount more memory.
    "memfd_create": (319, 279),  # These hold memory outside the address space.
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "socket": (41, 198),  # Some families, such as vsock, ignore network namespaces.
    "io_uring_setup": (425, 425),  # It can open sockets.
    "add_key": (248, 217),  # The user's keyring is inherited.
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

# For each machine: its column in the table above, its audit code, and the number of `clone`.
MACHINES = {"x86_64": (0, 0xC000003E, 56), "aarch64": (1, 0xC00000B7, 220)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_CLONE3, _CLONE_THREAD, _X32_CALLS = 435, 0x10000, 0x40000000


def seccomp_filter(machine: str) -> bytes:
    """Return the filter as a classic BPF program, in which each test is followed by the verdict that it may skip."""
    column, audit_code, clone = MACHINES[machine]
    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, audit_code), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), refuse]
    # Threads are allowed. A filter cannot read the flags of clone3, and on this error the C library uses clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    program += [(_IF_EQUAL, 0, 3, clone), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), refuse]
    program += [(_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
