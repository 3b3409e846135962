"""A loader that tests can steer. Each worker imports this module, so it imports little."""

import os

import vit_deploy


def load_unless_told(graph, instruction):
    """If the file `instruction` exists, it says to `fail`, to `crash`, or to load another graph once."""
    told = instruction.read_text() if instruction.exists() else None
    if told == "fail":
        raise vit_deploy.MachineLacks("There is no room for a second copy.")
    if told:
        instruction.unlink()
    if told == "crash":
        os._exit(9)
    return vit_deploy.load(told or graph, backend="cpu", threads=1), {"process": os.getpid()}
