"""npusim sends nothing but a request for a file that the user named. Its libraries would send more.

ONNX Runtime reports to its maker as it is imported, so `npusim/__init__.py` turns that off.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import RLock

_switching = RLock()


def without_hub_telemetry() -> AbstractContextManager[None]:
    """The client would ask the hub how to spot coding agents, and describe this machine to it."""
    return _hub_switch("HF_HUB_DISABLE_TELEMETRY")


def hub_offline() -> AbstractContextManager[None]:
    """For every call that has transformers build or load something.

    A configuration can send it to other repositories, for a backbone, a kernel or a font.
    """
    return _hub_switch("HF_HUB_OFFLINE")


@contextmanager
def _hub_switch(name: str) -> Iterator[None]:
    """The client reads its environment variables only once, perhaps before npusim is imported."""
    from huggingface_hub import constants

    with _switching:
        before = getattr(constants, name)
        setattr(constants, name, True)
        try:
            yield
        finally:
            setattr(constants, name, before)
