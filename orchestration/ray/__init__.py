"""Runs work on Ray. A module here that imports Ray may only be imported once the cluster is joined."""
