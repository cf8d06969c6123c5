"""`asynctrt serve`."""

import math
import os
import re
import ssl
import sys
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from asynctrt.cli import flags, own_ranges, serve_file
from asynctrt.cli.output import explaining_failure, in_flags
from asynctrt.cuda import driver, fault
from asynctrt.errors import DeviceError, InputError
from asynctrt.memory.shared import SharedMemory
from asynctrt.options import checks

_KEY_VARIABLE = "ASYNCTRT_API_KEY"


class _Format(str, Enum):
    TEXT = "text"
    JSON = "json"


class _Level(str, Enum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _file(text: str, **more: Any) -> Any:
    return typer.Option(metavar="FILE", help=text, **more)


def _port(text: str) -> Any:
    return typer.Option(min=0, max=65535, help=f"For {text}. With 0, any free one.")


@flags.with_pool_flags(without=["refittable"])
def command(
    context: typer.Context,
    pool: flags.PoolFlags,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help="ONNX files, engines or text models. NAME=SOURCE gives one a name.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        _file(
            "TOML, with these flags and each model's own.", callback=serve_file.read, is_eager=True
        ),
    ] = None,
    model_repository: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A Triton repository."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, _port("HTTP and /metrics")] = 8000,
    grpc_port: Annotated[int, _port("gRPC")] = 8001,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Front processes. By default, half the cores, up to 8."),
    ] = None,
    lazy: Annotated[
        bool, typer.Option("--lazy", help="Load each model at its first request.")
    ] = False,
    memory_budget: Annotated[
        str | None,
        flags.checked_flag(checks.size, "Evict idle models to stay within this. Implies --lazy."),
    ] = None,
    poll: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Look for new and changed models this often."),
    ] = None,
    loading: Annotated[bool, typer.Option(help="Let clients load and unload models.")] = False,
    shared_memory: Annotated[
        bool, typer.Option(help="Let clients use system and CUDA shared memory.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Accept this name in Host and Origin. May be repeated."),
    ] = None,
    strict_readiness: Annotated[
        bool, typer.Option(help="Be ready only while no model has failed to load.")
    ] = True,
    max_body: Annotated[str, flags.checked_flag(checks.size, "The largest request.")] = "64MiB",
    max_connections: Annotated[
        int, typer.Option(min=1, help="For each front and protocol.")
    ] = 1024,
    idle_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For a connection, an upload or a sequence.")
    ] = 60,
    grace: Annotated[
        float, typer.Option(metavar="SECONDS", help="For accepted requests to finish, on SIGTERM.")
    ] = 30,
    python_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Of silence, until a Python model is replaced.")
    ] = 120,
    tls_cert: Annotated[Path | None, _file("A PEM certificate, for both protocols.")] = None,
    tls_key: Annotated[Path | None, _file("Its private key, if that is in another file.")] = None,
    api_key_file: Annotated[
        Path | None, _file(f"The bearer key that clients need. By default, ${_KEY_VARIABLE}.")
    ] = None,
    log_format: _Format = _Format.TEXT,
    log_level: _Level = _Level.INFO,
    access_log: Annotated[bool, typer.Option(help="Log each request.")] = False,
) -> None:
    """Serve models over HTTP and gRPC, to clients of Triton and KServe."""
    tables = serve_file.tables(context)
    named = [(name, own.source) for name, own in tables.items() if own.source]
    named += map(_named, models or ())
    if not named and model_repository is None:
        raise typer.BadParameter("name a model's file, or a folder with --model-repository")
    times = {"--poll": poll, "--idle-timeout": idle_timeout, "--grace": grace}
    for flag, seconds in (*times.items(), ("--python-timeout", python_timeout)):
        if seconds is not None and not 0 < seconds < math.inf:
            raise typer.BadParameter(f"{flag} must be a number above 0")
    is_one = model_repository is None and len(named) == 1

    with explaining_failure(False, takes_cpu=True):
        if sys.platform != "linux" or sys.version_info < (3, 11):
            problem = "asynctrt serve needs Linux, and Python 3.11 or later"
            raise InputError(f"{problem}; elsewhere, mount asynctrt.server.app")
        try:
            from asynctrt.server import run
            from asynctrt.server.limits import Limits
            from asynctrt.server.logs import Logs
            from asynctrt.server.models.policy import Policy
            from asynctrt.server.models.sources import Sources
            from asynctrt.server.processes.models import Settings
        except ImportError as error:
            raise InputError(str(error)) from None

        sources = Sources(named, model_repository)
        if unknown := set(tables).difference(sources.paths()):
            raise InputError(f"{config}: [models.{min(unknown)}] has no source, and names no model")
        budget = checks.size("--memory-budget", checks.in_bytes(memory_budget))
        policy = Policy(
            partial(
                own_ranges.flags_for, pool, {n: own.flags for n, own in tables.items()}, is_one
            ),
            own_ranges.declared_shapes,
            own_ranges.exported,
            _has_a_gpu,
            SharedMemory,
            _gpu_has_faulted,
            is_strict=strict_readiness,
            is_lazy=lazy or budget is not None,
            budget=budget,
            poll=poll,
            patience=idle_timeout,
            python_timeout=python_timeout,
            logs=Logs(log_format is _Format.JSON, log_level.value, access_log, in_flags),
        )
        limits = Limits(
            checks.size("--max-body", checks.in_bytes(max_body)) or 0, max_connections, idle_timeout
        )
        guards = allow_host or [], _api_key(api_key_file), _tls(tls_cert, tls_key)
        network = run.Network(host, http_port, grpc_port, workers, limits, grace, *guards)
    policy.logs.start()
    with explaining_failure(False, takes_cpu=True, logs=False):
        run.run(network, Settings(sources, policy, idle_timeout, loading, shared_memory))


def _named(text: str) -> tuple[str, Path]:
    """A file's own name may have an equals sign."""
    name, _, source = text.partition("=")
    if not (name and source) or "/" in name or os.path.lexists(text):
        return "", Path(text)
    return name, Path(source)


def _api_key(path: Path | None) -> bytes:
    """The variable is removed, so that models' code does not inherit it."""
    text = os.environ.pop(_KEY_VARIABLE, None)
    if path is not None:
        text = path.read_text("utf-8-sig", "replace")
    if text is not None and not re.fullmatch(r"[!-~]+", text.strip()):
        raise InputError(f"{path or _KEY_VARIABLE} must hold one key, in ASCII with no spaces")
    return (text or "").strip().encode()


def _tls(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if certificate is None:
        if key is not None:
            raise InputError("--tls-key needs --tls-cert")
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        problem = "--tls-cert and --tls-key need a PEM certificate, and its key with no password"
        raise InputError(f"{problem}: {error}") from None
    return certificate, key or certificate


# These are pickled by their names, for the models' process.


def _has_a_gpu() -> bool:
    try:
        driver.initialise()
        return bool(driver.call("cuDeviceGetCount"))
    except DeviceError:
        return False


def _gpu_has_faulted() -> bool:
    return bool(fault.seen)
