"""The iterative methods: a solver given a scan, on the whole object or on part of it."""
