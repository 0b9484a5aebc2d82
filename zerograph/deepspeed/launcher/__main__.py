"""The `deepspeed` command under `zerograph run`."""

from zerograph.deepspeed.launcher.runner import main

main()
