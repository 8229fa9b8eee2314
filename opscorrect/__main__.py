"""Entry point of `python -m opscorrect`."""

from opscorrect.cli import main

main(prog_name="opscorrect")
