"""Reads and writes files: tables in any dialect, folders on a disk or in an object store, and their limits."""
