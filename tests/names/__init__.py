"""Channels that other programs open by name, Rust programs included."""
