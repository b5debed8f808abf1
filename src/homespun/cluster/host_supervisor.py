"""The supervisor of a machine in a fixed list: `hosts`, a launcher's processes, or this machine alone."""

from homespun.cluster.supervisor import Supervisor


class HostSupervisor(Supervisor):
    """A host that is lost is waited for."""
