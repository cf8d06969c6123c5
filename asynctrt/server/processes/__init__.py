"""The command's processes, and the links between them.

A supervisor starts the fronts, which talk to clients, and the models' process, which has the pools.
It replaces any that ends, and holds what must outlast them. No request passes through it.
"""
