"""`python -m jaxgibbs` is the `jaxgibbs` command."""

from jaxgibbs.cli import app

if __name__ == "__main__":
    app(prog_name="jaxgibbs")
