"""The changes that tensorhop makes to other modules. `registry.py` lists them all."""
