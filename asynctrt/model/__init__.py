"""A model that is ready to serve: loading it, and the checks made at open."""
