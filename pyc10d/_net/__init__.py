"""Addresses, keys and handshakes, for the stores and the rendezvous alike."""
