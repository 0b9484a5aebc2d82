"""`python -m zerograph`, which is the `zerograph` command."""

from zerograph.cli import main

main()
