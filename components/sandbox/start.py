"""The first code in a sandbox: it sets the limits and runs the program. It cannot import Pawl."""

import builtins
import marshal
import os
import resource
import signal
import sys


def start(job_descriptor: int, ready_descriptor: int) -> None:
    with os.fdopen(job_descriptor, "rb") as file:
        limits, packages, modules, source = marshal.load(file)
    for name, wanted in limits.items():
        kind = getattr(resource, name)
        _, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling),) * 2)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Too much output ends it, even if it catches every exception.
    sys.path += packages
    sys.argv = ["program"]
    for name, code in modules:
        module = sys.modules[name] = type(sys)(name)
        exec(code, vars(module))
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # These come from `site`, which is not loaded.
    os.write(ready_descriptor, b".")
    os.close(ready_descriptor)
    try:
        exec(compile(source, "program", "exec"), vars(main))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache["program"] = (len(source), None, source.splitlines(keepends=True), "program")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    start(*map(int, sys.argv[1:]))
