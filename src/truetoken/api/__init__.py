"""The HTTP front ends. Each translates its wire format onto the service."""
