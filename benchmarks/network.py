"""A local network of hosts on one Linux machine, for benchmarks and tests. It needs root and iproute2.

    with Network(delay=0.005, bytes_per_second=GIGABIT) as network:
        first, second = network.add_host(), network.add_host()
        subprocess.run(second.command("ping", "-c", "1", first.ip))

Each host is a network namespace, with a cable to a bridge in one more namespace. Nothing leads outside, and the
machine's own interfaces are never touched. The namespaces have no names: each is held by a process that ends when this
one does, so nothing is left behind even after `kill -9`.
"""

import functools
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path

GIGABIT = 125_000_000  # in bytes per second
SUBNET = "10.213.0"


@functools.cache
def is_available():
    """Whether this process may make namespaces, and has the programs."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return False
    trial = ["unshare", "--net", "ip", "link", "add", "bridge0", "type", "bridge"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def start_child(stack, command):
    """Start a command that prints a line once it is ready, and that ends when its standard input is closed."""
    # In a session of its own, so that Ctrl-C does not take the network from under those that are still saving.
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    stack.enter_context(child)
    if not child.stdout.readline():
        raise RuntimeError(f"{' '.join(command)} failed. A network of namespaces needs Linux, root and iproute2.")
    return child


class Namespace:
    def __init__(self, stack):
        self.pid = start_child(stack, ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]).pid

    def command(self, *arguments):
        """The command line that runs `arguments` in here. The process that it starts is the program itself."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, arguments)]

    def configure(self, *lines):
        """Run these commands of `ip`."""
        subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines) + "\n", text=True, check=True)


class Host(Namespace):
    """It has loopback, and `eth0` with the address `ip`. The other end of its cable is `port` on the switch."""

    def __init__(self, stack, switch, number):
        super().__init__(stack)
        self.ip = f"{SUBNET}.{number}"
        self.port = f"port{number}"
        self._switch = switch

    def cut(self):
        """Lose every packet to and from this host, which cannot tell: its link stays up."""
        self._switch.configure(f"link set {self.port} nomaster")

    def unplug(self):
        """Take its link down, as when a laptop leaves the Wi-Fi."""
        self.configure("link set eth0 down")

    def reconnect(self):
        self._switch.configure(f"link set {self.port} master bridge0")
        self.configure("link set eth0 up")

    def bytes_sent(self):
        """As its interface has counted them, with the headers."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counters = next(line.partition(":")[2] for line in lines if line.strip().startswith("eth0:"))
        return int(counters.split()[8])  # Eight counters of what it received come first.


class Network(ExitStack):
    """A packet takes `delay` seconds from one host to another, so a round trip takes twice that.

    With a delay or a rate, a small process carries the packets of each cable. Without, the kernel does it all.
    """

    def __init__(self, delay=0.0, bytes_per_second=float("inf")):
        super().__init__()
        self.hosts = []
        self._delay = delay
        self._bytes_per_second = bytes_per_second
        self._switch = Namespace(self)
        self._switch.configure("link add bridge0 type bridge", "link set bridge0 up")

    def add_host(self):
        host = Host(self, self._switch, len(self.hosts) + 1)
        if self._delay or self._bytes_per_second < float("inf"):
            # Two cables lie between any two hosts, so each has half of the delay.
            cable = [sys.executable, __file__, host.port, "eth0", self._delay / 2, self._bytes_per_second]
            start_child(self, self._switch.command(*cable))
        else:
            self._switch.configure(f"link add {host.port} type veth peer name eth0")
        self._switch.configure(f"link set eth0 netns {host.pid}", f"link set {host.port} master bridge0 up")
        host.configure(f"address add {host.ip}/24 dev eth0", "link set eth0 up", "link set lo up")
        self.hosts.append(host)
        return host

    @contextmanager
    def capture(self, path):
        """Have tcpdump write all that crosses the bridge to `path`. It is an error if it misses a packet."""
        tcpdump = ["tcpdump", "-i", "bridge0", "--buffer-size=65536", "--packet-buffered", "-w", "-"]
        with open(path, "wb") as file:
            process = subprocess.Popen(self._switch.command(*tcpdump), stdout=file, stderr=subprocess.PIPE, text=True)
        try:
            greeting = process.stderr.readline()
            if "listening on" not in greeting:
                raise RuntimeError(f"tcpdump did not start: {greeting}")
            yield
            time.sleep(1.5)  # The kernel hands packets over once a second.
        finally:
            process.send_signal(signal.SIGINT)
            report = process.communicate()[1]
        if "\n0 packets dropped by kernel" not in report:
            raise RuntimeError(f"The capture is incomplete: {report}")


def tcp_streams(path):
    """The bytes that each side of each TCP connection in a capture sent, by ((ip, port), (ip, port)) of from and to.

    They are in the order of their first packets. The capture must hold the start of each, and may still be growing.
    """
    starts = {}
    streams = defaultdict(bytearray)
    for frame in read_frames(Path(path).read_bytes()):
        ether_type, version_and_length, protocol, source, target = struct.unpack_from("!12xHB8xB2x4s4s", frame)
        if ether_type != 0x0800 or protocol != 6:  # It is not TCP over IPv4.
            continue
        segment = frame[14 + 4 * (version_and_length & 15) :]
        source_port, target_port, sequence, header_length, flags = struct.unpack_from("!HHI4xBB", segment)
        key = (str(IPv4Address(source)), source_port), (str(IPv4Address(target)), target_port)
        if flags & 2:  # SYN, which takes up one sequence number.
            starts[key] = sequence + 1
        stream = streams[key]
        if payload := segment[4 * (header_length >> 4) :]:
            offset = (sequence - starts[key]) % 2**32
            stream.extend(bytes(max(0, offset - len(stream))))  # It has overtaken another.
            stream[offset : offset + len(payload)] = payload
    return {key: bytes(stream) for key, stream in streams.items()}


def read_frames(pcap):
    position = 24  # Past the file's header. Each frame then has one of 16 bytes.
    while position + 16 <= len(pcap):
        (length,) = struct.unpack_from("=8xI", pcap, position)
        position += 16 + length
        if position <= len(pcap):
            yield pcap[position - length : position]


# A cable with a delay. Not every kernel has netem, so this copies frames between two tap devices.

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0  # From linux/if_tun.h, like the flags below.
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x01, 0x02


def open_tap(name):
    import fcntl  # Windows lacks it, and its tests import this file.

    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    # TCP keeps Ethernet's segment size, but hands over up to 64 kB of segments at once, as it does to a network card.
    # So the cable takes little of the processor from what is being measured.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def carry_frames(names, delay, bytes_per_second):
    """Each direction sends one frame after another at the given rate, and each arrives `delay` seconds later."""
    with suppress(PermissionError):
        os.nice(-15)  # Otherwise the delay would grow when the cores are busy.
    one, other = map(open_tap, names)
    across = {one: other, other: one}
    in_flight = {one: deque(), other: deque()}  # The frames from each tap, with the times at which they arrive.
    busy_until = {one: 0.0, other: 0.0}
    print("ready", flush=True)
    while True:
        arrivals = [frames[0][0] for frames in in_flight.values() if frames]
        timeout = max(0.0, min(arrivals) - time.monotonic()) if arrivals else None
        readable, _, _ = select.select([one, other, sys.stdin], [], [], timeout)
        if sys.stdin in readable:
            return
        now = time.monotonic()
        for tap in readable:
            frame = os.read(tap, 2**16 + 64)
            busy_until[tap] = max(busy_until[tap], now) + len(frame) / bytes_per_second
            in_flight[tap].append((busy_until[tap] + delay, frame))
        for tap, frames in in_flight.items():
            while frames and frames[0][0] <= now:
                with suppress(OSError):  # That end is unplugged.
                    os.write(across[tap], frames.popleft()[1])


if __name__ == "__main__":
    carry_frames(sys.argv[1:3], float(sys.argv[3]), float(sys.argv[4]))
