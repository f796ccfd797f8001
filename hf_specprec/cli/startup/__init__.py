"""This directory is on a launched program's PYTHONPATH, so it contains only `sitecustomize`."""
