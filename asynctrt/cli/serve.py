"""`asynctrt serve`."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from asynctrt.cli import flags
from asynctrt.cli.output import explaining_failure, show
from asynctrt.cli.own_ranges import declared_shapes, with_own_ranges
from asynctrt.cuda import fault
from asynctrt.errors import InputError
from asynctrt.options import checks


def _port(text: str) -> Any:
    return typer.Option(min=0, max=65535, help=f"For {text}. With 0, any free one.")


@flags.with_pool_flags(without=["refittable"])
def command(
    pool: flags.PoolFlags,
    models: Annotated[
        list[Path] | None,
        typer.Argument(
            help="ONNX files, engines or text models, each named after its stem.",
            show_default=False,
        ),
    ] = None,
    model_repository: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A Triton repository of ONNX models and plans."),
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
        bool, typer.Option(help="Let clients use system shared memory.")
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
) -> None:
    """Serve models over HTTP and gRPC, to clients of Triton and KServe."""
    if not models and model_repository is None:
        raise typer.BadParameter("name a model's file, or a folder with --model-repository")
    for flag, seconds in (("--poll", poll), ("--idle-timeout", idle_timeout), ("--grace", grace)):
        if seconds is not None and not 0 < seconds < math.inf:
            raise typer.BadParameter(f"{flag} must be a number above 0")
    is_one = model_repository is None and len(models or ()) == 1

    with explaining_failure(False, takes_cpu=True):
        if sys.platform != "linux":
            raise InputError("asynctrt serve needs Linux; elsewhere, mount asynctrt.server.app")
        try:
            from asynctrt.server import run
            from asynctrt.server.limits import Limits
            from asynctrt.server.models.policy import Policy
            from asynctrt.server.models.sources import Sources
            from asynctrt.server.processes.models import Settings
        except ImportError as error:
            raise InputError(str(error)) from None

        budget = checks.size("--memory-budget", checks.in_bytes(memory_budget))
        policy = Policy(
            partial(_same_flags if is_one else with_own_ranges, pool),
            declared_shapes,
            _gpu_has_faulted,
            is_strict=strict_readiness,
            is_lazy=lazy or budget is not None,
            budget=budget,
            poll=poll,
            patience=idle_timeout,
        )
        limits = Limits(
            checks.size("--max-body", checks.in_bytes(max_body)) or 0, max_connections, idle_timeout
        )
        sources = Sources(models or (), model_repository)
        run.run(
            run.Network(host, http_port, grpc_port, workers, limits, grace, allow_host or []),
            Settings(sources, policy, idle_timeout, loading, shared_memory, _say, _reporting),
        )


# These are pickled by their names, for the models' process.


def _same_flags(given: Mapping[str, Any], _: Path) -> Mapping[str, Any]:
    return given


def _gpu_has_faulted() -> bool:
    return bool(fault.seen)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        with explaining_failure(False, takes_cpu=True):
            yield
    except typer.Exit as ending:
        sys.exit(ending.exit_code)


def _say(text: str) -> None:
    show(False, {}, text)
    sys.stdout.flush()
