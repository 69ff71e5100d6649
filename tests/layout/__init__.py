"""Imports point one way."""
