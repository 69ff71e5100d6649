"""Inside a job under `tensorhop run --report`: what each process writes in the journal.

Without that option nothing here is imported. `_cli/report/` reads the journal.
"""
