"""Faults, load and an independent checker. Of `cdc`, it imports only the local servers, and runs only the command."""
