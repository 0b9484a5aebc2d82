"""What a GPU job runs, on any device. Libraries take other branches on a GPU than on a CPU."""
