"""`python -m itfs`."""

from itfs.cli import main

if __name__ == "__main__":
    main(prog_name="itfs")
