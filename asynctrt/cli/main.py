"""The command's entry point."""

import typer

from asynctrt.cli import bench, build, doctor, inspect, verify

app = typer.Typer(
    help="Build, inspect, verify and measure TensorRT engines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("build")(build.command)
app.command("inspect")(inspect.command)
app.command("verify")(verify.command)
app.command("bench")(bench.command)
app.command("doctor")(doctor.command)
