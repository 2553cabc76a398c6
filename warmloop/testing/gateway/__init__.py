"""What stands between a client and the emulated API: platforms, proxies and their faults."""
