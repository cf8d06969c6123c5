"""Compiles, into a wheel, each module that has a .pxd beside it. Without a compiler, none is.

An editable install is never compiled, since a binary would hide later edits to its source.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

DIRECTIVES = {
    "language_level": 3,
    "binding": False,
    # The .pxd files give the types, and the annotations are for mypy. Cython 3.3.0 half reads them
    # all the same, so a .pxd must declare each argument that is annotated with a compiled class.
    "annotation_typing": False,
    # With this, and the checks of bounds that are on by default, a mistake raises as in Python.
    "nonecheck": True,
}


def compile_modules(root: Path, scratch: Path) -> list[Path]:
    """Returns the binaries, which are in `scratch / "lib"`."""
    import numpy
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    declared = (path.with_suffix(".py") for path in sorted(root.glob("asynctrt/**/*.pxd")))
    modules = [
        Extension(
            ".".join(path.relative_to(root).with_suffix("").parts),
            [os.path.relpath(path)],
            include_dirs=[numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=["-g0"] * (os.name == "posix"),
        )
        for path in declared
        if path.exists()
    ]
    modules = cythonize(
        modules, build_dir=str(scratch), include_path=[str(root)], compiler_directives=DIRECTIVES
    )
    command: Any = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
    command.build_lib, command.build_temp = str(scratch / "lib"), str(scratch / "objects")
    command.parallel = True
    command.ensure_finalized()
    command.run()
    return list(map(Path, command.get_outputs()))


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        from setuptools.errors import BaseError, CCompilerError

        self._scratch = Path(tempfile.mkdtemp())
        try:
            built = [] if version == "editable" else compile_modules(Path(self.root), self._scratch)
        except (BaseError, CCompilerError) as error:
            self.app.display_warning(f"asynctrt will run as plain Python, because: {error}")
            return
        for path in built:
            build_data["force_include"][str(path)] = str(path.relative_to(self._scratch / "lib"))
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
