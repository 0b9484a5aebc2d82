"""`python -m zerograph`, which is the `zerograph` command."""

from zerograph.front.cli import main

main()
