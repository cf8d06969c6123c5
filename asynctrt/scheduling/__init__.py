"""Every decision about who runs when and with whom. No I/O, threads, clock or tensors."""
