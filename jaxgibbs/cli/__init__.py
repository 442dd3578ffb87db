"""The `jaxgibbs` command."""

import typer

from jaxgibbs.cli._cache import keep_programs
from jaxgibbs.cli._flow import flow_command
from jaxgibbs.cli._plot import plot_command
from jaxgibbs.cli._posterior import posterior_command

__all__ = ["app", "main"]

app = typer.Typer(
    help="Gibbs measures for neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("flow")(flow_command)
app.command("plot")(plot_command)
app.command("posterior")(posterior_command)


def main() -> None:
    """The command as a process of its own."""
    keep_programs()
    app(prog_name="jaxgibbs")
