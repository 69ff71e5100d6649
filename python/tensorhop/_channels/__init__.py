"""Queues, latest values, stores, services and frozen containers."""
