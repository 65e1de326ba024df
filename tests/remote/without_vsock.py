"""Run a program that may open no vsock socket. adbd listens there too, and a network namespace may not contain it."""

import ctypes
import errno
import os
import socket
import sys

ALLOW, FAIL_WITH, EQUALS = 0x7FFF0000, 0x00050000, 4


class Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("operator", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
family_is_vsock = ctypes.byref(Comparison(0, EQUALS, socket.AF_VSOCK, 0))
call = seccomp.seccomp_syscall_resolve_name(b"socket")
refused = seccomp.seccomp_rule_add_array(rules, FAIL_WITH | errno.EAFNOSUPPORT, call, 1, family_is_vsock)
if refused or seccomp.seccomp_load(rules):
    sys.exit("Could not block vsock, so the program was not started.")
os.execv(sys.argv[1], sys.argv[1:])
