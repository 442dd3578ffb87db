"""`python -m jaxgibbs` is the `jaxgibbs` command."""

from jaxgibbs.cli import main

if __name__ == "__main__":
    main()
