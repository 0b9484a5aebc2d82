"""What the commands `zerograph schedule` and `zerograph check` do."""
