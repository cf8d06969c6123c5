"""`python -m asynctrt` is the `asynctrt` command."""

from asynctrt.cli.main import app

app(prog_name="asynctrt")
