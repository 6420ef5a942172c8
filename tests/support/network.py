"""Several hosts on this machine: network namespaces on a bridge, cut off from everything else."""

import os
import shutil
import subprocess
import uuid

import pytest


def _available():
    tools = all(shutil.which(tool) for tool in ("ip", "nft", "unshare"))
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"]).returncode == 0


needs_namespaces = pytest.mark.skipif(not _available(), reason="needs root, iproute2 and nftables")


class Network:
    """`hosts[i]` is a namespace with the addresses `ipv4[i]` and `ipv6[i]`."""

    def __init__(self, count):
        prefix = f"pgcomm-{uuid.uuid4().hex[:8]}"
        self._hub = f"{prefix}-hub"
        self.hosts = [f"{prefix}-{index}" for index in range(count)]
        self.ipv4 = [f"10.77.0.{index + 1}" for index in range(count)]
        self.ipv6 = [f"fd77::{index + 1}" for index in range(count)]

    def __enter__(self):
        try:
            _ip(None, *(f"netns add {name}" for name in (self._hub, *self.hosts)))
            _ip(self._hub, "link add hub type bridge mcast_snooping 0", "link set hub up")
            for index, host in enumerate(self.hosts):
                port = f"port{index}"
                _ip(
                    self._hub,
                    f"link add {port} type veth peer eth0 netns {host}",
                    f"link set {port} master hub up",
                )
                addresses = [f"{self.ipv4[index]}/24 dev eth0", f"{self.ipv6[index]}/64 dev eth0 nodad"]
                _ip(
                    host, *(f"address add {each}" for each in addresses), "link set eth0 up", "link set lo up"
                )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for name in (self._hub, *self.hosts):
            subprocess.run(["ip", "netns", "delete", name], stderr=subprocess.DEVNULL)

    def prefix(self, index):
        """Goes before a command, to run it on a host."""
        return ["ip", "netns", "exec", self.hosts[index]]

    def block(self, index, others, verdict="drop", spared="rst"):
        """Stop TCP between a host and some others: `drop` it, or `reject with tcp reset`.

        Packets with the flag `spared` pass.
        """
        addresses = ", ".join(self.ipv4[other] for other in others)
        rules = f"""
            add table inet faults
            add chain inet faults in {{ type filter hook input priority 0; }}
            add chain inet faults out {{ type filter hook output priority 0; }}
            add rule inet faults in ip saddr {{ {addresses} }} tcp flags & {spared} == 0 {verdict}
            add rule inet faults out ip daddr {{ {addresses} }} tcp flags & {spared} == 0 {verdict}
        """
        subprocess.run([*self.prefix(index), "nft", "-f", "-"], input=rules, text=True, check=True)

    def heal(self, index):
        subprocess.run([*self.prefix(index), "nft", "flush", "ruleset"], check=True)


def _ip(namespace, *commands):
    where = [] if namespace is None else ["-netns", namespace]
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands), text=True, check=True)
