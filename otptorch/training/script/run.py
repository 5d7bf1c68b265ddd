"""Running a script in this process as `python script.py` would in a new one."""

import builtins
import importlib.machinery
import runpy
import sys
from pathlib import Path
from types import ModuleType

from otptorch.runtime.mirror import shipped
from otptorch.training.workloads import Script


def run_script(script: Script) -> None:
    """Give the script the `sys.argv`, `sys.path` and `__main__` that Python would, and run it."""
    # A real __main__ that stays in place: pickle, multiprocessing and atexit handlers all look for it.
    main = ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main).update(__builtins__=builtins, __annotations__={})
    path = shipped(script.target).absolute()
    # On a host that has only a copy of the script, the path that the user gave would lead nowhere.
    is_moved = script.kind == "file" and path != Path(script.target).absolute()
    sys.argv = [str(path) if is_moved else script.target, *script.args]
    flags = ["-m"] if script.kind == "module" else []
    sys.orig_argv = [sys.executable, *flags, *sys.argv]
    # Python itself calls this for `-m`. The public functions run the code in a temporary module.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if script.kind == "module":
        sys.path[0] = str(Path.cwd())
        run_module(script.target)
    elif path.is_dir() or path.suffix in (".zip", ".pyz"):
        sys.path[0] = str(path)
        run_module("__main__", alter_argv=False)
    else:
        sys.path[0] = str(path.resolve().parent)
        main.__file__ = str(path)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(path))
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
