"""What `import deepspeed` finds under `zerograph run`. It replaces itself with our package."""

from zerograph.deepspeed import aliases

aliases.install()
