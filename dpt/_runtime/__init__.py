"""What all operators share: devices, threads, buffer checks, status and tape lifetime."""
