"""What every part of clinmm needs from the machine: files, databases, threads, the terminal and errors."""
