"""How the devices that run one program reach each other.

    group = Group.of(places)  # once for an executable
    ends = group.ends()       # once for a call
    with ends[rank]:          # on that device's thread
        program.run_unshared(arguments)

Devices in one process are linked through memory, and those in different ones by a `Transport`.
"""

from hlow.runtime.communicators.group import COMMUNICATOR, End, Group, PeerFailed, among
from hlow.runtime.communicators.transport import Place, Transport, connect

__all__ = [
    "COMMUNICATOR",
    "End",
    "Group",
    "PeerFailed",
    "Place",
    "Transport",
    "among",
    "connect",
]
