"""What an endpoint lacks, as its errors, its usage and probes show it."""
