"""Channels beside plain sockets on a twin host, under 500 random rulesets.

-s prints how much stayed fast. Debian's ufw and firewalld run too, unpacked into .tools/vm and
never installed. Docker's and kube-proxy's chains are written out here.
"""
