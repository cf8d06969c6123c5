"""`asynctrt doctor`."""

import os
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated, Any, NamedTuple

import typer

from asynctrt.admission.state import IS_COMPILED
from asynctrt.backends.tensorrt.library import Library, load_library
from asynctrt.cli import flags
from asynctrt.cli.output import FAILED, explaining_failure, show
from asynctrt.cli.self_test.processes import default_jobs, run_checks
from asynctrt.cli.self_test.report import Report, choose_device
from asynctrt.cuda import inventory
from asynctrt.errors import DeviceError, pip_install
from asynctrt.options import Options, checks
from asynctrt.planning import tables

_OLDEST_GPU = (7, 5)
_TIMEOUT = 180


class Finding(NamedTuple):
    subject: str
    status: str  # "ok", "warning" or "failed".
    found: str
    fix: str | None = None


def command(
    as_json: flags.AsJson = False,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also run small exact models, which takes a while.")
    ] = False,
    device: Annotated[
        str | None, flags.checked_flag(checks.devices, "auto, cpu, cuda or cuda:N.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="How many checks run at once. By default, up to 4.")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(min=1, max=86_400, help=f"Seconds for each check. By default, {_TIMEOUT}."),
    ] = None,
) -> None:
    """Check the driver, the GPUs, cuda-python and TensorRT, and say how to fix a mismatch.

    It fails if there is no usable GPU, although the CPU still works then.

    --self-test checks batching, graphs, profiles, buckets, cancellation, GPU inputs, sequences and
    overlapped convolutions, and downloads nothing. Each check has its own process, so a crash or a
    hang is reported and the others still run. Use --jobs 1 on a small GPU, and --device cpu for the
    checks that need none.
    """
    if not self_test and (device or jobs or timeout):
        raise typer.BadParameter("--device, --jobs and --timeout go with --self-test")
    with explaining_failure(as_json):
        findings = list(examine())
        passed = device == "cpu" or all(finding.status != "failed" for finding in findings)
        fields: dict[str, Any] = {"checks": [finding._asdict() for finding in findings]}
        lines = _table(findings)
        if self_test:
            report = _self_test(device or "auto", jobs or default_jobs(), timeout or _TIMEOUT)
            passed = passed and report.passed
            fields["self_test"] = report.fields()
            lines += ["", *report.lines()]
        show(as_json, {"passed": passed, **fields}, "\n".join(lines))
    if not passed:
        raise typer.Exit(FAILED)


def _table(findings: list[Finding]) -> list[str]:
    rows = []
    for subject, status, found, fix in findings:
        rows.append((status.upper() if status == "failed" else status, subject, found))
        rows += [("", "", f"Fix: {fix}")] if fix else []
    return tables.table(rows)


def _self_test(wanted: str, jobs: int, timeout: int) -> Report:
    device, why_no_gpu = choose_device(wanted)
    print(f"testing on {device}, {jobs} at a time", file=sys.stderr)
    return Report(version_of("asynctrt"), device, why_no_gpu, run_checks(device, jobs, timeout))


def examine() -> Iterator[Finding]:
    cuda, gpus = None, []
    try:
        cuda = inventory.driver_version()
        found = f"supports CUDA {cuda[0]}.{cuda[1]}"
        if cuda[0] < 12:
            yield Finding("driver", "failed", found, "update the NVIDIA driver to 525 or later")
        else:
            yield Finding("driver", "ok", found)
        gpus = inventory.list_gpus()
    except DeviceError as error:
        problem, _, fix = str(error).rpartition(": " if "CUDA_ERROR" in str(error) else "; ")
        yield Finding("driver" if cuda is None else "GPU", "failed", problem, fix)
    try:
        library, missing = load_library(), ""
    except DeviceError as error:
        library, missing = None, str(error)

    for ordinal, gpu in enumerate(gpus):
        yield _gpu(f"GPU cuda:{ordinal}", gpu, library)
    yield _bindings(cuda)
    if library is None:
        problem, _, fix = missing.rpartition("; ")
        yield Finding("TensorRT", "failed", problem, fix)
    else:
        yield _tensorrt(library, cuda)
    yield _onnx()
    yield _cache()
    yield _request_code()


def _gpu(subject: str, gpu: inventory.Gpu, library: Library | None) -> Finding:
    found = f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}"
    if gpu.capability < _OLDEST_GPU:
        fix = "TensorRT 10.5 and later need 7.5; use a newer GPU, or device='cpu'"
        return Finding(subject, "failed", found, fix)
    if library is not None and not library.supports(gpu.capability):
        found += ", which is outside TensorRT-RTX's support matrix"
        fix = f"{pip_install('tensorrt')}; or check each model with `asynctrt verify`"
        return Finding(subject, "warning", found, fix)
    return Finding(subject, "ok", found)


def _bindings(cuda: tuple[int, int] | None) -> Finding:
    version = version_of("cuda-bindings")
    if version is None:
        return Finding("cuda-python", "failed", "not installed", "pip install cuda-python")
    if cuda and int(version.partition(".")[0]) > cuda[0]:
        fix = f'pip install "cuda-python<{cuda[0] + 1}", or update the driver'
        return Finding("cuda-python", "failed", f"{version}, which is newer than the driver", fix)
    return Finding("cuda-python", "ok", version)


def _tensorrt(library: Library, cuda: tuple[int, int] | None) -> Finding:
    name = library.package.replace("_", "-")
    built_for = [major for major in (12, 13) if version_of(f"{name}-cu{major}")]
    found = ", for CUDA ".join([str(library), *map(str, built_for)])
    if len(built_for) > 1:
        fix = f"uninstall every {name}-cu* package, and install one"
        return Finding("TensorRT", "failed", f"{library}, in builds for two versions of CUDA", fix)
    if cuda and built_for and built_for[0] > cuda[0]:
        fix = f"replace {name}-cu{built_for[0]} by {name}-cu{cuda[0]}, or update the driver"
        return Finding("TensorRT", "failed", f"{found}, which is newer than the driver", fix)
    if library.is_rtx and cuda and cuda < (12, 9):
        fix = "update the driver to 575 or later, or install tensorrt-cu12"
        return Finding("TensorRT", "failed", f"{found}, which needs CUDA 12.9", fix)
    if library.package == "tensorrt_lean":
        fix = f"to open ONNX, {pip_install('tensorrt')}"
        return Finding("TensorRT", "warning", f"{found}, which cannot build", fix)
    return Finding("TensorRT", "ok", found)


def _onnx() -> Finding:
    runtime, reader = version_of("onnxruntime") or version_of("onnxruntime-gpu"), version_of("onnx")
    if runtime and reader and version_of("onnx-ir"):
        return Finding("ONNX Runtime", "ok", f"{runtime}, with onnx {reader}")
    found = "it, onnx or onnx-ir is missing; the CPU and verify need all three"
    return Finding("ONNX Runtime", "warning", found, pip_install("cpu"))


def _cache() -> Finding:
    if (cache := Options.of().cache) is None:
        return Finding("cache", "ok", "off")
    folder = cache.root
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding("cache", "ok", str(folder))
    return Finding(
        "cache", "warning", f"{folder} cannot be written", "set ASYNCTRT_CACHE to a folder"
    )


def _request_code() -> Finding:
    if IS_COMPILED:
        return Finding("request code", "ok", "compiled")
    found = "plain Python, which is slower on light models"
    fix = "install a C compiler and Python's headers, and reinstall asynctrt without --editable"
    return Finding("request code", "warning", found, fix)


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
