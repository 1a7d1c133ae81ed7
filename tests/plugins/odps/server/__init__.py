"""A stand-in for MaxCompute on loopback: tables and DDL, the Storage API, the tunnel, and faults."""

from plugins.odps.server.service import Service as Service
